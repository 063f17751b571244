import json
import subprocess
import sys
import textwrap

import pytest

from tests import gpu


class Project:
    """An empty working folder with a CUDADOC_HOME of its own."""

    def __init__(self, root):
        self.folder, self.home = root / "work", root / "home"
        self.folder.mkdir()

    def write(self, name, *sources):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(textwrap.dedent(source).lstrip("\n") for source in sources))
        return path

    def start(self, *arguments, variables=None, **options):
        environment = gpu.environment(**{"CUDADOC_HOME": self.home} | (variables or {}))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=environment, text=True, **pipes, **options)

    def python(self, *arguments, typed="", **variables):
        with self.start(*arguments, variables=variables) as process:
            try:
                output = process.communicate(typed, timeout=300)
            finally:
                process.kill()
        return subprocess.CompletedProcess(arguments, process.returncode, *output)

    def cudadoc(self, *arguments, **options):
        return self.python("-m", "cudadoc", *arguments, **options)

    def reports(self, folder=None):
        folder = self.folder / folder if folder else self.home / "reports"
        return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
