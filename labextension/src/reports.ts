/** Reads cudadoc's reports out of a notebook. Anyone may have written that JSON, so every field is checked. */

import { CodeCell } from '@jupyterlab/cells';
import { Notebook } from '@jupyterlab/notebook';
import { KernelMessage } from '@jupyterlab/services';

export const MIME = 'application/vnd.cudadoc.report+json';
const MAX_STEPS = 16;
const MAX_DEPTH = 10;
const MAX_HEADLINE = 500;

/** A line in a cell. */
export interface Site {
  code: string;
  line: number;
  count: number | null;
  cellId: string | null;
}

/** The call on a line that warns went ahead. An inferred line was read from the source, not seen running. */
export type Role = 'fails' | 'warns' | 'origin' | 'inferred' | 'noticed';

export interface Report {
  /** The cell that shows it, and its place among that cell's outputs. */
  owner: CodeCell;
  index: number;
  data: unknown;
  metadata: unknown;
  /** The kernel process that made it, and its name there. Older reports do not say. */
  kernel: string | null;
  display: string | null;
  time: number;
  headline: string;
  /** The lines that bear on the failure, the failing one first. */
  sites: (Site & { role: Role })[];
}

export function isNewReport(message: KernelMessage.IMessage): message is KernelMessage.IDisplayDataMsg {
  return KernelMessage.isDisplayDataMsg(message) && MIME in message.content.data;
}

export function codeCells(notebook: Notebook): CodeCell[] {
  return notebook.widgets.filter((cell): cell is CodeCell => cell instanceof CodeCell && !cell.isDisposed);
}

/** Newest first. */
export function reportsIn(notebook: Notebook): Report[] {
  const reports: Report[] = [];
  for (const owner of codeCells(notebook)) {
    for (let index = 0; index < owner.model.outputs.length; index++) {
      const output = owner.model.outputs.get(index);
      const data = output.type === 'stream' ? undefined : output.data[MIME];
      if (data) {
        reports.push(read(owner, index, data, field(output.metadata, MIME)));
      }
    }
  }
  return reports.reverse().sort((a, b) => b.time - a.time);
}

/** The element that shows a report. A cell far from the viewport has none yet. */
export function nodeOf({ owner, index }: Report): HTMLElement | undefined {
  return owner.outputArea.widgets[index]?.node;
}

/** Every line of a cell that a report's data names. */
export function allSites(data: unknown, depth = 0): Site[] {
  if (typeof data !== 'object' || data === null || depth > MAX_DEPTH) {
    return [];
  }
  const found = site(data);
  return found ? [found] : Object.values(data).flatMap(part => allSites(part, depth + 1));
}

function read(owner: CodeCell, index: number, data: unknown, metadata: unknown): Report {
  const origin = field(data, 'finding', 'origin');
  const steps = [field(origin, 'first_non_finite'), ...list(field(origin, 'trail')).slice(0, MAX_STEPS)];
  const time = field(data, 'time');
  const as = (role: Role, holder: unknown, name = 'site') => {
    const found = site(field(holder, name));
    return found ? [{ ...found, role }] : [];
  };
  return {
    owner,
    index,
    data,
    metadata,
    kernel: text(field(metadata, 'kernel')),
    display: text(field(metadata, 'display')),
    time: typeof time === 'number' ? time : 0,
    headline: text(field(metadata, 'headline'))?.slice(0, MAX_HEADLINE) ?? 'See the report of this failure',
    sites: [
      ...as(field(data, 'error', 'type') === 'Warning' ? 'warns' : 'fails', field(data, 'finding')),
      ...steps.flatMap(step => as(field(step, 'inferred') ? 'inferred' : 'origin', step)),
      ...as('origin', origin, 'forward_site'),
      ...as('noticed', field(data, 'error'))
    ]
  };
}

function site(data: unknown): Site | null {
  const [code, line, count, cellId, file] = ['code', 'line', 'cell', 'cell_id', 'file'].map(name => field(data, name));
  if (file || typeof code !== 'string' || !code.trim() || typeof line !== 'number') {
    return null;
  }
  return { code: code.trim(), line, count: typeof count === 'number' ? count : null, cellId: text(cellId) };
}

export function field(data: unknown, ...path: string[]): unknown {
  for (const name of path) {
    data = typeof data === 'object' && data !== null ? (data as Record<string, unknown>)[name] : undefined;
  }
  return data;
}

export function text(data: unknown): string | null {
  return typeof data === 'string' ? data : null;
}

function list(data: unknown): unknown[] {
  return Array.isArray(data) ? data : [];
}
