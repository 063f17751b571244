"""Gathers the packages that the check needs besides torch, for a Linux machine that has no network."""

from __future__ import annotations

import argparse
import importlib.util
import platform
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".whl"
NEEDED = ["cloudpickle", "IPython", "ipywidgets", "PIL", "psutil", "webencodings", "wrapt"]  # by cudadoc
NEEDED += ["expecttest", "ipykernel", "jupyter_client", "pytest"]  # by the check
# Colab's notebook stack, and what it imports. Resolving the declared dependencies would bring all of JupyterLab.
PACKAGES = """
    ipykernel==6.17.1 ipython==7.34.0 ipywidgets==7.7.1 jupyter_client==7.4.9 jupyter_core==5.9.1 traitlets==5.7.1
    backcall cloudpickle decorator entrypoints ipython_genutils jedi matplotlib_inline nest_asyncio packaging parso
    pexpect pickleshare platformdirs prompt_toolkit psutil ptyprocess pygments python-dateutil pyzmq six tornado wcwidth
    exceptiongroup expecttest iniconfig pillow pluggy pytest tomli webencodings wrapt
""".split()  # noqa: SIM905


def supply(folder: Path, site: Path) -> list[str]:
    """If this Python lacks a package, unpacks all the wheels, as their versions go together. Returns their path."""
    missing = [name for name in NEEDED if not importlib.util.find_spec(name)]
    if not missing:
        return []
    if not (wheels := sorted(folder.glob("*.whl"))):
        version = "{}.{}".format(*sys.version_info)
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}, and {folder} holds no wheels.\n"
            f'Gather them with `make gpu-wheels ARGS="--python {version}"` on a machine that has a network.'
        )
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    return [str(site)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check.wheels", description=__doc__)
    parser.add_argument("--python", default="{}.{}".format(*sys.version_info), help="that machine's (%(default)s)")
    parser.add_argument("--processor", default=platform.machine(), help="x86_64 or aarch64 (%(default)s)")
    parser.add_argument("--wheels", type=Path, default=FOLDER, help="the folder; its wheels are replaced")
    options = parser.parse_args()
    systems = ["manylinux2010", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(12, 29))]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={options.python}", *(f"--platform={each}_{options.processor}" for each in systems)]
    options.wheels.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.wheels) as fresh:
        if subprocess.run([*command, "--dest", fresh, *PACKAGES], check=False).returncode:
            sys.exit(f"pip could not gather the wheels. {options.wheels} is as it was.")
        for old in options.wheels.glob("*.whl"):
            old.unlink()
        sizes = [new.replace(options.wheels / new.name).stat().st_size for new in Path(fresh).iterdir()]
    print(
        f"{len(sizes)} wheels for Python {options.python}, {sum(sizes) / 1e6:.0f} MB in all, are in {options.wheels}."
    )


if __name__ == "__main__":
    main()
