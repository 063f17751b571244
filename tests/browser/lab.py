"""A real JupyterLab or Notebook 7 on loopback, and a notebook open in a browser."""

import contextlib
import json
import secrets
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

from tests import gpu

PREBUILT = Path(__file__).parents[2] / "labextension" / "prebuilt"
_EXTENSION = "**/lab/extensions/cudadoc/**"
_PANEL = "window.jupyterapp.shell.currentWidget"
_COMMANDS = {
    "Guard Every Cell": "cudadoc:toggle-guard",
    "Replay on CPU": "cudadoc:replay",
    "Restart Kernel and Restore Variables": "cudadoc:restart-and-restore",
}
in_both_front_ends = pytest.mark.parametrize(
    "app", ["jupyterlab", pytest.param("notebook", marks=pytest.mark.thorough)]
)


class Server:
    """It reads and writes only beneath `root`, and asks the internet for nothing."""

    def __init__(self, root, python=sys.executable, app="jupyterlab"):
        self.root, self.folder, self.token = root, root / "work", secrets.token_hex()
        self._python, self.app = python, app

    def __enter__(self):
        self.folder.mkdir()
        (self.root / "path" / "labextensions").mkdir(parents=True)
        (self.root / "path" / "labextensions" / "cudadoc").symlink_to(PREBUILT)
        changes = self.root / "config" / "lab" / "user-settings" / "@jupyterlab" / "apputils-extension"
        changes.mkdir(parents=True)
        (changes / "notification.jupyterlab-settings").write_text('{"fetchNews": "false", "checkForUpdates": false}')
        folders = {
            "JUPYTER_PATH": "path",
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTER_RUNTIME_DIR": "runtime",
            "IPYTHONDIR": "ipython",
            "CUDADOC_HOME": "home",
        }
        options = [
            *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"),
            *("--LabApp.extension_manager=readonly", f"--IdentityProvider.token={self.token}"),
        ]
        environment = gpu.environment(**{name: self.root / folder for name, folder in folders.items()})
        with open(self.root / "log", "w") as log:
            command = [self._python, "-m", self.app, *options]
            self._process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(StopIteration, ValueError, OSError):
                self.url = json.loads(next((self.root / "runtime").glob("jpserver-*.json")).read_text())["url"]
                self._request("GET", "api/status")
                return self
            time.sleep(0.2)
        self.__exit__()
        raise RuntimeError((self.root / "log").read_text())

    def __exit__(self, *_):
        self._process.terminate()
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _request(self, method, path):
        request = urllib.request.Request(self.url + path, None, {"Authorization": f"token {self.token}"}, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
            return response.read()

    def kernel(self):
        """Returns what the server knows of its one kernel."""
        (model,) = json.loads(self._request("GET", "api/kernels"))
        return model

    def stop_kernels(self):
        for session in json.loads(self._request("GET", "api/sessions")):
            self._request("DELETE", f"api/sessions/{session['id']}")

    def write(self, name, cells):
        """Cells are source texts, or nbformat cells. The notebook is untrusted until it is run and saved."""
        cells = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), self.folder / name)


class Tab:
    def __init__(self, page, server, name):
        self.page, self.is_lab = page, server.app == "jupyterlab"
        self.report = page.locator(".jp-RenderedHTML .cudadoc-report")
        self.controls = page.locator(".cudadoc-controls")
        self.status = page.locator(".cudadoc-status-item")
        self._url = f"{server.url}{'lab/tree' if self.is_lab else 'notebooks'}/{name}?reset&token={server.token}"
        self._load()
        self.wait_until_idle()

    def _load(self):
        self.page.goto(self._url)
        expect(self.page.locator(".jp-Notebook .jp-CodeCell .cm-content").first).to_be_visible()

    def save_and_reload(self, extension=True):
        """The kernel lives on, and may be busy."""
        self.command("docmanager:save")
        self.page.unroute(_EXTENSION)
        if not extension:
            self.page.route(_EXTENSION, lambda route: route.abort())
        self._load()

    def wait_until_idle(self):
        self.page.wait_for_function(f"{_PANEL}?.sessionContext?.session?.kernel?.status === 'idle'")

    def command(self, name, **arguments):
        """Runs one of JupyterLab's commands to its end."""
        self.page.evaluate("async ([n, a]) => { await jupyterapp.commands.execute(n, a) }", [name, arguments])

    def select(self, index):
        self.page.evaluate(f"n => {_PANEL}.content.scrollToItem({_PANEL}.content.activeCellIndex = n)", index)

    def edit(self, index, source):
        self.page.evaluate(f"([n, text]) => {_PANEL}.model.cells.get(n).sharedModel.setSource(text)", [index, source])

    def sources(self):
        return self.page.evaluate(f"[...{_PANEL}.model.cells].map(cell => cell.sharedModel.getSource())")

    def start(self, *indices):
        """Queues cells, and does not wait for them."""
        for index in indices:
            self.select(index)
            self.page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")

    def notice(self, text):
        return self.page.locator(".jp-toast-message", has_text=text)

    def close_dialog(self):
        """Returns its text."""
        dialog = self.page.get_by_role("dialog")
        text = dialog.locator(".cudadoc-output").inner_text()
        dialog.get_by_role("button", name="Ok").click()
        return text

    def run(self, *indices):
        """Returns the text of the last cell's outputs."""
        for index in indices:
            self.select(index)
            self.command("notebook:run-cell")
        outputs = f"{_PANEL}.content.activeCell.outputArea.node"
        # JupyterLab draws text a moment after the command has ended.
        self.page.wait_for_function(f"[...{outputs}.querySelectorAll('.jp-RenderedText')].every(n => n.textContent)")
        return self.page.evaluate(f"{outputs}.innerText")

    def button(self, label):
        return self.controls.get_by_role("button", name=label)

    def follow(self, location):
        self.report.locator(".cudadoc-location", has_text=location).first.click()

    def choose(self, label):
        """Picks one of cudadoc's commands, from the status bar if that shows one."""
        self.page.wait_for_function("name => jupyterapp.commands.isEnabled(name)", arg=_COMMANDS[label])
        if not self.status.is_visible():
            self.page.evaluate("name => void jupyterapp.commands.execute(name)", _COMMANDS[label])
            return
        self.status.click()
        self.page.get_by_role("menuitem", name=label).or_(self.page.get_by_role("menuitemcheckbox", name=label)).click()

    def expect_status(self, text):
        """Notebook 7 has no status bar, and shows a lost GPU only by the commands that it offers."""
        if self.is_lab:
            expect(self.status).to_have_text(text)
        guard = "jupyterapp.commands.is{}('cudadoc:toggle-guard') === {}".format
        self.page.wait_for_function(guard("Enabled", json.dumps(text != "GPU lost")))
        self.page.wait_for_function(guard("Toggled", json.dumps("guarding" in text)))

    def answer(self, question, button):
        dialog = self.page.get_by_role("dialog")
        expect(dialog).to_contain_text(question)
        dialog.get_by_role("button", name=button).click()

    def counts(self):
        return self.page.evaluate(f"[...{_PANEL}.model.cells].map(cell => cell.executionCount)")

    def editor_text(self, index):
        return self.page.evaluate(f"n => {_PANEL}.content.widgets[n].editor.state.doc.toString()", index)

    def marked(self, role):
        return self.page.locator(f".cudadoc-line-{role}")

    def expect_selected(self, cell):
        self.page.wait_for_function(f"{_PANEL}.content.activeCellIndex === {cell}")

    def expect_cursor(self, cell, line):
        """The line counts from 1."""
        notebook = f"{_PANEL}.content"
        editor = f"{notebook}.activeCell.editor"
        self.page.wait_for_function(
            f"{notebook}.activeCellIndex === {cell} && {editor}?.hasFocus() "
            f"&& {editor}.getCursorPosition().line === {line - 1}"
        )
