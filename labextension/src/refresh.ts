/** Keeps what the extension adds to a notebook in step with its reports and its kernel. */

import { NotebookPanel } from '@jupyterlab/notebook';

import { FixButtons } from './fixes';
import { KernelLink } from './kernel';
import { Marks } from './marks';
import { correctOutdated } from './outdated';
import { rememberCells } from './places';
import { reportsIn } from './reports';

const DELAY = 100; // in milliseconds: a running cell may change its output thousands of times a second

export function keepInStep(panel: NotebookPanel, link: KernelLink): void {
  const notebook = panel.content;
  const marks = new Marks(notebook);
  const buttons = new FixButtons(panel, link);
  const refresh = throttled(panel, () => {
    const reports = reportsIn(notebook);
    correctOutdated(link, reports);
    const own = reports.filter(report => link.made(report));
    own.forEach(report => rememberCells(notebook, report));
    marks.refresh(own);
    buttons.refresh(own);
  });
  notebook.modelContentChanged.connect(refresh);
  link.changed.connect(refresh, panel);
  void panel.context.ready.then(refresh);

  // JupyterLab draws an output some time after the model has it, and anew at each update.
  const redraw = throttled(panel, () => buttons.refresh(reportsIn(notebook)));
  const observer = new MutationObserver(() => {
    if (link.answer?.reports.some(({ fixes }) => Object.keys(fixes).length > 0)) {
      redraw();
    }
  });
  observer.observe(notebook.node, { childList: true, subtree: true });
  panel.disposed.connect(() => observer.disconnect());
}

function throttled(panel: NotebookPanel, action: () => void): () => void {
  let timer: number | undefined;
  return () => {
    timer ??= window.setTimeout(() => {
      timer = undefined;
      if (!panel.isDisposed) {
        action();
      }
    }, DELAY);
  };
}
