"""How an image and detectors travel to the workers, and what they need there."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cascade_dask.cascade import Cascade
from cascade_dask.detectors import Detector
from cascade_dask.engine.scorers import scorers_of
from cascade_dask.executor.base import Arrival, Executor, Packing
from cascade_dask.executor.options import Workload
from cascade_dask.image import Image
from cascade_dask.image.formats.assemble import on_disk
from cascade_dask.image.scratch.levels import decoded_once, scratch_limit

MAX_FILE_BYTES = 2**31
"""A detector's file that is larger than this must lie where the workers can read it."""


def workload_of(cascade: Cascade, image: Image) -> Workload:
    """The work of running `cascade` on `image`."""
    detectors = [stage.detector for stage in cascade.stages]
    is_local = not any("://" in path for path in image.paths)
    return Workload(
        voxels=math.prod(image.levels[0].shape),
        has_gpu_tasks=any(detector.uses_gpu for detector in detectors),
        needs_torch=any(detector.uses_torch for detector in detectors),
        modules=("cascade_dask.engine.scan_task",),
        is_light=is_local and all(detector.is_built_in and detector.is_cheap for detector in detectors),
    )


@contextmanager
def on_workers(executor: Executor, *values: Cascade | Detector | Image) -> Iterator[None]:
    """Within this context, each of the images and detectors, and the cascades' detectors, go to a worker only once."""
    limit = scratch_limit()
    with ExitStack() as stack:
        for value in values:
            if isinstance(value, Image):
                stack.enter_context(executor.broadcast(value, ImagePacking(limit)))
            elif isinstance(value, Cascade):
                stack.enter_context(on_workers(executor, *(stage.detector for stage in value.stages)))
            else:
                stack.enter_context(executor.broadcast(value, DetectorPacking(limit)))
        yield


@dataclass(frozen=True)
class ImagePacking(Packing):
    """Each machine keeps up to `scratch_bytes` of the image's decoded chunks on its disk."""

    scratch_bytes: float

    def pack(self, value: Image, shared_folder: str | None, cleanup: ExitStack) -> Image:
        if shared_folder is None:
            return value
        # Workers map an array in memory from one file, rather than each holding a copy.
        folder = tempfile.TemporaryDirectory(dir=shared_folder, ignore_cleanup_errors=True)
        return on_disk(value, cleanup.enter_context(folder))

    def unpack(self, packed: Image, arrival: Arrival) -> Image:
        return _with_scratch(arrival, self.scratch_bytes, packed)


@dataclass(frozen=True)
class DetectorPacking(Packing):
    """A detector's file goes with it to other machines. A mask that it opens gets `scratch_bytes`, as an image does."""

    scratch_bytes: float

    def pack(self, value: Detector, shared_folder: str | None, cleanup: ExitStack) -> tuple[Detector, bytes | None]:
        path = getattr(value, "path", None)
        is_small_file = isinstance(path, str) and os.path.isfile(path) and os.path.getsize(path) < MAX_FILE_BYTES
        if shared_folder is None and is_small_file:
            return value, Path(str(path)).read_bytes()
        return value, None

    def unpack(self, packed: tuple[Any, bytes | None], arrival: Arrival) -> Any:
        detector, content = packed
        if content is not None and not (os.path.isfile(detector.path) and Path(detector.path).read_bytes() == content):
            folder = arrival.cleanup.enter_context(tempfile.TemporaryDirectory(dir=arrival.worker_folder))
            copy = Path(folder, os.path.basename(detector.path))
            copy.write_bytes(content)
            detector.use_model_copy(str(copy))
        scorers = scorers_of(detector)
        scorers.with_scratch = functools.partial(_with_scratch, arrival, self.scratch_bytes)
        if detector.uses_torch:
            arrival.cleanup.callback(_free_gpu_memory)
        arrival.cleanup.callback(scorers.clear)
        return detector


def _with_scratch(arrival: Arrival, limit: float, image: Image) -> Image:
    if not limit:
        return image
    # A broadcast's name is never used again, so what one run leaves cannot serve another.
    name = hashlib.sha256(ascii((arrival.name, image.location, image.options)).encode()).hexdigest()[:32]
    return arrival.cleanup.enter_context(decoded_once(image, arrival.machine_folder, name, limit))


def _free_gpu_memory() -> None:
    """torch would keep a dropped network's memory from the other processes on its GPU."""
    if "torch.cuda" in sys.modules:
        sys.modules["torch.cuda"].empty_cache()
