"""A local path or a URL, with what it takes to reach it."""

from __future__ import annotations

import dataclasses
import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlsplit, urlunsplit

from cascade_dask import validation
from cascade_dask.errors import InputError, redact
from cascade_dask.storage.threads import each

if TYPE_CHECKING:
    from cascade_dask.storage.services import Web

_VIEWER_PREFIX = re.compile(r"^(precomputed|n5|zarr[23]?)://(?=\w+://|/)")
_VIEWER_SUFFIX = re.compile(r"\|(neuroglancer-precomputed|n5|zarr[23]?):$")
_BRAIN_LIBRARY = "/bil/data/"
_SPAN_BYTES = 2**22


@dataclass(frozen=True)
class Location:
    """`str()` of it is safe to show: it holds no credentials. Nothing that is read through it is cached."""

    url: str = field(repr=False)
    options: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, path: str | os.PathLike[str], options: dict[str, Any]) -> Location:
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
        return redact(self.url.partition("?")[0] if self.url.startswith("http") else self.url)

    def __truediv__(self, name: str) -> Location:
        if self.is_local:
            return Location(f"{self.url}/{name}", self.options)
        parts = urlsplit(self.url) if self.url.startswith("http") else None
        path = parts.path if parts else self.url
        for step in name.split("/"):
            if step == "..":
                path = path.rpartition("/")[0]
            elif step not in ("", "."):
                path = f"{path}/{quote(step) if parts else step}"
        return Location(urlunsplit(parts._replace(path=path)) if parts else path, self.options)

    def beside(self, name: str) -> Location:
        """The file that this one means by `name`."""
        if self.is_local:
            return Location(os.path.normpath(os.path.join(os.path.dirname(self.url), name)), self.options)
        return self / f"../{name}"

    def with_outside(self, names: Iterable[str]) -> tuple[str, ...]:
        """This folder, and those of the `names` in it that lead out of it, by a link or by "..", where they lie."""
        if self.is_local:
            own, found = os.path.realpath(self.url), [os.path.realpath((self / name).url) for name in names]
        else:
            own, found = str(self), [str(self / name) for name in names]
        return str(self), *(path for path in found if not f"{path}/".startswith(f"{own}/"))

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def suffix(self) -> str:
        return os.path.splitext(str(self))[1].lower()

    @property
    def _service(self) -> Web | None:
        """None for a disk, and for the protocols that are left to fsspec."""
        if self.is_local:
            return None
        from cascade_dask.storage.services import SERVICES

        kind = SERVICES.get(self.url.partition("://")[0])
        return kind(self.url, self.options) if kind else None

    def _fsspec(self) -> tuple[Any, str]:
        import fsspec

        fs, path = fsspec.url_to_fs(self.url, **self.options)
        fs.invalidate_cache()
        return fs, path

    def logins(self) -> list[Location]:
        """This place with each set of credentials that is worth a try."""
        service = self._service
        return [dataclasses.replace(self, options=options) for options in service.logins()] if service else [self]

    def kvstore(self) -> dict[str, Any] | None:
        """This folder for tensorstore, if that can reach it."""
        if self.is_local:
            return {"driver": "file", "path": f"{os.path.realpath(self.url)}/"}
        return service.kvstore() if (service := self._service) else None

    def content(self) -> bytes | None:
        """The whole file, or None if there is none. Any other failure raises."""
        try:
            if service := self._service:
                from cascade_dask.storage.web import checked

                return checked(address := service.address(), service.ask(address)).body
            with self.open() as file:
                return bytes(file.read())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def up_to(self, start: int, size: int) -> tuple[bytes, int]:
        """At most `size` bytes from `start`, and the file's length."""
        if service := self._service:
            from cascade_dask.storage.web import checked

            reply = service.ask(address := service.address(), Range=f"bytes={start}-{start + size - 1}")
            if reply.status == 416:
                return b"", start
            told = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", checked(address, reply).headers.get("Content-Range", ""))
            if not told or int(told[1]) != start:
                raise OSError(f"{self} was asked for the bytes from {start}, and did not say that it sent those")
            return reply.body, int(told[2])
        with self.open() as file:
            length = file.seek(0, os.SEEK_END)
            file.seek(start)
            return file.read(max(min(size, length - start), 0)), length

    def parts(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """Whole spans, each a start and a size. Those that adjoin are read in one request."""
        runs: list[list[int]] = []
        for start, size in sorted(set(spans)):
            if runs and start - runs[-1][0] < _SPAN_BYTES and start <= runs[-1][1] + 16:
                runs[-1][1] = max(runs[-1][1], start + size)
            else:
                runs.append([start, start + size])

        def read(run: list[int]) -> bytes:
            data, length = self.up_to(run[0], run[1] - run[0])
            if len(data) < run[1] - run[0]:
                raise OSError(f"{self} is truncated: it has {length:,} bytes, but needs at least {run[1]:,}")
            return data

        data = list(map(read, runs)) if self.is_local else each(read, runs, remote=True)
        found, at = {}, 0
        for start, size in sorted(set(spans)):
            while start + size > runs[at][1]:
                at += 1
            found[start, size] = data[at][start - runs[at][0] : start - runs[at][0] + size]
        return [found[span] for span in spans]

    def open(self) -> Any:
        """A seekable binary file."""
        if self.is_local:
            return open(self.url, "rb")
        if self._service:
            return RemoteFile(self)
        fs, path = self._fsspec()
        return fs.open(path, "rb")

    def documents(self, *names: str) -> dict[str, Any]:
        """Those of a folder's JSON files that exist.

        S3 refuses a missing key unless the bucket can be listed, so a refusal counts only if nothing is found.
        """

        def read(name: str) -> bytes | PermissionError | None:
            try:
                return (self / name).content()
            except PermissionError as refusal:
                if self.is_local:
                    raise
                return refusal

        answers = list(map(read, names)) if self.is_local else each(read, names, remote=True)
        found = {}
        for name, answer in zip(names, answers, strict=True):
            if isinstance(answer, bytes):
                try:
                    found[name] = json.loads(answer)
                except ValueError as error:
                    raise InputError(f"{self / name} is not valid JSON: {error}") from None
                if not isinstance(found[name], dict):
                    raise InputError(
                        f"{self / name} holds {answer[:20].decode(errors='replace').strip()}, but must hold a JSON "
                        "object. Correct it, or write the image again."
                    )
        if not found and (refusals := [answer for answer in answers if isinstance(answer, PermissionError)]):
            raise refusals[0]
        return found

    def names(self) -> list[str]:
        """What the folder holds, hidden files aside, in natural order: 2 comes before 10."""
        try:
            if self.is_local:
                found = os.listdir(self.url)
            elif service := self._service:
                found = service.names()
            else:
                fs, path = self._fsspec()
                found = [entry.rstrip("/").rpartition("/")[2] for entry in fs.ls(path, detail=False)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted({name for name in found if name and name[0] != "."}, key=natural_order)


def natural_order(name: str) -> tuple[list[Any], str]:
    """A sort key by which 2 comes before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name.lower()))], name


class RemoteFile(io.RawIOBase):
    """For libraries that walk a file's headers in small reads. Bytes that are `held` are not fetched."""

    _BLOCK = 2**14

    def __init__(self, location: Location) -> None:
        self.location, self.position, self.held = location, 0, (0, b"")
        first, self.length = location.up_to(0, self._BLOCK)
        self.blocks = {0: first}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.length)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        size = max(min(len(view), self.length - self.position), 0)
        start, data = self.held
        if size and not start <= self.position <= start + len(data) - size:
            wanted = range(self.position // self._BLOCK, (self.position + size - 1) // self._BLOCK + 1)
            if len(self.blocks) > 1024:
                self.blocks.clear()
            missing = [block for block in wanted if block not in self.blocks]
            spans = [(at := block * self._BLOCK, min(self._BLOCK, self.length - at)) for block in missing]
            self.blocks.update(zip(missing, self.location.parts(spans), strict=True))
            start, data = wanted[0] * self._BLOCK, b"".join(self.blocks[block] for block in wanted)
        view[:size] = data[self.position - start : self.position - start + size]
        self.position += size
        return size
