"""Starts real kernels quickly, as forks of a server that has imported ipykernel and torch, and has not started CUDA.

Those imports take most of a short test's time. A restart gets a new interpreter, as a user's does.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time

import psutil
from jupyter_client.provisioning import LocalProvisioner


class ForkingProvisioner(LocalProvisioner):
    """Has the server fork the first kernel. `environment` is the server's own."""

    environment = None

    async def launch_kernel(self, cmd, **options):
        environment, self.environment = self.environment, None
        if environment is None:
            return await super().launch_kernel(cmd, **options)
        server = _server(tuple(environment.items()))
        request = [cmd[-2:], str(options["cwd"]), options["env"], options["stdout"].name]
        print(json.dumps(request), file=server.stdin, flush=True)
        self.process = _Fork(int(server.stdout.readline()))
        self.pid = self.pgid = self.process.pid
        return self.connection_info


class _Fork(psutil.Process):
    """Stands for a Popen. The exit status is lost, since the server does not wait for its children."""

    stdin = stdout = stderr = None

    def poll(self):
        return None if self.is_running() else 0

    def send_signal(self, number):
        if self.is_running():
            super().send_signal(number)

    def wait(self):
        while self.is_running():
            time.sleep(0.01)
        return 0


@functools.cache
def _server(environment):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, __file__], env=dict(environment), text=True, **pipes)
    atexit.register(server.kill)  # closing its input is not enough: a loader's worker may have inherited that
    return server


def _serve():
    """Forks for each request. It returns only in a fork, with the request."""
    del sys.path[0]
    gc.disable()
    for module in ("ipykernel.kernelapp", "ipywidgets", "torch", "torch._dynamo"):  # optimizers import the last
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(child, flush=True)
    os._exit(0)


def _be_kernel(arguments, folder, environment, log):
    from ipykernel.kernelapp import launch_new_instance

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open(os.devnull) as nothing, open(log, "ab") as output:
        for source, descriptor in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(source.fileno(), descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment, JPY_PARENT_PID=str(os.getppid()))  # so that it ends with the server
    tempfile.tempdir = None
    sys.argv[1:] = arguments
    launch_new_instance()


if __name__ == "__main__":
    _be_kernel(*_serve())
