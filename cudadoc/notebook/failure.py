from .view import ReportView
class Failure:
    def __init__(self, shell, options, report, *a):
        self.report = report
        self.view = ReportView(shell, report, on_replay=self.replay, on_scan=None, on_stop=lambda: None)
    def show(self): self.view.show()
    def save(self, key): ...
    def replay(self, unasked=False): ...
    def close(self): self.view.close()
