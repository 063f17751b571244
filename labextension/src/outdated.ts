/** Corrects what a report says of the present, once that is no longer so and its kernel will send no update. */

import { KernelLink, Output } from './kernel';
import { asStored } from './outputs';
import { field, Report, text } from './reports';

const GPU_STATE = /<div class="cudadoc-gpu"([^>]*)>.*?<\/div>/g;
const OFFER = /<div class="cudadoc-offer"([^>]*)>.*?<\/div>/g;
const RUNNING = /(The replay on CPU|The scan|The dry run) is running/g;

export function correctOutdated(link: KernelLink, reports: Report[]): void {
  const context = (report: Report) => field(report.data, 'context');
  const lost = new Set(reports.filter(report => context(report) === 'lost').map(report => report.kernel));
  for (const report of reports) {
    const isLost = (report.kernel !== null && lost.has(report.kernel)) || (link.made(report) && link.status === 'lost');
    if (isLost && context(report) === 'alive') {
      rewrite(report, html =>
        html
          .replace(GPU_STATE, '<div$1><strong>The GPU was lost after this report.</strong></div>')
          .replace(OFFER, '<div$1>The cell can no longer be resumed.</div>')
      );
    }
    const isRunning = ['replay', 'scan'].some(work => field(report.data, work, 'state') === 'running');
    if (isRunning && link.answer && link.isCurrent && !link.live(report)) {
      rewrite(report, html => html.replace(RUNNING, '$1 had not ended when this was saved'));
    }
  }
}

function rewrite({ owner, index }: Report, change: (html: string) => string): void {
  const { data, metadata } = owner.model.outputs.get(index).toJSON() as unknown as Output;
  const html = text(data['text/html']);
  if (html && change(html) !== html) {
    owner.model.outputs.set(index, asStored({ data: { ...data, 'text/html': change(html) }, metadata }));
  }
}
