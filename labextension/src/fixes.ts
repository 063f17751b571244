/**
 * "Apply this fix" and "Run these cells". The buttons are made here, for the fixes that the running kernel lists, and
 * each click asks it again. So nothing in a saved notebook can imitate one, or supply the code.
 */

import { Notification } from '@jupyterlab/apputils';
import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';

import { applyAsOne, Edit, holds } from './edits';
import { goTo } from './jump';
import { KernelLink } from './kernel';
import { highlightChanged } from './marks';
import { cellOf } from './places';
import { codeCells, nodeOf, Report } from './reports';

const RUN = 'Run these cells';
const CELL_TO_RUN = '.cudadoc-location[class$="-0"]';

type NamedEdit = Edit & { name: string; isChanged: boolean };

/** Its message tells the user why nothing was done. */
class Refusal extends Error {}

export class FixButtons {
  private buttons = new Set<HTMLElement>();
  private isActing = false;
  private notice: string | undefined; // what the last click led to

  constructor(
    private readonly panel: NotebookPanel,
    private readonly link: KernelLink
  ) {}

  /** Gives each fix that passed its buttons, and removes all others. */
  refresh(reports: Report[]): void {
    const wanted = new Set<HTMLElement>();
    const ensure = (anchor: Element, label: string, tooltip: string, action: () => Promise<void>) => {
      const known = [...this.buttons].find(each => each.parentElement === anchor && each.textContent === label);
      wanted.add(known ?? anchor.appendChild(this.button(label, tooltip, action)));
    };
    for (const report of reports) {
      for (const name of Object.keys(this.link.live(report)?.fixes ?? {})) {
        const verdict = nodeOf(report)?.getElementsByClassName(`cudadoc-${name}`)[0];
        if (!verdict) {
          continue;
        }
        ensure(verdict, 'Apply this fix', 'Edit the cells. One undo takes it back', () => this.apply(report, name));
        // An alternative lists its own cells. Those of the first fix are in the next section.
        const next = verdict.parentElement?.nextElementSibling;
        const listed = verdict.querySelector(CELL_TO_RUN) ?? next?.querySelector(CELL_TO_RUN);
        if (this.link.status !== 'lost') {
          ensure(listed?.parentElement ?? verdict, RUN, 'Run them in order', () => this.run(report, name));
        }
      }
    }
    [...this.buttons].filter(each => !wanted.has(each)).forEach(each => each.remove());
    this.buttons = wanted;
  }

  private button(label: string, tooltip: string, action: () => Promise<void>): HTMLElement {
    const button = Object.assign(document.createElement('button'), { textContent: label, title: tooltip });
    button.className = 'cudadoc-fix-button';
    button.addEventListener('click', event => this.act(event, action));
    return button;
  }

  private act(event: { isTrusted: boolean; detail: number }, action: () => Promise<void>): void {
    if (!event.isTrusted || event.detail > 1 || this.isActing) {
      return;
    }
    this.isActing = true;
    if (this.notice) {
      Notification.dismiss(this.notice);
    }
    void action()
      .catch((error: unknown) => {
        if (!(error instanceof Refusal)) {
          throw error;
        }
        this.notice = Notification.warning(error.message, { autoClose: 8000 });
      })
      .finally(() => (this.isActing = false));
  }

  private async apply(report: Report, name: string): Promise<void> {
    const edits = (await this.confirmed(report, name)).filter(edit => edit.isChanged);
    const [first] = edits;
    if (!first || edits.every(({ cell, fixed }) => holds(cell, fixed))) {
      throw new Refusal('The fix is already in place.');
    }
    for (const { cell, old, name } of edits) {
      if (!holds(cell, old)) {
        throw new Refusal(`${name} has been edited since it ran, so nothing was changed. Paste the fix by hand.`);
      }
      if (cell.model.getMetadata('editable') === false) {
        throw new Refusal(`${name} is read-only, so nothing was changed.`);
      }
    }
    const changed = applyAsOne(edits);
    edits.forEach(({ cell }, index) => highlightChanged(cell, changed[index] ?? []));
    await goTo(this.panel.content, first.cell, changed[0]?.[0] ?? 1);
    const places = edits.map(edit => edit.name).join(', ');
    const isLost = this.link.status === 'lost';
    const callback = (event: MouseEvent) => this.act(event, () => this.run(report, name));
    const next = isLost ? ' Restart and restore before you run it.' : '';
    this.notice = Notification.success(`Changed ${places}. One undo takes it back.${next}`, {
      autoClose: 20000,
      actions: isLost ? [] : [{ label: 'Run the cells that it needs', callback, displayType: 'accent' }]
    });
  }

  private async run(report: Report, name: string): Promise<void> {
    const steps = await this.confirmed(report, name);
    const lacking = steps.find(({ cell, fixed, isChanged }) => isChanged && !holds(cell, fixed));
    if (lacking) {
      const isUntouched = holds(lacking.cell, lacking.old);
      throw new Refusal(
        isUntouched
          ? `${lacking.name} does not have the fix, so nothing was run. Press Apply this fix first.`
          : `${lacking.name} differs from the fix that was tried, so nothing was run. Run the cells by hand.`
      );
    }
    const { content: notebook, sessionContext } = this.panel;
    for (const { cell } of steps) {
      if (cell.isDisposed) {
        throw new Refusal('A cell was deleted meanwhile, so the rest were not run.');
      }
      void goTo(notebook, cell, null);
      if (!(await NotebookActions.runCells(notebook, [cell], sessionContext))) {
        return;
      }
    }
  }

  /** The cells to run after a fix, in order, with the texts that the kernel gives now. */
  private async confirmed(report: Report, name: string): Promise<NamedEdit[]> {
    if (!(await this.link.confirm())) {
      throw new Refusal('The kernel is busy, so nothing was done. Try again when it is idle.');
    }
    const steps = this.link.live(report)?.fixes[name];
    if (!steps) {
      throw new Refusal('The kernel no longer offers this fix, so nothing was done.');
    }
    return steps.map(([count, old, fixed]) => {
      const notebook = this.panel.content;
      const pasted = codeCells(notebook).filter(each => old !== fixed && holds(each, fixed));
      const cell = cellOf(notebook, report, count) ?? (pasted.length === 1 ? pasted[0] : null);
      if (!cell) {
        throw new Refusal(`In [${count}] is no longer in this notebook as it ran, so nothing was done.`);
      }
      return { cell, old, fixed, name: `In [${count}]`, isChanged: old !== fixed };
    });
  }
}
