"""Tells whether local files have been written to, without reading them."""

import hashlib
import itertools
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

_ENTRIES = 4096


def stamp(locations: Sequence[str]) -> str:
    """A digest of sizes and times. Of a folder, the entries nearest to its top count."""
    found = [sorted(itertools.islice(_entries(location), _ENTRIES)) for location in locations if "://" not in location]
    return hashlib.sha256(repr(found).encode()).hexdigest()[:16]


def _entries(location: str) -> Iterator[tuple[int, int]]:
    # The location of a dataset in an HDF5 file goes on past the file's name.
    waiting = deque([next((str(path) for path in Path(location).parents if path.is_file()), location)])
    while waiting:
        with suppress(OSError):
            about = os.stat(path := waiting.popleft())
            yield about.st_size, about.st_mtime_ns
            if len(waiting) < _ENTRIES:
                with os.scandir(path) as entries:
                    waiting.extend(sorted(entry.path for entry in itertools.islice(entries, _ENTRIES)))
