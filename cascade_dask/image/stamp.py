"""Shows from their sizes and times that an image's local files have not changed, without reading them."""

from __future__ import annotations

import hashlib
import os
import stat
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from cascade_dask.image import Image
from cascade_dask.image.formats.arrays import IN_MEMORY

# So many take a twentieth of a second on a local disk. With more, it is cheaper to read again what the run read.
_MOST_FILES = 2**14
# File systems round times, the coarsest to two seconds, so a file that is younger can change again unseen.
_CLOCK_TICK_NS = 2 * 10**9


class ImageStamp(NamedTuple):
    """A `digest` of the sizes and times of an image's files. If it `is_proof`, no write can leave it the same."""

    digest: str
    is_proof: bool

    @classmethod
    def of(cls, image: Image) -> ImageStamp:
        local = [path for path in image.paths if "://" not in path]
        try:
            files = sorted(islice(_files(local), _MOST_FILES))
        except OSError:
            return cls("", False)
        is_whole = local == list(image.paths) and IN_MEMORY not in image.location and 0 < len(files) < _MOST_FILES
        settled_ns = time.time_ns() - _CLOCK_TICK_NS
        is_settled = all(file.changed_ns < settled_ns for file in files)
        return cls(hashlib.sha256(ascii(files).encode()).hexdigest()[:16], is_whole and is_settled)

    @property
    def saved(self) -> str | None:
        """The digest to save for `vouches_for`, or None if it proves nothing."""
        return self.digest if self.is_proof else None

    def vouches_for(self, saved: str | None) -> bool:
        """Whether the image is certainly as it was when `saved` was kept. If not, it may still be."""
        return self.is_proof and self.digest == saved


class _File(NamedTuple):
    """A file's size and times. A copy can keep the time of modification, but not that of the last change."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int


def _files(paths: Iterable[str]) -> Iterator[_File]:
    """The files and folders at `paths`, and all that those folders hold."""
    for path in paths:
        about = os.stat(path)
        yield _File(path, about.st_size, about.st_mtime_ns, about.st_ctime_ns)
        if stat.S_ISDIR(about.st_mode):
            with os.scandir(path) as entries:
                yield from _files(entry.path for entry in entries)
