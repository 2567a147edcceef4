"""The claim on an output folder that a command fills over a long time, and may resume."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.storage.contents import Contents
from cascade_dask.storage.folder import Folder
from cascade_dask.storage.guard import Place, keep_apart
from cascade_dask.storage.names import LOCK

T = TypeVar("T")


@contextmanager
def claim_folder(
    folder: Folder,
    contents: Contents,
    inputs: Iterable[Place | None],
    inspect: Callable[[], T],
    is_final: Callable[[T], bool] | None = None,
) -> Iterator[T]:
    """Hold `folder` for a command that writes `contents` and reads `inputs`, and give what `inspect` finds there.

    `inspect` looks at what the folder holds, changes nothing, and raises an InputError unless the command may go on.
    If what it found `is_final`, the command will write nothing, and the folder is not locked.
    """
    keep_apart(folder.given, inputs, contents)
    found = inspect()  # Not even the lock goes into a folder of other things.
    if is_final and is_final(found):
        yield found
        return
    with _locked(folder):
        yield inspect()  # Another command may have ended since.


def names_in(folder: Folder) -> list[str]:
    """The names in a claimed folder, without the claim's own lock."""
    return [name for name in folder.names() if name != LOCK]


def not_ours(folder: Folder, name: str) -> InputError:
    """The error for a user's file that has a name that the command writes."""
    return InputError(f"{folder}/{name} is not the run's own, and would be lost. Move it away, or give a new folder.")


@contextmanager
def _locked(folder: Folder) -> Iterator[None]:
    """Keep other commands out of a local folder. Object storage has no locks.

    The system frees the lock when its process dies. A folder that gained nothing is left as it was.
    """
    if not folder.is_local:
        yield
        return
    import filelock

    root = Path(folder.url)
    existed = root.exists()
    lock = filelock.FileLock(root / LOCK, thread_local=False)
    with wrap_errors(f"{folder} cannot be written to"):
        if (root / LOCK).is_symlink() or folder.head(LOCK):
            raise not_ours(folder, LOCK)
        root.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"{folder} is in use by a run that is still going") from None
        except NotImplementedError:
            pass  # Some parallel file systems have no locks, and are treated like object storage.
    try:
        yield
    finally:
        with suppress(OSError):
            (root / LOCK).unlink()
        lock.release()
        if not existed:
            with suppress(OSError):
                root.rmdir()  # Only if it is empty.
