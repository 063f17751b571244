/** Goes from a location in a report to that line in its cell. */

import { Notification } from '@jupyterlab/apputils';
import { Cell } from '@jupyterlab/cells';
import { Notebook } from '@jupyterlab/notebook';

import { KernelLink } from './kernel';
import { locate, WHOLE_CELL } from './places';
import { allSites, nodeOf, Report, reportsIn, Site } from './reports';

/** The report says where in class names, because untrusted notebooks drop other attributes. */
const TARGET = /\bcudadoc-at-(\d+)-(\d+)(?: cudadoc-in-(\S+))?/;

export function followClicks(notebook: Notebook, link: KernelLink): void {
  notebook.node.addEventListener('click', event => {
    const location = event.target instanceof Element ? event.target.closest('.cudadoc-location') : null;
    const target = location && TARGET.exec(location.className);
    if (!target) {
      return;
    }
    // What is shown beneath the buttons belongs to the newest report of their cell.
    const reports = reportsIn(notebook).filter(each => each.owner.node.contains(location));
    const report = reports.find(each => nodeOf(each)?.contains(location)) ?? reports[0];
    const named = { code: '', count: Number(target[1]) || null, line: Number(target[2]), cellId: target[3] ?? null };
    const isNamed = ({ count, line, cellId }: Site) =>
      count === named.count && line === named.line && cellId === (named.cellId ?? cellId);
    if (report) {
      void jump(notebook, link, report, allSites(report.data).find(isNamed) ?? named);
    }
  });
}

export async function jump(notebook: Notebook, link: KernelLink, report: Report, site: Site): Promise<void> {
  const place = locate(notebook, report, site, link.made(report));
  if (!place) {
    Notification.info('That cell is no longer in this notebook as it ran.', { autoClose: 4000 });
    return;
  }
  await goTo(notebook, place.cell, site.line === WHOLE_CELL ? null : place.line);
  if (place.line === null && site.line !== WHOLE_CELL) {
    Notification.info('That line has changed since the report was made.', { autoClose: 4000 });
  }
}

/** Selects a cell, and puts the cursor on a line, which counts from 1. */
export async function goTo(notebook: Notebook, cell: Cell, line: number | null): Promise<void> {
  cell.inputHidden = false;
  notebook.deselectAll();
  notebook.activeCellIndex = notebook.widgets.indexOf(cell); // this also opens the headings above it
  await notebook.scrollToItem(notebook.activeCellIndex).catch(() => undefined); // a later scroll cancels this one
  if (line !== null) {
    await cell.ready;
    const position = { line: line - 1, column: Math.max(0, cell.editor?.getLine(line - 1)?.search(/\S/) ?? 0) };
    notebook.mode = 'edit';
    cell.editor?.focus();
    cell.editor?.setCursorPosition(position);
    cell.editor?.revealPosition(position);
  }
}
