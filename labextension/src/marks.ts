/** Marks the failing line and the lines that the bad value came from, in their cells' editors. */

import { StateEffect, StateField } from '@codemirror/state';
import { Decoration, DecorationSet, EditorView } from '@codemirror/view';
import { Cell } from '@jupyterlab/cells';
import { CodeMirrorEditor } from '@jupyterlab/codemirror';
import { Notebook } from '@jupyterlab/notebook';

import { checksum, checksumAsItRan, locate } from './places';
import { Report } from './reports';

const LEADS = {
  fails: '',
  warns: '',
  origin: 'The bad value came through this line.\n',
  inferred: 'Judging by the source, the bad value may have come through this line.\n'
};

interface Mark {
  line: number;
  role: 'fails' | 'warns' | 'origin' | 'changed';
  title: string;
}

/** One layer of marks in an editor. Any change to the text clears it. */
function layer(): (cell: Cell, marks: () => Mark[]) => void {
  const setMarks = StateEffect.define<Mark[]>();
  const field = StateField.define<DecorationSet>({
    create: () => Decoration.none,
    update(current, { docChanged, effects, newDoc }) {
      const marks = effects.find(effect => effect.is(setMarks))?.value;
      if (!marks) {
        return docChanged ? Decoration.none : current;
      }
      const ranges = marks
        .filter(({ line }) => line <= newDoc.lines)
        .map(({ line, role, title }) =>
          Decoration.line({ class: `cudadoc-line-${role}`, attributes: { title } }).range(newDoc.line(line).from)
        );
      return Decoration.set(ranges, true);
    },
    provide: self => EditorView.decorations.from(self)
  });
  // A cell far from the viewport has no editor yet.
  return (cell, marks) =>
    void cell.ready.then(() => {
      const editor = cell.isDisposed ? null : cell.editor;
      if (editor instanceof CodeMirrorEditor) {
        if (!editor.state.field(field, false)) {
          editor.injectExtension(field);
        }
        editor.editor.dispatch({ effects: setMarks.of(marks()) });
      }
    });
}

const drawMarks = layer();
const drawChanges = layer();

/** Highlights the lines that a fix has changed, until the cell changes again or runs. */
export function highlightChanged(cell: Cell, lines: number[]): void {
  const fixed = checksum(cell);
  const marks = lines.map(line => ({ line, role: 'changed', title: 'The fix changed this line.' }) as const);
  drawChanges(cell, () => (checksum(cell) === fixed ? marks : []));
}

export function clearChanged(cell: Cell): void {
  if (cell.node.querySelector('.cudadoc-line-changed')) {
    drawChanges(cell, () => []);
  }
}

/** Keeps one notebook's marks in step with the reports of its running kernel. */
export class Marks {
  private wanted = new Map<Cell, Mark[]>();
  /** A report has no checksum of a cell from before a restart. For those, this has the one at the first marking. */
  private firstSeen = new Map<string, number>();

  constructor(private readonly notebook: Notebook) {}

  refresh(reports: Report[]): void {
    const marked = [...this.wanted.keys()];
    this.wanted = this.collect(reports);
    for (const cell of new Set([...marked, ...this.wanted.keys()])) {
      drawMarks(cell, () => this.wanted.get(cell) ?? []);
    }
  }

  private collect(reports: Report[]): Map<Cell, Mark[]> {
    const wanted = new Map<Cell, Mark[]>();
    const firstSeen = new Map<string, number>();
    for (const report of reports) {
      for (const site of report.sites) {
        const place = locate(this.notebook, report, site, true);
        if (site.role === 'noticed' || !place) {
          continue;
        }
        const { cell, line } = place;
        const key = `${report.time} ${report.owner.model.id} ${cell.model.id}`;
        const now = checksum(cell);
        firstSeen.set(key, this.firstSeen.get(key) ?? now);
        const isAsItRan = now === (checksumAsItRan(report, site.count) ?? firstSeen.get(key));
        const marks = wanted.get(cell) ?? [];
        if (line !== null && isAsItRan && marks.every(mark => mark.line !== line)) {
          const role = site.role === 'inferred' ? 'origin' : site.role;
          wanted.set(cell, [...marks, { line, role, title: LEADS[site.role] + report.headline }]);
        }
      }
    }
    this.firstSeen = firstSeen;
    return wanted;
  }
}
