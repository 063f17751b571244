/** What the palette, the status-bar item and a report's context menu offer. */

import { JupyterFrontEnd } from '@jupyterlab/application';
import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import { INotebookTracker, Notebook } from '@jupyterlab/notebook';
import { Widget } from '@lumino/widgets';

import { goTo, jump } from './jump';
import { KernelLink } from './kernel';
import { showAtFailure, updateOutput } from './outputs';
import { reportsIn } from './reports';

export const COMMANDS = {
  jump: 'cudadoc:go-to-failure',
  replay: 'cudadoc:replay',
  guard: 'cudadoc:toggle-guard',
  restore: 'cudadoc:restart-and-restore'
};

const ONLY_SAVED = 'Only the variables that cudadoc saved at the last failure come back.';
const WARNINGS = {
  busy: `The kernel is busy, and a restart ends what it is running. ${ONLY_SAVED}`,
  needless: `cudadoc knows of no GPU failure in this kernel, so a restart may not be needed. ${ONLY_SAVED}`,
  unsaved:
    'The variables were not saved at this failure, so a restart loses them. ' +
    'If the cause is not known yet, press Replay on CPU first.'
};
const TOAST_LENGTH = 140; // JupyterLab cuts a notification there
const PROGRESS_DELAY = 500; // milliseconds

/** Returns what to tell the user. */
type Action = (link: KernelLink, notebook: Notebook) => Promise<string>;

export function addCommands(app: JupyterFrontEnd, tracker: INotebookTracker, current: () => KernelLink | undefined) {
  const newest = () => (tracker.currentWidget ? reportsIn(tracker.currentWidget.content)[0] : undefined);
  const failure = () => newest()?.sites.find(site => ['fails', 'warns', 'noticed'].includes(site.role));
  const withKernel = (progress: string, action: Action) => async () => {
    const [link, notebook] = [current(), tracker.currentWidget?.content];
    if (link?.isPython && notebook) {
      await announce(progress, () => action(link, notebook));
    }
  };

  app.commands.addCommand(COMMANDS.jump, {
    label: 'Go to the Failing Line',
    isEnabled: () => failure() !== undefined,
    execute: async () => {
      const [link, report, site] = [current(), newest(), failure()];
      if (tracker.currentWidget && link && report && site) {
        await jump(tracker.currentWidget.content, link, report, site);
      }
    }
  });
  app.commands.addCommand(COMMANDS.replay, {
    label: 'Replay on CPU',
    isEnabled: () => (current()?.status ?? 'off') !== 'off' && newest() !== undefined,
    execute: withKernel('Replaying on CPU. Interrupting the kernel stops it.', replay)
  });
  app.commands.addCommand(COMMANDS.guard, {
    label: 'Guard Every Cell',
    isEnabled: () => Boolean(current()?.isPython) && current()?.status !== 'lost',
    isToggled: () => current()?.status === 'guarding',
    execute: withKernel('Switching the guard…', toggleGuard)
  });
  app.commands.addCommand(COMMANDS.restore, {
    label: 'Restart Kernel and Restore Variables',
    isEnabled: () => Boolean(current()?.isPython),
    execute: async () => {
      const [link, notebook] = [current(), tracker.currentWidget?.content];
      if (link?.isPython && notebook && (await mayRestart(link))) {
        await announce('Restarting the kernel and restoring variables…', () => restartAndRestore(link, notebook));
      }
    }
  });
}

async function replay(link: KernelLink, notebook: Notebook): Promise<string> {
  const { printed, update } = await link.run('replay');
  if (!update) {
    return printed || 'This kernel has no failed cell to replay. Run the failing cell again first.';
  }
  if (updateOutput(notebook, update)) {
    return printed || 'The report is up to date.';
  }
  const text = update.data['text/plain'] as string;
  return `The report of this kernel's last failure is not in the notebook. It now reads:\n\n${text}`;
}

async function toggleGuard(link: KernelLink, notebook: Notebook): Promise<string> {
  const printed = link.status === 'off' ? await load(link, notebook) : '';
  if (link.status === 'lost') {
    return 'The GPU was lost before cudadoc was loaded, so the guard stays off. See the report.';
  }
  await link.run(link.status === 'guarding' ? 'guardOff' : 'guardOn');
  return `${printed}\nThe guard is ${link.status === 'guarding' ? 'on' : 'off'}.`.trim();
}

async function restartAndRestore(link: KernelLink, notebook: Notebook): Promise<string> {
  await link.session.restartKernel();
  const printed = await load(link, notebook);
  return `${printed}\n${(await link.run('restore')).printed}`.trim();
}

/** Loads cudadoc, shows any report of what failed before, and returns what else it printed. */
async function load(link: KernelLink, notebook: Notebook): Promise<string> {
  const { printed, shown, update } = await link.run('load');
  const cell = shown.length > 0 ? showAtFailure(notebook, shown) : undefined;
  if (update) {
    updateOutput(notebook, update);
  }
  if (cell) {
    await goTo(notebook, cell, null);
    cell.outputArea.widgets.at(-shown.length)?.node.scrollIntoView({ block: 'center' });
  }
  return printed;
}

/** Asks the user, unless the kernel itself says that its GPU is lost and that its variables are saved. */
async function mayRestart(link: KernelLink): Promise<boolean> {
  const answer = await link.confirm();
  if (answer?.saved && link.status === 'lost') {
    return true;
  }
  const { button } = await showDialog({
    title: 'Restart the kernel?',
    body: !answer ? WARNINGS.busy : link.status === 'lost' ? WARNINGS.unsaved : WARNINGS.needless,
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: 'Restart' })]
  });
  return button.accept;
}

/** Shows the progress of an action, and then what the kernel said: in a dialog if a notification would cut it. */
async function announce(progress: string, action: () => Promise<string>): Promise<void> {
  // JupyterLab loses a change to a notification that it has yet to draw, so a quick action gets no progress.
  let id: string | undefined;
  const timer = window.setTimeout(() => {
    id = Notification.emit(progress, 'in-progress', { autoClose: false });
  }, PROGRESS_DELAY);
  const [type, text] = await action().then(
    said => ['default', said] as const,
    (error: unknown) => ['error', error instanceof Error ? error.message : String(error)] as const
  );
  window.clearTimeout(timer);
  if (id) {
    Notification.dismiss(id);
  }
  if (text.length <= TOAST_LENGTH && !text.includes('\n')) {
    Notification.emit(text, type, { autoClose: type === 'error' ? false : 6000 });
  } else {
    void showText(text);
  }
}

function showText(text: string): Promise<unknown> {
  const body = new Widget({ node: document.createElement('pre') });
  body.addClass('cudadoc-output');
  body.node.textContent = text;
  return showDialog({ title: 'cudadoc', body, buttons: [Dialog.okButton()] });
}
