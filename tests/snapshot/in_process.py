"""A notebook's state without a kernel or a GPU, for what does not depend on either."""

from types import SimpleNamespace

from cudadoc.notebook.options import CudaDoc
from cudadoc.notebook.state import NotebookState
from cudadoc.program.source.cell import Cell


class Kernel:
    """One run of a kernel. A new one with the same `kernel_id` is what a restart gives."""

    def __init__(self, folder, namespace=None, kernel_id="one"):
        self.folder, self.variables = folder, {} if namespace is None else namespace
        exec("__name__ = '__main__'", self.variables)
        kernel = SimpleNamespace(parent=SimpleNamespace(connection_file=f"kernel-{kernel_id}.json"))
        hidden = dict(self.variables)
        shell = SimpleNamespace(user_ns=self.variables, user_ns_hidden=hidden, starting_dir=folder, kernel=kernel)
        self.state = NotebookState(shell, CudaDoc())
        self._count = 0

    def run(self, *cells, cell_id=None):
        for text in cells:
            self._run(text, cell_id)
            self.state.after_cell(lost=False)
        return self

    def fail(self, text="import torch", lost=False):
        saved = self.stop(text, lost)
        self.state.close()
        return saved

    def stop(self, text, lost=False):
        saved = self.state.save(self._run(text, None), lost)
        self.state.after_cell(lost)
        assert saved.wait(60) and not saved.problem
        return saved

    def _run(self, text, cell_id):
        self._count += 1
        self.state.before_cell(cell := Cell(text, self._count, cell_id), guarded=True)
        exec(text, self.variables)
        return cell

    def restore(self, *names, overwrite=False, earlier=False):
        return self.state.restore(list(names), overwrite, earlier)

    def value(self, expression):
        return eval(expression, self.variables)
