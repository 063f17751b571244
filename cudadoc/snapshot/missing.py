"""What takes the place of an object that could not be saved or loaded."""

from typing import Any, ClassVar, NoReturn

from ..support import faults


class MissingError(Exception):
    """An object is not there. The text says what it was, to follow the words "which held"."""


class Missing:
    """Stands for an object that is not there, and raises MissingError with the reason when it is used."""

    used: ClassVar[list["Missing"]] = []  # kept here, since the user's code may swallow the exception

    def __init__(self, reason: str) -> None:
        self.__dict__["_reason"] = reason

    def __repr__(self) -> str:
        return f"<missing: {reason_for(self)}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self()  # any other attribute counts as a use

    def _fail(self, *_: object, **__: object) -> NoReturn:
        Missing.used.append(self)
        raise MissingError(reason_for(self))

    def _ignore(self, *_: object) -> None:
        """Takes the elements that pickle puts into a container after making it."""

    __call__ = __iter__ = __next__ = __len__ = __getitem__ = __contains__ = __enter__ = __exit__ = _fail
    __array__ = __aiter__ = __anext__ = __await__ = _fail
    __setitem__ = append = extend = _ignore


class Inert(Missing):
    """Stands for a tracker or a widget, which a replay is better off without. Every call does nothing."""

    def _same(self, *_: object, **__: object) -> Any:
        return self

    def __exit__(self, *_: object) -> None:  # type: ignore[override]
        pass

    def __bool__(self) -> bool:
        return True

    __call__ = __getitem__ = __enter__ = __add__ = _same  # type: ignore[assignment]


class Remains:
    """Holds the attributes of an object whose class is missing, so that a restore can tell which weights it had."""


def reason_for(missing: Missing) -> str:
    return str(missing.__dict__["_reason"])


def failed(error: Exception) -> Missing:
    """Returns what stands for an object whose loading raised this error."""
    faults.note("loading saved state", error)
    detail = faults.summary(error)[:200]
    return Missing(str(error) if isinstance(error, MissingError) else f"something that failed to load ({detail})")
