/** cudadoc for JupyterLab 4 and Notebook 7. Python draws the report; this adds what only a front end can do. */

import { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker, NotebookActions, NotebookPanel } from '@jupyterlab/notebook';
import { IStatusBar } from '@jupyterlab/statusbar';
import { Signal } from '@lumino/signaling';
import { Menu } from '@lumino/widgets';

import { addCommands, COMMANDS } from './commands';
import { followClicks } from './jump';
import { KernelLink } from './kernel';
import { clearChanged } from './marks';
import { deliverMissedOutputs } from './outputs';
import { keepInStep } from './refresh';
import { resumeInNewCell } from './resume';
import { revealNewReports } from './reveal';
import { StatusItem } from './status';
import { forwardStopClicks } from './stop';

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'cudadoc:plugin',
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette, IStatusBar],
  activate(app, tracker: INotebookTracker, palette: ICommandPalette | null, statusBar: IStatusBar | null) {
    // Two views of one notebook share a session.
    const links = new WeakMap<NotebookPanel['sessionContext'], KernelLink>();
    const current = () => (tracker.currentWidget ? links.get(tracker.currentWidget.sessionContext) : undefined);

    addCommands(app, tracker, current);
    const menu = new Menu({ commands: app.commands });
    for (const command of Object.values(COMMANDS)) {
      menu.addItem({ command });
      palette?.addItem({ command, category: 'cudadoc' });
      app.contextMenu.addItem({ command, selector: '.jp-Notebook .cudadoc-report' });
    }

    const item = new StatusItem(menu);
    const changed = new Signal<StatusItem, void>(item);
    statusBar?.registerStatusItem(plugin.id, {
      item,
      align: 'left',
      rank: 3,
      isActive: () => app.shell.currentWidget === tracker.currentWidget && (current()?.status ?? 'off') !== 'off',
      activeStateChanged: changed
    });
    const refresh = () => {
      item.setStatus(current()?.status ?? 'off');
      changed.emit();
      Object.values(COMMANDS).forEach(command => app.commands.notifyCommandChanged(command));
    };

    const adopt = (panel: NotebookPanel) => {
      const link = links.get(panel.sessionContext) ?? new KernelLink(panel.sessionContext);
      links.set(panel.sessionContext, link);
      link.changed.connect(refresh);
      keepInStep(panel, link);
      followClicks(panel.content, link);
      deliverMissedOutputs(panel, link);
      revealNewReports(panel);
      forwardStopClicks(panel);
      resumeInNewCell(panel);
    };
    tracker.forEach(adopt);
    tracker.widgetAdded.connect((_, panel) => adopt(panel));
    tracker.currentChanged.connect(refresh);
    NotebookActions.executed.connect((_, { cell }) => clearChanged(cell));
  }
};

export default plugin;
