/** Talks to cudadoc in a notebook's kernel. Only the fixed texts in this file are ever run. */

import { ISessionContext } from '@jupyterlab/apputils';
import { KernelMessage } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';

import { recallStatus, rememberStatus } from './memory';
import { isNewReport, MIME } from './reports';

const STATUSES = ['off', 'watching', 'guarding', 'lost'] as const;
export type Status = (typeof STATUSES)[number];

// It imports nothing, so a kernel without cudadoc is left as it was.
const ASK = "getattr(__import__('sys').modules.get('cudadoc'), 'status', str)()";
const CODE = {
  load: '%load_ext cudadoc',
  replay: "__import__('cudadoc').replay()", // the magic would show the report anew, where nobody sees it
  restore: '%cudadoc restore',
  guardOn: '%config CudaDoc.guard = True',
  guardOff: '%config CudaDoc.guard = False'
};

const LOADS = /^%(re)?load_ext\s+cudadoc\b/m;

export interface Outcome {
  printed: string;
  /** The last version of a report that the kernel sent meanwhile. */
  update: KernelMessage.IUpdateDisplayDataMsg | null;
}

export class KernelLink {
  readonly changed = new Signal<this, Status>(this);
  status: Status = 'off';
  isPython = false;
  // Asking after every cell would redirect the output of the user's background tasks, so ask only with a reason.
  private stale = true;

  constructor(readonly session: ISessionContext) {
    session.kernelChanged.connect(() => this.recall());
    session.iopubMessage.connect((_, message) => {
      this.stale ||= mayChangeStatus(message);
      // The answer would wait for all the cells that are queued, which may take hours.
      if (this.status === 'off' && KernelMessage.isExecuteInputMsg(message) && LOADS.test(message.content.code)) {
        this.set('watching');
      }
    });
    session.statusChanged.connect((_, status) => {
      if (['starting', 'restarting', 'autorestarting', 'dead'].includes(status)) {
        this.stale = true;
        this.set('off');
      }
      this.askIfStale();
    });
    this.recall();
    void session.ready.then(() => this.askIfStale());
  }

  /** Runs it without making a cell of it, and says what came of it. Throws if it failed. */
  async run(name: keyof typeof CODE): Promise<Outcome> {
    const kernel = this.session.session?.kernel;
    if (!kernel) {
      throw new Error('The notebook has no kernel.');
    }
    const outcome: Outcome = { printed: '', update: null };
    const future = kernel.requestExecute({ code: CODE[name], silent: true, stop_on_error: false, allow_stdin: false });
    future.onIOPub = message => {
      if (KernelMessage.isStreamMsg(message)) {
        outcome.printed += message.content.text;
      }
    };
    // An update goes to the request that first showed the report, not to this one.
    const note = (_: unknown, message: KernelMessage.IMessage) => {
      if (KernelMessage.isUpdateDisplayDataMsg(message) && MIME in message.content.data) {
        outcome.update = message;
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

  /** A busy kernel cannot be asked, so after a reload the status is the one that this browser last saw. */
  private recall(): void {
    const known = recallStatus(this.session.session?.kernel?.id);
    this.stale = true;
    this.status = STATUSES.find(status => status === known) ?? 'off';
    this.isPython = this.status !== 'off';
    this.changed.emit(this.status);
  }

  private askIfStale(): void {
    if (this.stale && this.session.session?.kernel?.status === 'idle') {
      void this.ask();
    }
  }

  private async ask(): Promise<void> {
    this.stale = false;
    const kernel = this.session.session?.kernel;
    try {
      this.isPython = (await kernel?.info)?.language_info.name === 'python';
      if (!kernel || !this.isPython) {
        return;
      }
      const request = { code: '', silent: true, stop_on_error: false, user_expressions: { status: ASK } };
      const { content } = await kernel.requestExecute(request).done;
      if (content.status === 'ok') {
        const answer = content.user_expressions.status as { data?: Record<string, unknown> } | undefined;
        this.set(STATUSES.find(status => answer?.data?.['text/plain'] === `'${status}'`) ?? 'off');
      } else if (content.status !== 'error') {
        // It was queued behind a cell that failed, which is just when the status changes.
        this.stale = true;
        window.setTimeout(() => this.askIfStale(), 200);
      }
    } catch {
      this.stale = true; // the kernel went away
    }
  }

  private set(status: Status): void {
    this.status = status;
    rememberStatus(this.session.session?.kernel?.id, status);
    this.changed.emit(status);
  }
}

function mayChangeStatus(message: KernelMessage.IMessage): boolean {
  return KernelMessage.isExecuteInputMsg(message) ? /cudadoc/i.test(message.content.code) : isNewReport(message);
}
