"""A folder on a disk or on object storage, whose files appear whole or not at all."""

from __future__ import annotations

import glob
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

from cascade_dask import validation
from cascade_dask.errors import InputError, redact
from cascade_dask.image import Array
from cascade_dask.storage.atomic import atomic_output
from cascade_dask.storage.contents import ANYTHING, Contents, Entry
from cascade_dask.storage.guard import END_BYTES
from cascade_dask.storage.names import PRODUCTS, RUN_FILES

UNFINISHED = ".unfinished"
_REMOVALS = 5
# A larger array, as among a detector's arguments, is only described in a JSON file.
_MOST_LISTED = 1024
# What file managers leave in any folder that they show.
_CLUTTER = (".DS_Store", "Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class Folder:
    """Names are relative, with forward slashes. `str()` of it holds no credentials.

    A local `url` is the real path, and `by_links` the path that the user gave, if there was one.
    """

    url: str = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    by_links: str | None = field(default=None, repr=False, compare=False)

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
        """The path or URL for the guard, which needs the links on the way."""
        return self.by_links or self.url

    def __str__(self) -> str:
        return redact(self.url)

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    def inside(self, name: str) -> Folder:
        return Folder(f"{self.url}/{name}", self.options)

    def locate(self, name: str = "") -> tuple[Any, str]:
        """The fsspec file system, and the path in it."""
        fs, root = fsspec.url_to_fs(self.url, **{"use_listings_cache": False, **self.options})
        return fs, f"{root}/{name}" if name else root

    def write(self, name: str, content: bytes, durable: bool = True) -> None:
        """A `durable` file survives a power cut; others may be cut short by one."""
        if not self.is_local:
            fs, path = self.locate(name)
            fs.pipe_file(path, content)
            return
        with atomic_output(Path(self.url, name)) as temporary, open(temporary, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def names(self, name: str = "") -> list[str]:
        """What a folder holds, in order, without file managers' clutter; nothing if there is no such folder."""
        fs, path = self.locate(name)
        try:
            # fsspec's listing of a disk fails on a broken link.
            entries = os.listdir(path) if self.is_local else fs.ls(path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        found = {entry.rstrip("/").rpartition("/")[2] for entry in entries if entry.rstrip("/") != path}
        return sorted(item for item in found if not _is_clutter(item))

    def require_empty(self, present: Sequence[str], wanted: str) -> None:
        """Refuse this folder as an output if anything is `present` in it, since that is not the `wanted` kind."""
        if present:
            shown = [*present[:3], "…"] if len(present) > 3 else present
            raise InputError(f"{self} holds {', '.join(shown)}, and no {wanted}. Give a new or empty folder.")

    def own_files(self, name: str = "", contents: Contents = RUN_FILES) -> list[str]:
        """The files at or under `name` that are among `contents`. Links are followed, as a reader would."""
        fs, root = self.locate()
        if self.is_local:
            paths = []
            for parent, folders, files in os.walk(os.path.join(root, name), followlinks=True):
                prefix = Path(parent).relative_to(root)
                folders[:] = [item for item in folders if contents.holds(f"{(prefix / item).as_posix()}/")]
                paths += [os.path.join(parent, file) for file in files]
        else:
            paths = fs.find(self.locate(name)[1])
        found = (path[len(root) + 1 :].replace(os.sep, "/") for path in paths if not path.endswith(UNFINISHED))
        return sorted(filter(contents.holds, found))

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
        for _ in range(_REMOVALS):
            entries = [entry for entry in contents.walk(self.url, name) if entry.is_own and not entry.is_link]
            for entry in entries:
                self._remove_entry(entry)
            if all(entry.name.endswith("/") for entry in entries):
                return

    def _remove_remote(self, name: str, contents: Contents) -> None:
        fs, root = self.locate()
        with suppress(FileNotFoundError):
            files = [file for file in fs.find(f"{root}/{name}") if contents.holds(file[len(root) + 1 :])]
            if any(map(glob.has_magic, files)):
                # fsspec's `rm`, which is quicker, takes brackets or a star in a name for a pattern.
                for file in files:
                    fs.rm_file(file)
            elif files:
                fs.rm(files)

    def _remove_entry(self, entry: Entry) -> None:
        path = Path(self.url, entry.name)
        if entry.name.endswith("/"):
            with suppress(OSError):
                path.rmdir()  # Only if it is empty.
        else:
            path.unlink(missing_ok=True)

    def read(self, name: str) -> bytes:
        fs, path = self.locate(name)
        return bytes(fs.cat_file(path))

    def head(self, name: str) -> bytes:
        """The start of a file, enough to tell what wrote it; nothing if there is no such file."""
        fs, path = self.locate(name)
        try:
            with fs.open(path, "rb", block_size=END_BYTES) as file:
                return bytes(file.read(END_BYTES))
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

    def write_arrays(self, name: str, arrays: Mapping[str, Array], durable: bool = False) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        self.write(name, buffer.getvalue(), durable)

    @contextmanager
    def arrays(self, name: str) -> Iterator[Mapping[str, Array]]:
        """The arrays of a file. Each is read, and its checksum tested, when it is asked for."""
        fs, path = self.locate(name)
        with open(path, "rb") if self.is_local else fs.open(path, "rb", block_size=2**20) as file:
            yield np.load(file, allow_pickle=False)


def _is_clutter(name: str) -> bool:
    return name in _CLUTTER or name.startswith("._") or name.endswith(UNFINISHED)


def to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, default=_plain, **options)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.ndarray) and value.size > _MOST_LISTED:
        return f"<{value.dtype} array of shape {value.shape}>"
    return value.tolist() if hasattr(value, "tolist") else f"<{type(value).__name__}>"
