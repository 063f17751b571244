/** Finds the cells and lines that a report names. Cells move, change and run again after it is made. */

import { Cell, CodeCell } from '@jupyterlab/cells';
import { Notebook } from '@jupyterlab/notebook';

import { codeCells, field, Report, Site, text } from './reports';

/** In place of a line's number, for a cell that is to be run again. */
export const WHOLE_CELL = 0;

export interface Place {
  cell: CodeCell;
  /** From 1, or null if the cell no longer holds that code. */
  line: number | null;
}

/** The kernel knows no id for a cell that ran before cudadoc was loaded. Once its text has told, it is kept here. */
const recognised = new Map<string, string>();

/** The cell behind an execution count of the report's, by its id or else by the text that it ran. */
export function cellOf(notebook: Notebook, report: Report, count: number | null, id?: string | null): CodeCell | null {
  const cells = codeCells(notebook);
  const key = `${report.kernel ?? report.time} ${count ?? ''}`;
  const ids = [id ?? text(field(report.metadata, 'cell_ids', String(count))), recognised.get(key)];
  const named = ids.map(each => cells.find(cell => cell.model.id === each)).find(Boolean);
  const ran = checksumAsItRan(report, count);
  if (named || ran === null) {
    return named ?? null;
  }
  const same = cells.filter(cell => checksum(cell) === ran);
  const found = only(same) ?? only(same.filter(cell => cell.model.executionCount === count));
  if (found) {
    recognised.set(key, found.model.id);
  }
  return found;
}

/** Recognises the report's cells now, before the user edits them. */
export function rememberCells(notebook: Notebook, report: Report): void {
  for (const count of Object.keys(field(report.metadata, 'sources') ?? {})) {
    cellOf(notebook, report, Number(count));
  }
}

/** Where a site is now. Execution counts repeat after a restart, so they count only while the report `isLive`. */
export function locate(notebook: Notebook, report: Report, site: Site, isLive: boolean): Place | null {
  const cell = cellOf(notebook, report, site.count, site.cellId);
  if (cell) {
    return { cell, line: lineOf(cell, site) };
  }
  if (!isLive || site.cellId || field(report.metadata, 'cell_ids', String(site.count))) {
    return null;
  }
  const places = codeCells(notebook)
    .map(cell => ({ cell, line: lineOf(cell, site) }))
    .filter(({ line }) => line !== null || site.line === WHOLE_CELL);
  const counted = only(places.filter(({ cell }) => site.count !== null && cell.model.executionCount === site.count));
  return counted ?? (site.line === WHOLE_CELL ? null : only(places));
}

export function checksumAsItRan(report: Report, count: number | null): number | null {
  const found = field(report.metadata, 'sources', String(count));
  return typeof found === 'number' ? found : null;
}

/** As Python's zlib.crc32 of the text in UTF-8. The browser's own digests need HTTPS, which a server may lack. */
export function checksum(cell: Cell): number {
  let crc = ~0;
  for (const byte of new TextEncoder().encode(cell.model.sharedModel.getSource().trim())) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) {
      crc = crc & 1 ? (crc >>> 1) ^ 0xedb88320 : crc >>> 1;
    }
  }
  return ~crc >>> 0;
}

function lineOf(cell: Cell, site: Site): number | null {
  const lines = cell.model.sharedModel.getSource().split(/\r?\n/);
  const matches = lines.flatMap((line, index) => (line.trim() === site.code ? [index + 1] : []));
  return matches.includes(site.line) ? site.line : only(matches);
}

function only<T>(items: T[]): T | null {
  return items.length === 1 ? (items[0] ?? null) : null;
}
