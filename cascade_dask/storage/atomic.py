"""Files and folders that appear whole or not at all."""

import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TEMPORARY = re.compile(r"\.[0-9a-f]{32}\.unfinished")


def temporary_name() -> str:
    """A new name for something that is being written. The leading dot hides it from Parquet readers."""
    return f".{uuid.uuid4().hex}.unfinished"


def is_temporary(name: str) -> bool:
    """Whether `temporary_name` may have given this name."""
    return bool(_TEMPORARY.fullmatch(name))


@contextmanager
def temporary_beside(target: Path) -> Iterator[Path]:
    """A free path on the file system of `target`. Whatever is left there is removed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(temporary_name())
    try:
        yield temporary
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary)
        else:
            temporary.unlink(missing_ok=True)


@contextmanager
def atomic_output(target: Path) -> Iterator[Path]:
    """A path at which to write a file or a folder. If all goes well, that takes the place of `target`."""
    with temporary_beside(target) as new:
        yield new
        if not (new.is_dir() and target.is_dir()):
            new.replace(target)
            return
        # No call swaps two folders on every system.
        with temporary_beside(target) as old:
            target.rename(old)
            try:
                new.rename(target)
            except BaseException:
                old.rename(target)
                raise
