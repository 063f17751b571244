"""Turns the network off for Python's sockets. Local sockets in scratch work, because DataLoader workers need them."""

import functools
import os
import socket
import sys
import threading
from types import ModuleType
from typing import Any

from ..support.imports import when_imported
from .overlay import Overlay
from .patching import Function
from .refusals import NETWORK

_UNIX = getattr(socket, "AF_UNIX", None)
_ABSTRACT_PREFIX = "\0cudadoc-replay-"
_making_pair = threading.local()


def shorten_listener_addresses() -> None:
    """A socket's path holds 107 bytes, which multiprocessing can exceed under scratch. Abstract names are short."""

    def patch(connection: ModuleType) -> None:
        original = connection.arbitrary_address
        vars(connection)["arbitrary_address"] = lambda family: (
            _ABSTRACT_PREFIX + os.urandom(12).hex() if family == "AF_UNIX" else original(family)
        )

    if sys.platform == "linux":
        when_imported("multiprocessing.connection", patch)
        when_imported("multiprocess.connection", patch)  # the fork of it that Hugging Face's datasets uses


def install(overlay: Overlay, native_sockets_denied: bool) -> dict[str, Function]:
    """Patches `socket.socket`, and returns audit checks for what remains."""

    def refuse(address: Any) -> None:
        if isinstance(address, tuple):
            host, port = (*address, None)[:2]
            host = os.fsdecode(host) if isinstance(host, bytes) else host or "this machine"
            address = f"{host}:{port}" if port else host
        raise overlay.refusals.refuse(NETWORK, str(address).replace("\0", "@"))

    def check(endpoint: socket.socket, address: Any) -> None:
        if address is None or getattr(_making_pair, "now", False):
            return
        if endpoint.family == _UNIX:
            # Others lead to servers on this machine, such as a database or Docker.
            address = os.fsdecode(bytes(address) if isinstance(address, bytearray | memoryview) else address)
            if address.startswith(_ABSTRACT_PREFIX) or overlay.in_scratch(address):
                return
        refuse(address)

    def checked(method: Function) -> Function:
        """The audit event comes only after a host name in the address has been looked up."""

        @functools.wraps(method)
        def call(endpoint: socket.socket, *args: Any) -> Any:
            check(endpoint, args[-1] if args else None)
            return method(endpoint, *args)

        return call

    for name in ("bind", "connect", "connect_ex", "sendto"):
        setattr(socket.socket, name, checked(getattr(socket.socket, name)))
    if native_sockets_denied:
        _make_sockets_inert()
    if _UNIX is None:
        _let_pairs_use_loopback()
    lookups = ("socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo")
    return {
        **dict.fromkeys(("socket.bind", "socket.connect", "socket.sendto", "socket.sendmsg"), check),
        **dict.fromkeys(lookups, refuse),
        "socket.getaddrinfo": lambda host, port, *_: refuse((host, port)),
    }


def _make_sockets_inert() -> None:
    """The kernel refuses to make an internet socket. A stand-in delays the refusal until the host is known."""
    initialise = socket.socket.__init__

    def replacement(self: Any, family: int = -1, type: int = -1, proto: int = -1, fileno: int | None = None) -> None:
        if fileno is None and family in (-1, socket.AF_INET, socket.AF_INET6):
            family = socket.AF_INET if family == -1 else family
            type = socket.SOCK_STREAM if type == -1 else type
            proto, fileno = max(proto, 0), socket.socket(socket.AF_UNIX).detach()
        initialise(self, family, type, proto, fileno)

    set_option = socket.socket.setsockopt

    def setsockopt(self: Any, *args: Any) -> None:
        if self.family not in (socket.AF_INET, socket.AF_INET6):
            set_option(self, *args)

    for name, method in {"__init__": replacement, "setsockopt": setsockopt}.items():
        setattr(socket.socket, name, method)


def _let_pairs_use_loopback() -> None:
    """On Windows, the socket pair that asyncio needs is a loopback connection."""
    original = socket.socketpair

    def socketpair(*args: Any, **kwargs: Any) -> Any:
        _making_pair.now = True
        try:
            return original(*args, **kwargs)
        finally:
            _making_pair.now = False

    socket.socketpair = socketpair
