"""A file or folder to read, at a local path or a URL."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit, urlunsplit

from cascade_dask import validation
from cascade_dask.errors import InputError, redact
from cascade_dask.storage.kvstore import KvStore
from cascade_dask.storage.ranges import RemoteFile, Span, read_range_of, read_spans
from cascade_dask.storage.threads import map_in_threads

if TYPE_CHECKING:
    from cascade_dask.storage.remote.service import Service

_VIEWER_PREFIX = re.compile(r"^(precomputed|n5|zarr[23]?)://(?=\w+://|/)")
_VIEWER_SUFFIX = re.compile(r"\|(neuroglancer-precomputed|n5|zarr[23]?):$")
_BRAIN_LIBRARY = "/bil/data/"
# Enough for the headers of a TIFF page or a node of an HDF5 index.
_HEADER_BYTES = 2**14


@dataclass(frozen=True)
class Location:
    """A local path or a URL, with the storage options that reach it.

    `str()` of it holds no credentials, and is safe to show. Nothing that is read through it is cached.
    """

    url: str = field(repr=False)
    options: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, path: str | os.PathLike[str], options: dict[str, Any]) -> Location:
        """The location of an image as a user gave it, perhaps as a viewer or an archive shows it."""
        text = _VIEWER_SUFFIX.sub("", _VIEWER_PREFIX.sub("", os.fspath(path))).removeprefix("file://")
        if text.startswith(_BRAIN_LIBRARY) and not os.path.isdir(_BRAIN_LIBRARY):
            text = f"https://download.brainimagelibrary.org/{quote(text.removeprefix(_BRAIN_LIBRARY))}"
        if "://" in text:
            head, mark, query = text.partition("?")
            return cls(head.rstrip("/") + mark + query, options)
        local = validation.path("the image", text)
        if not local.exists():
            raise InputError(f"the image {text!r} does not exist")
        if not (local.is_file() or local.is_dir()):
            raise InputError(f"the image {text!r} is a pipe or a device, but must be a file or a folder")
        # Not the resolved name: a link's target may have lost the suffix that tells the format.
        return cls(os.path.abspath(local), options)

    def __str__(self) -> str:
        # Not `redact` alone, which would not see past a space in the path.
        return redact(self.url.partition("?")[0] if self._is_web else self.url)

    def __truediv__(self, name: str) -> Location:
        if self.is_local:
            return Location(f"{self.url}/{name}", self.options)
        if not self._is_web:
            return Location(_joined(self.url, name), self.options)
        parts = urlsplit(self.url)
        return Location(urlunsplit(parts._replace(path=_joined(parts.path, quote(name)))), self.options)

    def beside(self, name: str) -> Location:
        """The file that this one refers to by the relative path `name`."""
        if self.is_local:
            return Location(os.path.normpath(os.path.join(os.path.dirname(self.url), name)), self.options)
        return self / f"../{name}"

    def with_outside(self, names: Iterable[str]) -> tuple[str, ...]:
        """The path of this folder, and the real paths of those `names` that lead out of it by a link or by ".."."""
        own = self._real_path()
        found = [(self / name)._real_path() for name in names]
        return str(self), *(path for path in found if not f"{path}/".startswith(f"{own}/"))

    def _real_path(self) -> str:
        return os.path.realpath(self.url) if self.is_local else str(self)

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def _is_web(self) -> bool:
        return self.url.startswith("http")

    @property
    def suffix(self) -> str:
        return os.path.splitext(str(self))[1].lower()

    @property
    def service(self) -> Service:
        """The remote storage that a URL leads to."""
        from cascade_dask.storage.remote import service_at

        return service_at(self.url, self.options)

    def logins(self) -> list[Location]:
        """This location with each set of credentials that is worth a try, anonymous access first."""
        if self.is_local:
            return [self]
        return [Location(self.url, options) for options in self.service.logins()]

    def kvstore(self) -> KvStore | None:
        """This folder for tensorstore, if that can reach it."""
        if self.is_local:
            return KvStore({"driver": "file", "path": f"{os.path.realpath(self.url)}/"})
        return self.service.kvstore()

    def read(self) -> bytes:
        """The whole file."""
        if not self.is_local:
            return self.service.read()
        with open(self.url, "rb") as file:
            return file.read()

    def content(self) -> bytes | None:
        """The whole file, or None if there is none. Any other failure raises."""
        try:
            return self.read()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def read_range(self, start: int, size: int) -> tuple[bytes, int]:
        """At most `size` bytes from `start`, and the file's length."""
        if self.is_local:
            with open(self.url, "rb") as file:
                return read_range_of(file, start, size)
        return self.service.read_range(start, size)

    def parts(self, spans: Sequence[Span]) -> list[bytes]:
        """The bytes of each span, which is a start and a size. Spans that adjoin are read in one request."""
        return read_spans(self.read_range, spans, str(self), remote=not self.is_local)

    def open(self, page_bytes: int = _HEADER_BYTES) -> Any:
        """A seekable binary file. From a server it is fetched in pages of `page_bytes`."""
        if self.is_local:
            return open(self.url, "rb")
        if self.service.reads_by_request:
            return RemoteFile.open(self.read_range, str(self), page_bytes)
        filesystem, path = self.service.filesystem()
        return filesystem.open(path, "rb")

    def documents(self, *names: str) -> dict[str, Any]:
        """The content of each of a folder's JSON files that exists, by name.

        S3 refuses a missing key unless the bucket can be listed, so a refusal counts only if nothing is found.
        """

        def read(name: str) -> bytes | PermissionError | None:
            try:
                return (self / name).content()
            except PermissionError as refusal:
                if self.is_local:
                    raise
                return refusal

        answers = list(map(read, names)) if self.is_local else map_in_threads(read, names, remote=True)
        found = {
            name: _json_object(self / name, answer)
            for name, answer in zip(names, answers, strict=True)
            if isinstance(answer, bytes)
        }
        refusals = [answer for answer in answers if isinstance(answer, PermissionError)]
        if refusals and not found:
            raise refusals[0]
        return found

    def all_names(self) -> list[str]:
        """The names of all that the folder holds, in no order; none if there is no such folder."""
        try:
            found = os.listdir(self.url) if self.is_local else self.service.names()
        except (FileNotFoundError, NotADirectoryError):
            return []
        return list(set(found) - {""})

    def names(self) -> list[str]:
        """The names of what the folder holds, hidden files aside, in natural order: 2 comes before 10."""
        return sorted((name for name in self.all_names() if not name.startswith(".")), key=natural_order)


def natural_order(name: str) -> tuple[list[Any], str]:
    """A sort key by which 2 comes before 10."""
    parts: list[Any] = re.split(r"([0-9]+)", name.lower())
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def _joined(path: str, name: str) -> str:
    """`path` followed by `name`, whose steps "." and ".." are resolved here, since a bucket would not."""
    for step in name.split("/"):
        if step == "..":
            path = path.rpartition("/")[0]
        elif step not in ("", "."):
            path = f"{path}/{step}"
    return path


def _json_object(file: Location, content: bytes) -> dict[str, Any]:
    try:
        value = json.loads(content)
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(
            f"{file} holds {content[:20].decode(errors='replace').strip()}, but must hold a JSON object. "
            "Correct it, or write the image again."
        )
    return value
