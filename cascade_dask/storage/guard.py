"""The checks on every output: no command writes over an input, or over a file that it did not write."""

import json
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from cascade_dask import validation
from cascade_dask.errors import InputError, redact, wrap_errors
from cascade_dask.storage import names
from cascade_dask.storage.contents import NOTHING, Contents

Place = str | os.PathLike[str]
"""A local path or a URL."""

END_BYTES = 2**13
"""How much of a file's start, or of its end, is read to tell what wrote it."""

_SAME_SCHEME = {"s3a": "s3", "gcs": "gs"}


@dataclass(frozen=True)
class OutputKind:
    """A kind of local output, such as a recipe or an export.

    `name` is for messages, as in "a recipe". `recognises` tells whether a file or folder that is not empty is one.
    `contents` are a folder's own entries; a file has none.
    """

    name: str
    recognises: Callable[[Path], bool]
    contents: Contents | None = None


def check_output(path: Place, kind: OutputKind, inputs: Iterable[Place | None], overwrite: bool) -> Path:
    """The real path of a local output, or an InputError if writing there could lose anything.

    What is there already must be empty, or else be of the same `kind`, with `overwrite` given.
    """
    if isinstance(path, str) and "://" in path:
        raise InputError(f"the output is {redact(path)}, but must be a path on this machine")
    keep_apart(path, inputs, kind.contents)
    target = validation.path("the output", path).resolve()
    with wrap_errors(f"{target} cannot be read"):
        if target.exists():
            _check_replaceable(target, kind, overwrite)
        nearest = next(folder for folder in (target, *target.parents) if folder.is_dir())
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{target} cannot be written, as {nearest} is read-only. Give another path.")
    return target


def keep_apart(output: Place, inputs: Iterable[Place | None], contents: Contents | None = None) -> None:
    """Refuse an output, local or remote, that lies in an input or in a run's files, or that would replace an input.

    `contents` are what the command writes and removes in the output, if that is a folder. Inputs that are None are
    skipped, so that an option which was not given needs no test.
    """
    places = [_local_or_url(place) for place in inputs if place is not None]
    written = _local_or_url(output)
    if "://" in written:
        _keep_urls_apart(written, [place for place in places if "://" in place], contents)
        return
    target = validation.path("the output", written)
    with wrap_errors(f"{target} cannot be read"):
        _keep_paths_apart(target, [place for place in places if "://" not in place], contents)
        _keep_out_of_runs(target.resolve())


def check_scratch(folder: Place, inputs: Iterable[Place | None]) -> None:
    """Refuse a folder for scratch files that is a file, or lies in an input or in a run's files."""
    keep_apart(folder, inputs, NOTHING)


def places_of(sources: Iterable[Any]) -> list[str]:
    """The paths and URLs of inputs that may not be open yet: paths, images, arrays, or lists of those."""
    places = []
    for source in sources:
        if isinstance(source, list | tuple):
            places += places_of(source)
        elif isinstance(source, Mapping):
            places += places_of(source.values())
        elif not isinstance(source, str | os.PathLike):
            places += getattr(source, "paths", ())
        elif isinstance(source, str):
            places += validation.level_paths(source)
        else:
            places.append(os.fspath(source))
    return places


def check_entries(root: Place, contents: Contents) -> None:
    """Refuse a local folder where a user's link, file or folder stands in the place of one of its `contents`."""
    for entry in contents.walk(root):
        name = entry.name.rstrip("/")
        if entry.is_own and entry.is_link:
            found = "a link, and what it leads to would be written over"
        elif not entry.is_own and "/" not in name and (contents.holds(name) or contents.holds(f"{name}/")):
            is_folder = entry.name.endswith("/")
            found = "a folder, and no file" if is_folder else "a file, where this command writes a folder"
        else:
            continue
        raise InputError(f"{Path(root, name)} is {found}. Move it away, or give another folder.")


def file_contains(pattern: bytes, at_end: bool = False) -> Callable[[Path], bool]:
    """A test of whether a regular expression is found near the start of a file, or near its end."""

    def is_marked(path: Path) -> bool:
        with open(path, "rb") as file:
            if at_end:
                file.seek(max(path.stat().st_size - END_BYTES, 0))
            return bool(re.search(pattern, file.read(END_BYTES)))

    return is_marked


def _check_replaceable(target: Path, kind: OutputKind, overwrite: bool) -> None:
    needed = "file" if kind.contents is None else "folder"
    found = _type_of(target)
    if found != needed:
        raise InputError(f"{target} is a {found}, but {kind.name} needs a {needed}. Give another path.")
    is_empty = not any(target.iterdir()) if target.is_dir() else target.stat().st_size == 0
    if is_empty:
        return
    if not kind.recognises(target):
        raise InputError(
            f"{target} exists and is not {kind.name}, so it is never replaced. Give another path, or move it away."
        )
    if not overwrite:
        raise InputError(f"{target} exists. Give another path, or overwrite (--overwrite) to replace it.")


def _type_of(path: Path) -> str:
    if path.is_dir():
        return "folder"
    return "file" if path.is_file() else "device"


def _local_or_url(place: Place) -> str:
    with wrap_errors(f"{place!r} is no path or URL"):
        return re.sub(r"^(file|local)://", "", os.fspath(place))


def _keep_urls_apart(output: str, inputs: list[str], contents: Contents | None) -> None:
    target = _url_path(output)
    for place in inputs:
        source = _url_path(place)
        if target.is_relative_to(source):
            raise _inside_error(output, place)
        if contents and source.is_relative_to(target):
            name = source.relative_to(target).as_posix()
            if contents.holds(name) or contents.holds(f"{name}/"):
                raise _replaced_error(output, place)


def _url_path(url: str) -> PurePosixPath:
    scheme, _, path = redact(url).partition("://")
    return PurePosixPath(_SAME_SCHEME.get(scheme.lower(), scheme.lower()), posixpath.normpath(path.lstrip("/")))


def _keep_paths_apart(target: Path, inputs: list[str], contents: Contents | None) -> None:
    """`keep_apart` on a disk. Comparing devices and inodes sees through hard links, mounts and letter case."""
    # A link inside an input may lead out of it, so the folders on the way count as well as the real ones.
    around = {_file_id(folder) for path in _both_paths(target) for folder in (path, *path.parents)} - {None}
    target_id = _file_id(target)
    for place in inputs:
        source = Path(os.path.expanduser(place))
        if _file_id(source) in around:
            raise _inside_error(target, place)
        if contents and target_id and _is_among(source, target_id, contents):
            raise _replaced_error(target, place)
    if blocking := next((parent for parent in target.parents if parent.is_file()), None):
        raise InputError(f"the output {target} lies in {blocking}, which is a file. Give another path.")
    if contents and target.is_file():
        raise InputError(f"the output {target} is a file, but must be a folder. Give another path.")


def _both_paths(path: Path) -> set[Path]:
    """The absolute path with its links, and the one without."""
    return {Path(os.path.abspath(path)), Path(os.path.realpath(path))}


def _file_id(path: Path) -> tuple[int, int] | None:
    """A file's device and inode, or None if there is none. An HDF5 file stands for the datasets in it."""
    try:
        status = path.stat()
    except NotADirectoryError:
        return _file_id(path.parent)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _is_among(source: Path, folder_id: tuple[int, int], contents: Contents) -> bool:
    """Whether `source` is one of the `contents` of the folder."""
    if not os.path.exists(source):
        return False
    for path in _both_paths(source):
        for parent in path.parents:
            if _file_id(parent) == folder_id:
                name = path.relative_to(parent).as_posix()
                if contents.holds(f"{name}/" if path.is_dir() else name):
                    return True
    return False


def _keep_out_of_runs(target: Path) -> None:
    """Refuse an output among the files of any run, and not only of one that the command reads."""
    for folder in target.parents:
        name = target.relative_to(folder).parts[0]
        if name.lower() in names.RESERVED and _holds_run(folder):
            raise InputError(
                f"the output {target} would change {folder / name}, which belongs to the run. Give another path."
            )


def _holds_run(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return names.is_run_record(json.loads((folder / names.RUN).read_bytes()))
    return False


def _inside_error(output: Place, place: str) -> InputError:
    return InputError(f"the output {output} is or lies inside the input {place}. Give a path outside it.")


def _replaced_error(output: Place, place: str) -> InputError:
    return InputError(f"the input {place} would be replaced by the output in {output}. Give another folder.")
