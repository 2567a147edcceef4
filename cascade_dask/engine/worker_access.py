"""Checks that workers on other machines can use the output folder and read the image."""

import functools
import uuid

from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.errors import InputError, SetupError, cause, wrap_errors
from cascade_dask.executor.base import Executor, RunOnHosts
from cascade_dask.geometry import Box, map_box
from cascade_dask.image import Source
from cascade_dask.image.formats.arrays import IN_MEMORY
from cascade_dask.storage.folder import UNFINISHED, Folder

_UNREADABLE = "cannot read the image"


def require_worker_access(executor: Executor, folder: Folder, first: ResolvedStage, region: Box | None) -> None:
    """Every machine must be able to use `folder`, and to read a voxel that the `first` stage will.

    A worker with its own disk would otherwise write its part of the result there.
    """
    base = first.image.levels[0]
    source = None if IN_MEMORY in first.image.location else first.source
    corner = map_box(region or Box.of(base.shape), base, first.level).lo
    voxel = Box(corner, tuple(n + 1 for n in corner))
    executor.on_each_host(functools.partial(_check_hosts, folder, source, voxel))


def _check_hosts(folder: Folder, source: Source | None, voxel: Box, run_on_hosts: RunOnHosts) -> None:
    marker = _new_marker()
    with wrap_errors(f"{folder} cannot be written to"):
        folder.write_json(marker, True)
    try:
        problems = run_on_hosts(_problem, folder, marker, source, voxel)
    finally:
        folder.remove(marker)
    for worker, problem in problems.items():
        # What this machine cannot read either is the image's fault, and the run will name the block.
        if problem and not (problem.startswith(_UNREADABLE) and _read_problem(source, voxel)):
            raise SetupError(f"the worker {worker} {problem}. Use a shared file system or object storage.")


def _new_marker() -> str:
    return f".{uuid.uuid4().hex}{UNFINISHED}"


def _problem(folder: Folder, marker: str, source: Source | None, voxel: Box) -> str | None:
    """What this worker cannot do, or None."""
    own_marker = _new_marker()
    try:
        with wrap_errors(f"cannot use the output {folder}"):
            if not folder.read_json(marker):
                raise InputError(f"does not see the output {folder}")
            folder.write_json(own_marker, True)
            folder.remove(own_marker)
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
