/**
 * Puts reports into the notebook where JupyterLab would drop them. It routes outputs by the request that made them, and
 * forgets that request when the page is reloaded or the cell is cut and pasted. A closed page hears nothing at all.
 */

import { Notification } from '@jupyterlab/apputils';
import { CodeCell } from '@jupyterlab/cells';
import { Notebook, NotebookPanel } from '@jupyterlab/notebook';
import { KernelMessage } from '@jupyterlab/services';

import { about, KernelLink, Output } from './kernel';
import { recall, remember } from './memory';
import { codeCells, field, text } from './reports';

const DELAY = 400; // in milliseconds: in a shared notebook, the page that ran the cell goes first
const MISSING = 'The last report is not in this notebook. Run %cudadoc to see it.';

export function deliverMissedOutputs(panel: NotebookPanel, link: KernelLink): void {
  panel.sessionContext.iopubMessage.connect((session, message) => {
    const isNew = KernelMessage.isDisplayDataMsg(message);
    if (!(isNew || KernelMessage.isUpdateDisplayDataMsg(message)) || !about(message.content, 'display')) {
      return;
    }
    const wasAskedElsewhere = field(message.parent_header, 'session') !== session.session?.kernel?.clientId;
    window.setTimeout(() => {
      if (!panel.isDisposed) {
        updateOutput(panel.content, message.content);
        add(isNew && wasAskedElsewhere ? ownCell(panel.content, message.content) : undefined, [message.content]);
      }
    }, DELAY);
  }, panel);

  let isBehind = true; // until the first answer on each connection
  panel.sessionContext.connectionStatusChanged.connect((_, status) => (isBehind ||= status !== 'connected'), panel);
  link.changed.connect(() => {
    void panel.context.ready.then(() => {
      if (isBehind && link.answer && link.isCurrent && !panel.isDisposed) {
        isBehind = false;
        catchUp(panel.content, link);
      }
    });
  }, panel);
}

/** Brings the notebook's reports up to date, and adds the newest if no page of this browser has had it. */
function catchUp(notebook: Notebook, link: KernelLink): void {
  const reports = link.answer?.reports ?? [];
  const found = reports.map(({ outputs }) => outputs.map(output => updateOutput(notebook, output))[0]);
  const newest = reports.at(-1);
  const report = newest?.outputs[0];
  if (!report || found.at(-1) || newest.has_run_again) {
    return;
  }
  const display = text(about(report, 'display')) ?? '';
  const cell = ownCell(notebook, report);
  if (cell && recall(link.kernelId).seen !== display) {
    remember(link.kernelId, { seen: display });
    add(cell, newest.outputs);
  } else {
    Notification.info(MISSING, { autoClose: 10000 }); // the user may have cleared it
  }
}

/** Adds the outputs of a request that had no cell to the cell that failed last, and returns that cell. */
export function showAtFailure(notebook: Notebook, outputs: Output[]): CodeCell | undefined {
  const cells = codeCells(notebook);
  const failed = cells
    .filter(({ model }) => model.outputs.toJSON().some(output => output.output_type === 'error'))
    .sort((a, b) => (b.model.executionCount ?? 0) - (a.model.executionCount ?? 0));
  const cell = failed[0] ?? cells.find(each => each === notebook.activeCell) ?? cells.at(-1);
  add(cell, outputs);
  return cell;
}

/** Brings every copy of an output up to date, and returns whether there is one. */
export function updateOutput(notebook: Notebook, output: Output): boolean {
  const found = codeCells(notebook).flatMap(cell => copiesIn(cell, output).map(index => ({ cell, index })));
  for (const { cell, index } of found) {
    if (Number(about(cell.model.outputs.get(index), 'version')) < Number(about(output, 'version'))) {
      cell.model.outputs.set(index, asStored(output));
    }
  }
  return found.length > 0;
}

function add(cell: CodeCell | undefined, outputs: Output[]): void {
  for (const output of outputs) {
    if (cell && copiesIn(cell, output).length === 0) {
      cell.model.outputs.add(asStored(output));
    }
  }
}

function ownCell(notebook: Notebook, output: Output): CodeCell | undefined {
  return codeCells(notebook).find(({ model }) => model.id === about(output, 'cell_id'));
}

function copiesIn({ model: { outputs } }: CodeCell, output: Output): number[] {
  const indices = [...Array(outputs.length).keys()];
  return indices.filter(index => about(outputs.get(index), 'display') === about(output, 'display'));
}

export function asStored({ data, metadata }: Output) {
  return { output_type: 'display_data', data, metadata };
}
