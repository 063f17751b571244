/** Talks to cudadoc in a notebook's kernel. Apart from the notebook's cells, only the fixed texts here are ever run. */

import { ISessionContext } from '@jupyterlab/apputils';
import { KernelMessage } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';

import { recall, remember } from './memory';
import { field, isNewReport, MIME, Report, text } from './reports';

const STATUSES = ['off', 'watching', 'guarding', 'lost'] as const;
export type Status = (typeof STATUSES)[number];

// They import nothing, so a kernel without cudadoc is left as it was.
const MODULES = "__import__('sys').modules";
const ASK = {
  status: `getattr(${MODULES}.get('cudadoc'), 'status', str)()`,
  answer: `getattr(getattr(${MODULES}.get('cudadoc.notebook.extension'), 'loaded', None), 'answer', str)()`
};
const CODE = {
  load: '%load_ext cudadoc',
  replay: "__import__('cudadoc').replay()", // the magic would show the report anew, where nobody sees it
  restore: '%cudadoc restore',
  guardOn: '%config CudaDoc.guard = True',
  guardOff: '%config CudaDoc.guard = False'
};

const LOADS = /^%(re)?load_ext\s+cudadoc\b/m;
const BUSY_AFTER = 3000; // in milliseconds without an answer

export type Output = Pick<KernelMessage.IDisplayDataMsg['content'], 'data' | 'metadata'>;

/** A cell to run after a fix: its execution count, its text as it ran, and its text with the fix. */
export type Step = [count: number, old: string, fixed: string];

/** A report whose controls still work. */
export interface LiveReport {
  /** The report, and then its controls. */
  outputs: Output[];
  /** Those that passed their trial, by the name that they have in the report's HTML. */
  fixes: Record<string, Step[]>;
  /** Whether the cell that shows it has been run since. */
  has_run_again: boolean;
}

/** What `Extension.answer` gives. */
export interface Answer {
  kernel: string;
  /** Whether the variables from before the last failure are on disk. */
  saved: boolean;
  reports: LiveReport[];
}

export interface Outcome {
  printed: string;
  /** The outputs that it made. */
  shown: Output[];
  /** The last version of a report that the kernel sent meanwhile. */
  update: Output | null;
}

/** Reads the metadata of one of cudadoc's outputs. */
export function about(output: { metadata: unknown } | undefined, name: string): unknown {
  return field(output?.metadata, MIME, name);
}

export class KernelLink {
  readonly changed = new Signal<this, void>(this);
  status: Status = 'off';
  isPython = false;
  /** The running kernel's last word. Null until it has been asked. */
  answer: Answer | null = null;
  private token = '';
  // Asking after every cell would redirect the output of the user's background tasks, so ask only with a reason.
  private stale = true;
  private questions = 0; // that await their answer

  constructor(readonly session: ISessionContext) {
    session.kernelChanged.connect(() => this.recall());
    session.iopubMessage.connect((_, message) => this.hear(message));
    session.statusChanged.connect((_, status) => {
      if (['starting', 'restarting', 'autorestarting', 'dead'].includes(status)) {
        this.stale = true;
        this.answer = null;
        this.set('off', '');
      }
      this.askIfStale();
    });
    session.connectionStatusChanged.connect((_, status) => {
      this.stale ||= status !== 'connected'; // messages may be lost meanwhile
    });
    this.recall();
    void session.ready.then(() => this.askIfStale());
  }

  get kernelId(): string | undefined {
    return this.session.session?.kernel?.id;
  }

  /** Whether nothing is known to have changed since the last answer. */
  get isCurrent(): boolean {
    return !this.stale && this.questions === 0;
  }

  /** Whether a report comes from the kernel's present process. */
  made(report: Report): boolean {
    return Boolean(this.token) && report.kernel === this.token;
  }

  /** What the kernel last said of a report in the notebook. */
  live({ display }: Report): LiveReport | undefined {
    return this.answer?.reports.find(({ outputs }) => about(outputs[0], 'display') === display);
  }

  /** Asks the kernel now, before something is done that cannot rest on memory. Null if it is busy or gone. */
  confirm(): Promise<Answer | null> {
    return Promise.race([this.ask(), new Promise<null>(resolve => window.setTimeout(resolve, BUSY_AFTER, null))]);
  }

  /** Runs it without making a cell of it, and says what came of it. Throws if it failed. */
  async run(name: keyof typeof CODE): Promise<Outcome> {
    const kernel = this.session.session?.kernel;
    if (!kernel) {
      throw new Error('The notebook has no kernel.');
    }
    const outcome: Outcome = { printed: '', shown: [], update: null };
    const future = kernel.requestExecute({ code: CODE[name], silent: true, stop_on_error: false, allow_stdin: false });
    future.onIOPub = message => {
      if (KernelMessage.isStreamMsg(message)) {
        outcome.printed += message.content.text;
      } else if (KernelMessage.isDisplayDataMsg(message) && about(message.content, 'display')) {
        outcome.shown.push(message.content);
      }
    };
    // An update goes to the request that first showed the report, not to this one.
    const note = (_: unknown, message: KernelMessage.IMessage) => {
      if (KernelMessage.isUpdateDisplayDataMsg(message) && MIME in message.content.data) {
        outcome.update = message.content;
      }
    };
    kernel.iopubMessage.connect(note);
    const { content } = await future.done.finally(() => kernel.iopubMessage.disconnect(note));
    await this.ask();
    const wasStopped = name === 'replay' && content.status === 'error' && content.ename === 'KeyboardInterrupt';
    if (content.status !== 'ok' && !wasStopped) {
      throw new Error(content.status === 'error' ? `${content.ename}: ${content.evalue}` : 'An earlier cell failed.');
    }
    return { ...outcome, printed: outcome.printed.trim() };
  }

  /** Learns what it can from a message. An answer would wait for all the cells that are queued, which may take hours. */
  private hear(message: KernelMessage.IMessage): void {
    if (KernelMessage.isExecuteInputMsg(message)) {
      this.stale ||= /cudadoc/i.test(message.content.code);
      if (this.status === 'off' && LOADS.test(message.content.code)) {
        this.set('watching');
      }
    } else if (isNewReport(message)) {
      const isLost = field(message.content.data, MIME, 'context') === 'lost';
      const status = isLost ? 'lost' : this.status === 'off' ? 'watching' : this.status;
      this.stale = true;
      remember(this.kernelId, { seen: text(about(message.content, 'display')) ?? '' });
      this.set(status, text(about(message.content, 'kernel')) ?? '');
    } else if (KernelMessage.isUpdateDisplayDataMsg(message) && MIME in message.content.data) {
      // A trial may end on a thread, while the kernel is idle.
      this.stale ||= JSON.stringify(message.content.data[MIME]).includes('"trial":"passed"');
      this.askIfStale();
    }
  }

  /** A busy kernel cannot be asked, so after a reload the status is the one that this browser last saw. */
  private recall(): void {
    const known = recall(this.kernelId);
    this.stale = true;
    this.answer = null;
    this.status = STATUSES.find(status => status === known.status) ?? 'off';
    this.token = known.token;
    this.isPython = this.status !== 'off';
    this.changed.emit();
  }

  private askIfStale(): void {
    if (this.stale && this.session.session?.kernel?.status === 'idle') {
      void this.ask();
    }
  }

  private async ask(): Promise<Answer | null> {
    this.stale = false;
    this.questions++;
    const kernel = this.session.session?.kernel;
    try {
      this.isPython = (await kernel?.info)?.language_info.name === 'python';
      if (!kernel || !this.isPython) {
        return null;
      }
      const request = { code: '', silent: true, stop_on_error: false, user_expressions: ASK };
      const { content } = await kernel.requestExecute(request).done;
      if (content.status === 'ok') {
        const status = field(content.user_expressions, 'status', 'data', 'text/plain');
        const answer = field(content.user_expressions, 'answer', 'data', 'application/json') as Answer | undefined;
        this.answer = answer ?? { kernel: '', saved: false, reports: [] };
        this.set(STATUSES.find(each => status === `'${each}'`) ?? 'off', this.answer.kernel);
        return this.answer;
      }
      if (content.status !== 'error') {
        // It was queued behind a cell that failed, which is just when the status changes.
        this.stale = true;
        window.setTimeout(() => this.askIfStale(), 200);
      }
    } catch {
      this.stale = true; // the kernel went away
    } finally {
      this.questions--;
    }
    return null;
  }

  private set(status: Status, token = this.token): void {
    this.status = status;
    this.token = token;
    remember(this.kernelId, { status, token });
    this.changed.emit();
  }
}
