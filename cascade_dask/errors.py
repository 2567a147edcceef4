"""What can go wrong, and how it is told."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_USERINFO = re.compile(r"(?<=://)[^/\s@]+@")
_QUERY = re.compile(r"(://[^\s?'\"]+)\?[^\s'\"]+")


def redact(text: str) -> str:
    """Remove passwords and signed queries from every URL in `text`."""
    return _QUERY.sub(r"\1", _USERINFO.sub("", text))


class CascadeError(Exception):
    """Every error that this package raises on purpose."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class InputError(CascadeError, ValueError):
    """A path, recipe, option or detector is wrong. Trying again will not help; the exit status is 2."""


class RunError(CascadeError):
    """A run failed part-way and can be resumed; the exit status is 1."""


class SetupError(InputError):
    """The cluster is set up wrongly, so that no image can run on it."""


class ClusterError(RunError):
    """The cluster has failed, whatever the image."""


class CascadeWarning(UserWarning):
    """Something that bears on how far a result can be trusted."""


def cause(error: BaseException) -> str:
    """One line on `error`, fit to end a message."""
    if isinstance(error, CascadeError):
        return str(error)
    # tensorstore appends its source locations and whole specification in brackets.
    text = re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)=", str(error))[0]
    return redact(f"{type(error).__name__}: {' '.join(text.split())}".removesuffix(": "))


@contextmanager
def wrap_errors(what: str, kind: type[CascadeError] = InputError) -> Iterator[None]:
    """Tell any other library's error as "`what`: cause"."""
    try:
        yield
    except CascadeError:
        raise
    except Exception as error:
        # Not chained: the original text can hold a signed URL.
        raise kind(f"{what}: {cause(error)}").with_traceback(error.__traceback__) from None


@contextmanager
def in_stage(index: int) -> Iterator[None]:
    """Say which stage an error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"stage {index}: {error}") from None
