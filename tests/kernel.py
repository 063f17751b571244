"""Drives a real Jupyter kernel the way a front end does."""

import ast
import contextlib
import json
import queue
import re
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client import KernelManager

from cudadoc.report import MIME
from tests import gpu
from tests.kernel_server import ForkingProvisioner

LOAD_PROTECTED = "%load_ext cudadoc\n%config CudaDoc.auto_replay = False"
LOAD = f"{LOAD_PROTECTED}\n%config CudaDoc.protect = False"  # so that a bad call really kills the GPU
READ_AFTER_IMPORTS = re.compile("CUDADOC_|HF_HUB_|JPY_|USE_HUB_KERNELS")


class KernelDied(Exception):
    pass


@dataclass
class Result:
    error: str | None = None
    outputs: dict = field(default_factory=dict)  # by display id, each as it was last updated
    versions: list[dict] = field(default_factory=list)  # every report that was sent, updates included
    text: str = ""
    tracebacks: list[str] = field(default_factory=list)
    expressions: dict = field(default_factory=dict)

    @property
    def bundles(self):
        return list(self.outputs.values())

    @property
    def reports(self):
        return [bundle[MIME] for bundle in self.bundles if MIME in bundle]

    @property
    def shown(self):
        """Everything a front end without HTML would show."""
        return self.text + "\n".join(bundle.get("text/plain", "") for bundle in self.bundles)


class Notebook:
    """One kernel on the GPU, working in an empty folder, with its own CUDADOC_HOME. Use it in a `with` block.

    With `preloaded`, it starts with torch imported, unless it has variables that an import might read.
    """

    def __init__(self, python=sys.executable, preloaded=False, **variables):
        self._is_fork = preloaded and sys.platform == "linux" and all(map(READ_AFTER_IMPORTS.match, variables))
        self._root = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.folder, self.home = Path(self._root.name, "work"), Path(self._root.name, "home")
        self.folder.mkdir()
        defaults = {"CUDADOC_HOME": self.home, "IPYTHONDIR": Path(self._root.name, "ipython")}
        self._environment = gpu.environment(**defaults | variables)
        self._python = str(python)
        self.widgets = {}  # comm id -> the widget's state, as the front end knows it

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile()
        try:
            self._start()
        except RuntimeError:
            self._log.seek(0)
            if b"Address already in use" not in self._log.read():  # a port can be taken before the kernel binds it
                raise
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=True)
            self._start()
        return self

    def _start(self):
        self.manager = KernelManager(kernel_name="python3")
        self.manager.kernel_spec.argv = [self._python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        if self._is_fork:
            self.manager.provisioner = ForkingProvisioner(parent=self.manager, kernel_spec=self.manager.kernel_spec)
            self.manager.provisioner.environment = gpu.environment()
        self.manager.start_kernel(cwd=self.folder, env=self._environment, stdout=self._log, stderr=self._log)
        self._connect()

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._log.close()
        self._root.cleanup()

    def _connect(self):
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def restart(self, now=True):
        self.client.stop_channels()
        self.manager.restart_kernel(now=now)
        self._connect()

    def send(self, source, stop_on_error=False, cell_id=None, **options):
        """Starts a cell. Pass the answer to `wait`."""
        self.client.session.metadata = {"cellId": cell_id} if cell_id else {}
        return self.client.execute(source, stop_on_error=stop_on_error, allow_stdin=False, **options)

    def wait(self, request, timeout=300):
        result = Result()
        deadline = time.monotonic() + timeout
        while not self._ended(self._next(self.client.get_iopub_msg, deadline), request, result):
            pass
        while (reply := self._next(self.client.get_shell_msg, deadline))["parent_header"]["msg_id"] != request:
            pass
        content = reply["content"]
        if content["status"] != "ok":
            result.error = f"{content.get('ename', content['status'])}: {content.get('evalue')}"
        result.expressions = content.get("user_expressions", {})
        return result

    def run(self, source, timeout=300, **options):
        for _ in range(20):  # for a moment after a cell that stopped the queue, ipykernel aborts each request unread
            result = self.wait(self.send(source, **options), timeout)
            if not (result.error or "").startswith("aborted"):
                break
            time.sleep(0.05)
        return result

    def ok(self, *cells):
        """Runs cells that must pass, and returns the last one's result."""
        for cell in cells:
            result = self.run(cell)
            assert result.error is None, "\n".join(result.tracebacks)
        return result

    def until(self, condition, timeout=120):
        """Reads the kernel's messages until `condition(result so far)` holds."""
        result = Result()
        deadline = time.monotonic() + timeout
        while not condition(result):
            self._ended(self._next(self.client.get_iopub_msg, deadline), None, result)
        return result

    def _next(self, receive, deadline):
        while time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                return receive(timeout=0.5)
            if not self.manager.is_alive():
                raise KernelDied("the kernel died")
        raise TimeoutError("the kernel did not answer in time")

    def _ended(self, message, request, result):
        kind, content = message["msg_type"], message["content"]
        if kind in ("display_data", "update_display_data", "execute_result"):
            result.outputs[content.get("transient", {}).get("display_id", len(result.outputs))] = content["data"]
            result.versions += filter(None, [content["data"].get(MIME)])
        elif kind == "stream":
            result.text += content["text"]
        elif kind == "error":
            result.tracebacks.append("\n".join(content["traceback"]))
        elif kind in ("comm_open", "comm_msg"):
            self.widgets.setdefault(content["comm_id"], {}).update(content["data"].get("state", {}))
        return content.get("execution_state") == "idle" and message["parent_header"].get("msg_id") == request

    def value(self, expression, timeout=300):
        """Evaluates an expression to JSON without running a cell."""
        dumped = f"__import__('json').dumps({expression})"
        answer = self.run("", timeout, silent=True, user_expressions={"it": dumped}).expressions["it"]
        if answer["status"] != "ok":
            raise RuntimeError("\n".join(answer["traceback"]))
        return json.loads(ast.literal_eval(answer["data"]["text/plain"]))

    def report(self, call="last_report"):
        return self.value(f"(lambda report: report and report.to_dict())(__import__('cudadoc').{call}())")

    def counter(self, name):
        """One of the simulated GPU's counters: syncs, launches, bytes_to_host, pinned_bytes, device_bytes."""
        types = "__import__('ctypes')"
        function = f"{types}.CFUNCTYPE({types}.c_long, {types}.c_char_p)(('simcuda_counter', {types}.CDLL(None)))"
        return self.value(f"{function}(b'{name}')")

    def click(self, label):
        """Clicks the newest button with this label."""
        buttons = [comm for comm, state in self.widgets.items() if label in state.get("description", "")]
        assert buttons, f"no button labelled {label!r}"
        content = {"comm_id": buttons[-1], "data": {"method": "custom", "content": {"event": "click"}}}
        self.client.shell_channel.send(self.client.session.msg("comm_msg", content))
