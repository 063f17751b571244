/** Makes the Stop button work while a cell runs, when the kernel may leave a widget's click in its queue. */

import { NotebookPanel } from '@jupyterlab/notebook';
import { KernelMessage } from '@jupyterlab/services';

export function forwardStopClicks(panel: NotebookPanel): void {
  panel.node.addEventListener('click', event => {
    const kernel = panel.sessionContext.session?.kernel;
    const isStop = event.target instanceof Element && event.target.closest('.cudadoc-controls button.cudadoc-stop');
    if (isStop && kernel) {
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
