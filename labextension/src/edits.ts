/** Changes the text of several cells as one edit, which one undo in any of them takes back. */

import { CodeCell } from '@jupyterlab/cells';
import { CodeMirrorEditor, ySyncFacet } from '@jupyterlab/codemirror';

export interface Edit {
  cell: CodeCell;
  old: string;
  fixed: string;
}

/** The lines from `start` up to `end` of the old text give way to `lines`. All count from 0. */
interface Hunk {
  start: number;
  end: number;
  lines: string[];
}

/** The parts of a cell's Yjs model that JupyterLab's interface leaves out. */
interface History {
  ysource: {
    doc: { transact(change: () => void, origin: unknown): void };
    delete(start: number, length: number): void;
  };
  undoManager: {
    undoStack: unknown[];
    stopCapturing(): void;
    on(event: 'stack-item-popped', listener: () => void): void;
  } | null;
}

/** Whether a cell has this text. IPython forgets line endings and the blank lines at the end. */
export function holds(cell: CodeCell, text: string): boolean {
  return linesOf(cell.model.sharedModel.getSource()).join('\n') === linesOf(text).join('\n');
}

/** Makes the edits, whose cells must hold their old text. Returns the changed lines of each, which count from 1. */
export function applyAsOne(edits: Edit[]): number[][] {
  const changed = edits.map(({ cell, fixed }) => rewrite(cell, fixed));
  // By default each cell has its own history, so the others follow the one in which the user undoes or redoes.
  let state: 'old' | 'fixed' = 'fixed';
  for (const edit of edits) {
    historyOf(edit.cell).undoManager?.on('stack-item-popped', () => {
      const [before, after] = [state, state === 'fixed' ? 'old' : 'fixed'] as const;
      if (!edit.cell.isDisposed && holds(edit.cell, edit[after])) {
        state = after;
        for (const other of edits.filter(each => !each.cell.isDisposed && holds(each.cell, each[before]))) {
          rewrite(other.cell, other[after]);
        }
      }
    });
  }
  return changed;
}

/** Changes only the lines that differ, as one step of the cell's history. */
function rewrite(cell: CodeCell, text: string): number[] {
  const model = cell.model.sharedModel;
  dropCarriageReturns(cell);
  const lines = model.getSource().split('\n');
  const hunks = differences(linesOf(model.getSource()), linesOf(text));
  const offset = (line: number) => lines.slice(0, line).reduce((sum, each) => sum + each.length + 1, 0);
  historyOf(cell).undoManager?.stopCapturing();
  model.transact(() => {
    for (const { start, end, lines: added } of [...hunks].reverse()) {
      if (end < lines.length) {
        model.updateSource(offset(start), offset(end), added.map(line => `${line}\n`).join(''));
      } else {
        // The last line has no line break, so each takes the one before it.
        const ending = (start > 0 ? ['', ...added] : added).join('\n');
        model.updateSource(Math.max(0, offset(start) - 1), offset(end) - 1, ending);
      }
    }
  });
  historyOf(cell).undoManager?.stopCapturing();
  let shift = 1;
  return hunks.flatMap(({ start, end, lines: added }) => {
    const numbers = added.map((_, index) => start + shift + index);
    shift += added.length - (end - start);
    return numbers;
  });
}

/** The editor shows a CRLF as one character, and so puts every later change of the model in the wrong place. */
function dropCarriageReturns(cell: CodeCell): void {
  const { ysource, undoManager } = historyOf(cell);
  const returns = [...cell.model.sharedModel.getSource().matchAll(/\r(?=\n)/g)].reverse();
  const steps = undoManager?.undoStack.length ?? 0;
  // The editor takes a change from its own binding for one that it has already.
  const origin = cell.editor instanceof CodeMirrorEditor ? cell.editor.state.facet(ySyncFacet) : null;
  undoManager?.stopCapturing();
  ysource.doc.transact(() => returns.forEach(({ index }) => ysource.delete(index, 1)), origin);
  undoManager?.undoStack.splice(steps);
}

/** The hunks between the lines of a longest common subsequence. */
function differences(old: string[], fixed: string[]): Hunk[] {
  const width = fixed.length + 1;
  const lengths = new Uint32Array((old.length + 1) * width);
  const common = (i: number, j: number) => lengths[i * width + j] ?? 0;
  for (let i = old.length - 1; i >= 0; i--) {
    for (let j = fixed.length - 1; j >= 0; j--) {
      lengths[i * width + j] =
        old[i] === fixed[j] ? common(i + 1, j + 1) + 1 : Math.max(common(i + 1, j), common(i, j + 1));
    }
  }
  const hunks: Hunk[] = [];
  for (let i = 0, j = 0; i < old.length || j < fixed.length; i++, j++) {
    const [start, first] = [i, j];
    while (old[i] !== fixed[j]) {
      if (j === fixed.length || (i < old.length && common(i + 1, j) >= common(i, j + 1))) {
        i++;
      } else {
        j++;
      }
    }
    if (i > start || j > first) {
      hunks.push({ start, end: i, lines: fixed.slice(first, j) });
    }
  }
  return hunks;
}

function linesOf(text: string): string[] {
  return text.replace(/[\r\n]+$/, '').split(/\r?\n/);
}

function historyOf(cell: CodeCell): History {
  return cell.model.sharedModel as unknown as History;
}
