"""A folder on a disk or on object storage, whose files appear whole or not at all."""

from __future__ import annotations

import glob
import io
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from cascade_dask import validation
from cascade_dask.errors import InputError, redact
from cascade_dask.storage.atomic import atomic_output
from cascade_dask.storage.contents import ANYTHING, Contents, Entry
from cascade_dask.storage.guard import END_BYTES
from cascade_dask.storage.location import Location
from cascade_dask.storage.names import PRODUCTS, RUN_FILES

T = TypeVar("T")

UNFINISHED = ".unfinished"
_REMOVAL_PASSES = 5
_PAGE_BYTES = 2**20
# A larger array, as among a detector's arguments, is only described in a JSON file.
_MOST_LISTED = 1024
# What file managers leave in any folder that they show.
_CLUTTER = (".DS_Store", "Thumbs.db", "desktop.ini")

_private_buckets: set[str] = set()
"""The buckets that refused anonymous access and accepted credentials, so that it need not be tried for each file."""


@dataclass(frozen=True)
class Folder:
    """A folder that a command writes and reads back. Names in it are relative, with forward slashes.

    A local `url` is the real path, and `given_path` the one that the user gave, if there was one. `str()` of a folder
    holds no credentials.
    """

    url: str = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    given_path: str | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Folder:
        if isinstance(path, str):
            path = path.removeprefix("file://")
            if "://" in path:
                return cls(path.rstrip("/"), dict(options or {}))
        given = validation.path("the folder", path)
        return cls(str(given.resolve()), {}, str(given))

    @property
    def given(self) -> str:
        """The path or URL as it was given. `keep_apart` needs to see the links in it."""
        return self.given_path or self.url

    def __str__(self) -> str:
        return redact(self.url)

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def inside(self, name: str) -> Folder:
        return Folder(f"{self.url}/{name}", self.options)

    def _locate(self, name: str = "") -> tuple[Any, str]:
        """The fsspec file system, with the credentials for writing, and the path of `name` in it."""
        return self._location(name).logins()[-1].service.filesystem()

    def _location(self, name: str) -> Location:
        folder = Location(self.url, self.options)
        return folder / name if name else folder

    def _reading(self, name: str, read: Callable[[Location], T]) -> T:
        """The result of `read` on the file or folder `name`: anonymously, as for an image, or else with credentials."""
        *anonymous, signed = self._location(name).logins()
        if not anonymous:
            return read(signed)
        bucket = self.url.partition("://")[2].partition("/")[0]
        if bucket in _private_buckets:
            return read(signed)
        try:
            return read(anonymous[0])
        except (FileNotFoundError, ConnectionError):
            raise
        except OSError:  # Not only PermissionError: some servers answer an unsigned request with 400.
            pass
        try:
            result = read(signed)
        except FileNotFoundError:
            _private_buckets.add(bucket)
            raise
        _private_buckets.add(bucket)
        return result

    def write(self, name: str, content: bytes, durable: bool = True) -> None:
        """Write a file. A `durable` one survives a power cut; others may be cut short by one."""
        if not self.is_local:
            filesystem, path = self._locate(name)
            filesystem.pipe_file(path, content)
            return
        with atomic_output(Path(self.url, name)) as temporary, open(temporary, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def names(self, name: str = "") -> list[str]:
        """The sorted names in a folder, without what file managers leave; none if there is no such folder."""
        return sorted(item for item in self._reading(name, Location.all_names) if not _is_clutter(item))

    def require_empty(self, present: Sequence[str], wanted: str) -> None:
        """Refuse this folder as an output if anything is `present` in it, since that is not the `wanted` kind."""
        if present:
            shown = [*present[:3], "…"] if len(present) > 3 else present
            raise InputError(f"{self} holds {', '.join(shown)}, and no {wanted}. Give a new or empty folder.")

    def own_files(self, name: str = "", contents: Contents = RUN_FILES) -> list[str]:
        """The files at or under `name` that are among `contents`. Links are followed, as a reader would."""
        if self.is_local:
            found = self._local_files(name, contents)
        else:
            found = self._reading("", lambda folder: _remote_files(folder, name))
        return sorted(file for file in found if contents.holds(file) and not file.endswith(UNFINISHED))

    def _local_files(self, name: str, contents: Contents) -> list[str]:
        found = []
        for parent, folders, files in os.walk(os.path.join(self.url, name), followlinks=True):
            relative = Path(parent).relative_to(self.url)
            prefix = "".join(f"{part}/" for part in relative.parts)
            folders[:] = [folder for folder in folders if contents.holds(f"{prefix}{folder}/")]
            found += [prefix + file for file in files]
        return found

    def remove(self, name: str, contents: Contents | None = None) -> None:
        """Remove the file or the folder `name`, as far as it is among `contents`. A user's files in it stay.

        By default those are a run's files. A name that is not in a run's products is scratch, and goes whole.
        """
        if contents is None:
            contents = RUN_FILES if name.partition("/")[0] in PRODUCTS else ANYTHING
        if not self.is_local:
            self._remove_remote(name, contents)
            return
        # A status, or the record of a task that ran twice, can land in a folder while it is being emptied.
        for _ in range(_REMOVAL_PASSES):
            entries = [entry for entry in contents.walk(self.url, name) if entry.is_own and not entry.is_link]
            for entry in entries:
                self._remove_entry(entry)
            if all(entry.name.endswith("/") for entry in entries):
                return

    def _remove_remote(self, name: str, contents: Contents) -> None:
        filesystem, root = self._locate()
        with suppress(FileNotFoundError):
            paths = [path for path in filesystem.find(f"{root}/{name}") if contents.holds(path[len(root) + 1 :])]
            if any(map(glob.has_magic, paths)):
                # fsspec's `rm`, which is quicker, takes brackets or a star in a name for a pattern.
                for path in paths:
                    filesystem.rm_file(path)
            elif paths:
                filesystem.rm(paths)

    def _remove_entry(self, entry: Entry) -> None:
        path = Path(self.url, entry.name)
        if entry.name.endswith("/"):
            with suppress(OSError):
                path.rmdir()  # Only if it is empty.
        else:
            path.unlink(missing_ok=True)

    def read(self, name: str) -> bytes:
        return self._reading(name, Location.read)

    def open(self, name: str) -> Any:
        """A seekable binary file to read."""
        return self._reading(name, lambda file: file.open(_PAGE_BYTES))

    def is_file(self, name: str) -> bool:
        if self.is_local:
            return os.path.isfile(os.path.join(self.url, name))
        try:
            self._reading(name, lambda file: file.read_range(0, 1))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False
        return True

    def head(self, name: str) -> bytes:
        """The start of a file, enough to tell what wrote it; nothing if there is no such file."""
        try:
            return self._reading(name, lambda file: file.read_range(0, END_BYTES)[0])
        except (FileNotFoundError, NotADirectoryError):
            return b""

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, to_json(value, indent=2).encode() + b"\n")

    def read_json(self, name: str, remedy: str = "Restore it, or run again into a new folder.") -> Any:
        """The content of a file, or None if there is none. `remedy` ends the message if it is damaged."""
        try:
            content = self.read(name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            return json.loads(content)
        except ValueError as error:
            raise InputError(f"{self}/{name} is damaged: {error}. {remedy}") from None

    def write_arrays(self, name: str, arrays: Mapping[str, NDArray[Any]], durable: bool = False) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        self.write(name, buffer.getvalue(), durable)

    @contextmanager
    def arrays(self, name: str) -> Iterator[Mapping[str, NDArray[Any]]]:
        """The arrays of a file. Each is read, and its checksum tested, when it is asked for."""
        with self.open(name) as file:
            yield np.load(file, allow_pickle=False)


def _remote_files(folder: Location, name: str) -> list[str]:
    """The relative names of all the files at or under `name` in a remote folder."""
    filesystem, root = folder.service.filesystem()
    return [path[len(root) + 1 :] for path in filesystem.find(f"{root}/{name}".rstrip("/"))]


def _is_clutter(name: str) -> bool:
    return name in _CLUTTER or name.startswith("._") or name.endswith(UNFINISHED)


def to_json(value: Any, **options: Any) -> str:
    """`value` as JSON. Paths and NumPy values become plain ones, and any other object the name of its type."""
    return json.dumps(value, default=_plain, **options)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.ndarray) and value.size > _MOST_LISTED:
        return f"<{value.dtype} array of shape {value.shape}>"
    return value.tolist() if hasattr(value, "tolist") else f"<{type(value).__name__}>"
