"""Time and peak memory of `cudadoc explain` on long logs. Run it as `python bench/logs.py`, on Linux."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ASSERTION = (
    "/src/aten/src/ATen/native/cuda/Loss.cu:240: nll_loss_forward_reduce_cuda_kernel_2d: block: [{n},0,0], "
    "thread: [{m},0,0] Assertion `t >= 0 && t < n_classes` failed.\n"
)
PROGRESS = "\r\x1b[32mEpoch {m}\x1b[0m: 41%|████▏     | {n}/20000 [00:09<00:13, 8.71it/s, loss=2.3]\n"
SHAPES = {
    "assertion lines": ASSERTION,
    "assertions on one line": ASSERTION.replace("\n", " "),
    "progress bars, then one assertion": PROGRESS,
}
# A process's ru_maxrss starts from its parent's size. VmHWM does not.
PROGRAM = """
import sys, time
from cudadoc.cli import main
main(["explain", "--json", sys.argv[1]])
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(time.process_time(), peak, file=sys.stderr)
"""


def explain(line: str, megabytes: int) -> tuple[float, float]:
    """CPU seconds, start-up included, and peak resident megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "long.log")
        with path.open("wb") as log:
            lines = 0
            while log.tell() < megabytes * 10**6:
                log.write("".join(line.format(n=lines // 100, m=m) for m in range(100)).encode())
                lines += 100
            log.write(ASSERTION.format(n=0, m=0).encode())
        done = subprocess.run([sys.executable, "-c", PROGRAM, path], capture_output=True, text=True, check=True)
    answer = json.loads(done.stdout)
    if (answer["ops"][0], answer["count"]) != ("cross_entropy", 1 + lines * ("Assertion" in line)):
        raise RuntimeError(f"the log was misread: {answer}")
    seconds, kilobytes = done.stderr.split()
    return float(seconds), int(kilobytes) * 1024 / 10**6


def measure() -> list[tuple[str, str, str]]:
    """Rows of measure, target and result."""
    rows = []
    for name, line in SHAPES.items():
        (short_time, short_peak), (long_time, long_peak) = explain(line, 10), explain(line, 100)
        subject = f"`cudadoc explain`, 10 MB and 100 MB of {name}"
        rows.append((f"{subject}: CPU time", "linear", f"{short_time:.1f} s and {long_time:.1f} s"))
        rows.append((f"{subject}: peak memory", "flat", f"{short_peak:.0f} MB and {long_peak:.0f} MB"))
    return rows


if __name__ == "__main__":
    for row in measure():
        print(" | ".join(row))
