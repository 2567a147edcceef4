"""A pyramid's folder: what is left to do in it, and the group that makes it an image once every shard is written."""

import hashlib
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import psutil

from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image import Image
from cascade_dask.image.stamp import ImageStamp
from cascade_dask.pyramid.arrays import PyramidArrays
from cascade_dask.pyramid.plan import OutputLevel
from cascade_dask.storage import ome
from cascade_dask.storage.claim import claim_folder, names_in
from cascade_dask.storage.contents import ZARR, Contents
from cascade_dask.storage.folder import Folder, to_json
from cascade_dask.storage.guard import check_entries

_UNFINISHED = "unfinished.json"
"""Holds the pyramid's record until it is finished. From then on the record is part of the group's metadata."""
_FILES = Contents(ZARR, re.escape(_UNFINISHED))
_WRITER = "cascade_dask.write_pyramid"
_OTHER_FORMATS = (".tif", ".tiff", ".svs", ".n5", ".h5", ".ims")
_COLOURS = ("FF0000", "00FF00", "0000FF", "FF00FF", "00FFFF", "FFFF00")


class Work(Enum):
    """What is left to do in a pyramid's folder."""

    WRITE = auto()
    """Write the tiles that are not there."""
    COMPARE_AND_WRITE = auto()
    """Write the tiles that are not there, and compare the others with the image, which they may no longer match."""
    COMPARE = auto()
    """Compare the finished pyramid with the image, which may have changed since."""
    NOTHING = auto()


@dataclass(frozen=True)
class PyramidFolder:
    """The folder for the pyramid of `image`, reduced by `method`. `stamp` was taken before the image was read."""

    arrays: PyramidArrays
    image: Image
    outputs: list[OutputLevel]
    method: str
    stamp: ImageStamp

    @property
    def folder(self) -> Folder:
        return self.arrays.folder

    @contextmanager
    def claim(self, overwrite: bool) -> Iterator[Work]:
        """Hold the folder, make it ready for shards, and give what is left to do. The same pyramid is resumed."""
        out = PurePosixPath(str(self.folder))
        if out.suffix.lower() in _OTHER_FORMATS:
            raise InputError(
                f"the output is {out.name}, but a pyramid is an OME-Zarr folder. End its name in .ome.zarr."
            )
        with claim_folder(
            self.folder,
            _FILES,
            self.image.paths,
            inspect=lambda: self._work_left(overwrite),
            is_final=lambda work: work is Work.NOTHING,
        ) as work:
            if work in (Work.WRITE, Work.COMPARE_AND_WRITE):
                with wrap_errors(f"{self.folder} cannot be written"):
                    self._begin(work, overwrite)
            yield work

    def finish(self) -> None:
        """Write the group, which makes the folder an image."""
        with wrap_errors(f"{self.folder} cannot be written"):
            self.folder.write_json(ome.METADATA, self._group())
            self.folder.remove(_UNFINISHED)

    @cached_property
    def _identity(self) -> str:
        """A hash of what the pyramid is made from, so that a pyramid that is passed on shows no path."""
        layouts = [(output.level.chunks, output.shard) for output in self.outputs]
        described = [self.image.describe(), self.image.sources[0].digest(), self.method, layouts]
        return hashlib.sha256(to_json(described).encode()).hexdigest()

    def _work_left(self, overwrite: bool) -> Work:
        """What is left to do. Another pyramid is refused without `overwrite`, and anything else always."""
        with wrap_errors(f"{self.folder} cannot be read"):
            present = names_in(self.folder)
            record = self._record(present)
            if record is None:
                self.folder.require_empty(present, "pyramid written by this command")
            if record is None or overwrite:
                return Work.WRITE
            if record.get("source") != self._identity:
                raise InputError(
                    f"{self.folder} holds another pyramid. Give a new folder, or overwrite (--overwrite) to replace it."
                )
            is_unchanged = self.stamp.vouches_for(record.get("stamp"))
            if _UNFINISHED in present:
                return Work.WRITE if is_unchanged and not _has_restarted(record) else Work.COMPARE_AND_WRITE
            if (lost := record.get("shards", 0) - self.arrays.count_shards()) > 0:
                raise InputError(f"{self.folder} has lost {lost:,} of its shards. Use overwrite (--overwrite).")
            return Work.NOTHING if is_unchanged else Work.COMPARE

    def _record(self, present: list[str]) -> dict[str, Any] | None:
        """What an earlier call noted of its pyramid, or None if the folder holds none that this command wrote."""
        if _UNFINISHED in present:
            record = self.folder.read_json(_UNFINISHED)
        elif ome.METADATA in present:
            record = ome.multiscale_of(self.folder.read_json(ome.METADATA)).get("metadata")
        else:
            return None
        return record if isinstance(record, dict) and record.get("method") == _WRITER else None

    def _begin(self, work: Work, overwrite: bool) -> None:
        if self.folder.is_local:
            check_entries(self.folder.url, _FILES)
        if overwrite and (present := names_in(self.folder)):
            # A record without a source: should the removal be cut short, what is left must not be resumed.
            self.folder.write_json(_UNFINISHED, {"method": _WRITER})
            for name in [ome.METADATA, *filter(str.isdecimal, present)]:
                self.folder.remove(name, _FILES)
        record = {
            "method": _WRITER,
            "source": self._identity,
            # A stamp must hold for every tile that is there, and some are yet to be compared.
            "stamp": self.stamp.saved if work is Work.WRITE else None,
            "host": socket.gethostname(),
            "started": time.time(),
        }
        self.folder.write_json(_UNFINISHED, record)
        for output in self.outputs:
            self.arrays.create(output)

    def _group(self) -> dict[str, Any]:
        with_channel = self.arrays.with_channel
        frame = self.image.frame
        placements = []
        for output in self.outputs:
            scale, translation = frame.place(output.level)
            placements.append(ome.Placement(with_channel(scale, 1.0), with_channel(translation, 0.0)))
        record: dict[str, Any] = {
            "method": _WRITER,
            "source": self._identity,
            "stamp": self.stamp.saved,
            "shards": self.arrays.count_shards(),
        }
        if any(self.image.origin):
            record["voxel_offset"] = with_channel(self.image.origin, 0)
        multiscale = ome.multiscale("image", self.arrays.stored_axes, with_channel(frame.units, None), placements)
        multiscale |= {"type": self.method, "metadata": record}
        names = self.image.channel_names
        if all(name.isdecimal() for name in names):
            return ome.group_metadata(multiscale)
        channels = [self._channel(index, name) for index, name in enumerate(names)]
        return ome.group_metadata(multiscale, {"omero": {"channels": channels}})

    def _channel(self, index: int, name: str) -> dict[str, Any]:
        """The metadata of a channel. OME-Zarr has no place for its name without a colour and a display range."""
        dtype = self.image.dtype
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
        colour = _COLOURS[index % len(_COLOURS)] if self.image.channels > 1 else "FFFFFF"
        return {"label": name, "color": colour, "window": {"min": low, "max": high, "start": low, "end": high}}


def _has_restarted(record: dict[str, Any]) -> bool:
    """Whether the machine that wrote an unfinished pyramid has restarted since, so that shards may have been lost."""
    return bool(record.get("host") == socket.gethostname() and record["started"] < psutil.boot_time())
