"""Makes Linux look like the system in $PRETENDED_PLATFORM, to cudadoc's modules alone.

It changes `sys.platform`, and takes away the names that Python lacks there. It cannot imitate how that system behaves.
"""

import builtins
import ctypes
import importlib.machinery
import importlib.util
import mmap
import os
import signal
import socket
import sys
import types

PLATFORM = os.environ["PRETENDED_PLATFORM"]
LINUX_ONLY = {
    os: "O_PATH O_TMPFILE getxattr listxattr memfd_create pipe2 posix_fallocate removexattr sched_getaffinity setxattr",
    signal: "sigtimedwait sigwaitinfo",
    mmap: "MAP_DENYWRITE MAP_NORESERVE MAP_POPULATE",
}
POSIX_ONLY = {
    os: "O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK WNOHANG chown fchdir fchown fork forkpty geteuid getpgid getpgrp "
    "getuid killpg lchown mkfifo mknod posix_spawn pread register_at_fork setsid statvfs uname",
    signal: "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1 alarm pthread_sigmask setitimer sigwait",
    mmap: "MAP_ANONYMOUS MAP_PRIVATE MAP_SHARED PROT_READ",
    socket: "AF_UNIX",
}
POSIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios"}


def cudadoc_is_asking():
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] == "cudadoc"


def disguise(module, lacking=(), **replaced):
    class Disguised(types.ModuleType):
        def __getattribute__(self, name):
            if (name in lacking or name in replaced) and cudadoc_is_asking():
                if name in lacking:
                    raise AttributeError(f"{name} does not exist on {PLATFORM}")
                return replaced[name]
            return super().__getattribute__(name)

    module.__class__ = Disguised


def import_without_posix(name, globals=None, locals=None, fromlist=(), level=0, original=builtins.__import__):
    if name in POSIX_MODULES and not level and cudadoc_is_asking():
        raise ModuleNotFoundError(f"{name} does not exist on {PLATFORM}")
    return original(name, globals, locals, fromlist, level)


def library_by_name(name, original=ctypes.CDLL):
    return original(os.fspath(name))  # Windows has no library that stands for the whole process


def run_the_next_sitecustomize():
    """The simulated GPU has one too."""
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
        sys.modules["next_sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


disguise(sys, platform=PLATFORM)
tables = [LINUX_ONLY, POSIX_ONLY] if PLATFORM == "win32" else [LINUX_ONLY]
for each in POSIX_ONLY:
    disguise(each, {name for table in tables for name in table.get(each, "").split()})
if PLATFORM == "win32":
    builtins.__import__ = import_without_posix
    disguise(ctypes, CDLL=library_by_name)
run_the_next_sitecustomize()
