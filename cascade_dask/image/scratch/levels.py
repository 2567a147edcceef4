"""Chooses the levels of an image whose chunks are worth keeping in scratch."""

import dataclasses
import functools
import logging
import math
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from cascade_dask.errors import wrap_errors
from cascade_dask.geometry import Box
from cascade_dask.image import Image
from cascade_dask.image.formats.assemble import ArrangedSource
from cascade_dask.image.formats.stored import StoredArray
from cascade_dask.image.scratch.chunks import ScratchArray
from cascade_dask.image.scratch.folder import Scratch, scratch_folder

# The side of a usual block, by the number of spatial axes.
_BLOCK_SIDE = {1: 4096, 2: 256, 3: 64}
# A block with its halo meets up to eight times as much, which is all of a worker's cache of local chunks.
_AWKWARD_BYTES = 2**23
# Past this many under a block, even finding them in a cache takes longer than reading the block from scratch.
_AWKWARD_CHUNKS = 512
# Remote chunks of a good shape are needed again only by the halos of blocks that run at about the same time.
_REMOTE_BYTES = 2**29

_logger = logging.getLogger(__name__)


def scratch_limit() -> float:
    """The most bytes of one image that the user lets a machine keep in scratch."""
    import dask

    limit = dask.config.get("cascade-dask.scratch-limit", None)
    with wrap_errors(f"Dask's setting cascade-dask.scratch-limit is {limit!r}, but must be a size such as '20 GB'"):
        return math.inf if limit is None else dask.utils.parse_bytes(limit)


@contextmanager
def decoded_once(
    image: Image, parent: str | None = None, name: str | None = None, limit: float | None = None
) -> Iterator[Image]:
    """The same image, whose remote or awkward chunks are kept in a scratch folder in `parent` until the context ends.

    Processes of one machine that give the same `parent` and `name` share it, so no other image may ever have that
    name. By default it is this process's own, in the temporary folder.
    """
    chunked = {
        index: source
        for index, source in enumerate(image.sources)
        if isinstance(source, ArrangedSource) and math.prod(image.levels[index].chunks) > 1
    }
    awkward = [index for index, source in chunked.items() if _is_awkward(source.array, _spatial_axes(source, image))]
    chosen = list(chunked) if "://" in image.location else awkward
    if not chosen or os.name != "posix":
        yield image
        return
    if limit is None:
        limit = scratch_limit()
    if not awkward:
        limit = min(limit, _REMOTE_BYTES)
    sources = list(image.sources)
    with ExitStack() as stack:
        with suppress(OSError):  # With no folder, the image is only slower.
            folder = stack.enter_context(scratch_folder(parent or tempfile.gettempdir(), name or uuid.uuid4().hex))
            scratch = Scratch(folder, limit)
            for index in chosen:
                source = chunked[index]
                spatial = _spatial_axes(source, image)
                share = functools.partial(ScratchArray.of, scratch=scratch, name=str(index), spatial=spatial)
                sources[index] = dataclasses.replace(source, array=source.array.through(share))
            _logger.debug("decoded chunks of levels %s of %s are kept in %s", chosen, image.location, folder)
        yield dataclasses.replace(image, sources=tuple(sources))


def _spatial_axes(source: ArrangedSource, image: Image) -> list[int]:
    """The positions of z, y and x among the stored axes."""
    return [axis for axis, name in zip(source.order, image.axes, strict=True) if name != "t"]


def _is_awkward(array: StoredArray, spatial: Sequence[int]) -> bool:
    """Whether a usual block lies on very many chunks or very large ones, counting all their channels and times."""
    side = _BLOCK_SIDE[len(spatial)]
    under = (max(chunk, side) if axis in spatial else chunk for axis, chunk in enumerate(array.chunks))
    box = Box.of(map(min, under, array.shape))
    return box.size * array.dtype.itemsize > _AWKWARD_BYTES or box.cells(array.chunks).size > _AWKWARD_CHUNKS
