/** Makes "Skip this batch and go on" run in a cell of its own, whose output is saved with the notebook. */

import { CodeCell } from '@jupyterlab/cells';
import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';

import { field } from './reports';

const CODE = '%cudadoc resume';
const WIDGET = 'application/vnd.jupyter.widget-view+json';

export function resumeInNewCell(panel: NotebookPanel): void {
  const takeOver = (event: MouseEvent) => {
    const button = event.target instanceof Element ? event.target.closest('.cudadoc-controls .cudadoc-resume') : null;
    if (!event.isTrusted || !(button instanceof HTMLButtonElement)) {
      return;
    }
    const index = panel.content.widgets.findIndex(cell => cell instanceof CodeCell && isLive(panel, cell, button));
    if (index >= 0) {
      event.stopPropagation(); // or the widget would tell the kernel, which would resume too
      button.disabled = true; // against a double click
      void runAt(panel, index + 1).finally(() => (button.disabled = false));
    }
  };
  panel.node.addEventListener('click', takeOver, { capture: true });
}

/** Whether the button is in a widget of the running kernel's. A saved notebook's HTML can imitate its classes. */
function isLive(panel: NotebookPanel, { outputArea }: CodeCell, button: Element): boolean {
  const index = outputArea.widgets.findIndex(output => output.node.contains(button));
  const id = index < 0 ? null : field(outputArea.model.get(index).data, WIDGET, 'model_id');
  return typeof id === 'string' && Boolean(panel.sessionContext.session?.kernel?.hasComm(id));
}

async function runAt({ content: notebook, sessionContext }: NotebookPanel, index: number): Promise<void> {
  notebook.model?.sharedModel.insertCell(index, { cell_type: 'code', source: CODE, metadata: { trusted: true } });
  const cell = notebook.widgets[index];
  if (cell?.model.sharedModel.getSource() === CODE) {
    notebook.deselectAll();
    notebook.activeCellIndex = index;
    void notebook.scrollToItem(index).catch(() => undefined); // a later scroll cancels this one
    await NotebookActions.runCells(notebook, [cell], sessionContext);
  }
}
