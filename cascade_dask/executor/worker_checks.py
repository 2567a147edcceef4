"""Checks workers that others set up: their packages, and whether they reach the input and the output."""

from __future__ import annotations

import asyncio
import pickle
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

import cloudpickle

from cascade_dask.errors import InputError, SetupError, cause, wrap_errors
from cascade_dask.geometry import Box
from cascade_dask.image import Source
from cascade_dask.storage.folder import UNFINISHED, Folder

if TYPE_CHECKING:
    from distributed import Client

# Objects travel between these as pickles.
_SAME = ("cascade-dask", "dask", "distributed")
_UNREADABLE = "cannot read the image"
_PRESENT = ("numpy", "scipy", "pyarrow", "tensorstore", "imagecodecs", "fsspec")


def _version_reader() -> Callable[..., dict[str, str | None]]:
    """A nested function travels by value, so it runs where this package is missing."""

    def versions(packages: list[str]) -> dict[str, str | None]:
        import sys
        from importlib import metadata

        found: dict[str, str | None] = {"Python": "{}.{}".format(*sys.version_info)}
        for name in packages:
            try:
                found[name] = metadata.version(name)
            except metadata.PackageNotFoundError:
                found[name] = None
        return found

    return versions


def check_packages(client: Client, workers: list[str] | None, needs_torch: bool) -> None:
    """Of some workers, or with None of the scheduler, which unpickles every task."""
    read, packages = _version_reader(), [*_SAME, *_PRESENT, *["torch"] * needs_torch]
    ours = read(packages)
    if workers is None:
        answers = {"the scheduler": client.run_on_scheduler(read, packages)}
    else:
        answers = client.run(read, packages, workers=workers, on_error="return")
    for where, theirs in answers.items():
        who = where if workers is None else f"the worker {where}"
        if isinstance(theirs, OSError):
            continue  # It has left.
        if isinstance(theirs, BaseException):
            raise SetupError(
                f"{who} cannot run this machine's code, and needs Python {ours['Python']}: {cause(theirs)}"
            )
        for name, version in theirs.items():
            if version is None and ours[name]:
                raise SetupError(f"{who} lacks {name}. Install {name}=={ours[name]} there.")
            if name in ("Python", *_SAME) and version != ours[name]:
                raise SetupError(f"{who} has {name} {version}, but needs {ours[name]}, as on this machine")


def check_reach(client: Client, workers: list[str], folder: Folder, source: Source | None, voxel: Box) -> None:
    """A worker with its own disk would otherwise write its part of the result there."""
    marker = f".{uuid.uuid4().hex}{UNFINISHED}"
    with wrap_errors(f"{folder} cannot be written to"):
        folder.write_json(marker, True)
    try:
        call = cloudpickle.dumps((folder, marker, source, voxel))
        answers = client.run(_reach, call, workers=workers, on_error="ignore")
    finally:
        folder.remove(marker)
    for worker, problem in answers.items():
        # What this machine cannot read either is the image's fault, and the run will name the block.
        if problem and not (problem.startswith(_UNREADABLE) and _read_problem(source, voxel)):
            raise SetupError(f"the worker {worker} {problem}. Use a shared file system or object storage.")


async def _reach(call: bytes) -> str | None:
    return await asyncio.to_thread(_problem, *pickle.loads(call))


def _problem(folder: Folder, marker: str, source: Source | None, voxel: Box) -> str | None:
    own = f".{uuid.uuid4().hex}{UNFINISHED}"
    try:
        with wrap_errors(f"cannot use the output {folder}"):
            if not folder.read_json(marker):
                raise InputError(f"does not see the output {folder}")
            folder.write_json(own, True)
            folder.remove(own)
    except InputError as error:
        return str(error)
    return _read_problem(source, voxel)


def _read_problem(source: Source | None, voxel: Box) -> str | None:
    try:
        if source is not None:
            source.read(voxel, [0])
    except Exception as error:
        return f"{_UNREADABLE}: {cause(error)}"
    return None
