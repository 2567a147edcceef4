"""A folder of temporary files that the processes of one machine share, and that never fills its disk."""

import glob
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

# Every process that uses the folder holds a shared lock on this file.
_USERS = ".users"
_TOTAL = ".total"
# Deleting files takes a listing of them all, so more room is made than the next file needs.
_SHARE_KEPT = 7 / 8


@dataclass(eq=False)
class Scratch:
    """Files of at most `limit` bytes in all, and never more than the disk has left. The oldest make room.

    A file may be deleted at any time. Whoever has it open keeps its content.
    """

    folder: str
    limit: float

    def open(self, name: str, create: bool = True) -> BinaryIO:
        """The file for reading and writing. If there is none, an empty one is created unless that is not wanted."""
        return _open(os.path.join(self.folder, name), create)

    def allot(self, file: BinaryIO, size: int) -> None:
        """Make an empty file `size` bytes of zeros long. Raises OSError if there is no room for it."""
        with self._total() as total:
            used = int.from_bytes(total.read(), "little")
            room = min(self.limit, (used + shutil.disk_usage(self.folder).free) / 2)
            if size > room:
                raise OSError(f"{self.folder} has no room for {size:,} bytes")
            if used + size > room:
                used = self._trim(room * _SHARE_KEPT - size)
            file.truncate(size)
            os.pwrite(total.fileno(), (used + size).to_bytes(8, "little"), 0)

    def halve(self) -> None:
        """Use half as much from now on. A write has failed, so there is less room than the disk says."""
        with self._total() as total:
            self.limit = min(self.limit, int.from_bytes(total.read(), "little")) / 2

    @contextmanager
    def _total(self) -> Iterator[BinaryIO]:
        """The file that holds the sum of the others' sizes."""
        with self.open(_TOTAL) as total, locked(total):
            yield total

    def _trim(self, most: float) -> int:
        """Delete the oldest files until `most` bytes are left at most. Returns the bytes left."""
        with os.scandir(self.folder) as entries:
            files = {entry.path: entry.stat() for entry in entries if entry.name not in (_USERS, _TOTAL)}
        used = sum(status.st_size for status in files.values())
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if used <= max(most, 0):
                break
            os.unlink(path)
            used -= files[path].st_size
        return used


def _open(path: str, create: bool = True) -> BinaryIO:
    flags = os.O_RDWR | os.O_CREAT if create else os.O_RDWR
    return open(os.open(path, flags, 0o600), "r+b", buffering=0)


@contextmanager
def locked(file: BinaryIO, *, wait: bool = True, exclusive: bool = True) -> Iterator[None]:
    """A lock on a file, which the system frees if its holder is killed. Without `wait`, may raise BlockingIOError."""
    import fcntl  # Windows has none, and uses no scratch.

    operation = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    fcntl.flock(file, operation if wait else operation | fcntl.LOCK_NB)
    try:
        yield
    finally:
        # Closing the file would not be enough if a detector has forked meanwhile.
        fcntl.flock(file, fcntl.LOCK_UN)


@contextmanager
def scratch_folder(parent: str, name: str) -> Iterator[str]:
    """A folder in `parent`, the same for all processes of this machine that give `name`. The last to leave deletes it.

    Those that killed processes left there are deleted too.
    """
    prefix = os.path.join(parent, f"cascade-dask-chunks-{socket.gethostname()}@")
    for folder in glob.glob(f"{glob.escape(prefix)}*"):
        _delete_unused(folder)
    folder = prefix + name
    with ExitStack() as stack:
        stack.callback(_delete_unused, folder)
        while not _join(folder, stack):
            pass
        yield folder


def _join(folder: str, stack: ExitStack) -> bool:
    """Count as a user of `folder` until `stack` closes. False if another process deleted it just then."""
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    path = os.path.join(folder, _USERS)
    with suppress(FileNotFoundError):
        users = stack.enter_context(_open(path))
        stack.enter_context(locked(users, exclusive=False))
        return os.path.samestat(os.stat(path), os.fstat(users.fileno()))
    return False


def _delete_unused(folder: str) -> None:
    with suppress(OSError), _open(os.path.join(folder, _USERS)) as users, locked(users, wait=False):
        shutil.rmtree(folder)
