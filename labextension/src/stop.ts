/** Makes the Stop button work while a cell runs, when an older kernel leaves a widget's click in its queue. */

import { NotebookPanel } from '@jupyterlab/notebook';
import { KernelMessage } from '@jupyterlab/services';

export function forwardStopClicks(panel: NotebookPanel): void {
  panel.node.addEventListener('click', event => {
    const kernel = panel.sessionContext.session?.kernel;
    const isStop = event.target instanceof Element && event.target.closest('.cudadoc-controls button.cudadoc-stop');
    // A kernel with subshells sees the click itself, on the thread that reads its queue.
    if (isStop && kernel && !kernel.supportsSubshells) {
      const request = KernelMessage.createMessage<KernelMessage.IListSubshellRequestMsg>({
        msgType: 'cudadoc_stop_request' as 'list_subshell_request', // the types admit only Jupyter's own messages
        channel: 'control',
        session: kernel.clientId,
        content: {}
      });
      kernel.sendControlMessage(request);
    }
  });
}
