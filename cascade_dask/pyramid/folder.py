"""A pyramid's folder: sharded OME-Zarr 0.5, whose group appears only when every shard is written."""

import hashlib
import re
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import tensorstore

from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.geometry import Shape
from cascade_dask.image import Array, Image
from cascade_dask.image.stamp import Stamp
from cascade_dask.pyramid.layout import Output
from cascade_dask.storage.contents import ZARR, Contents
from cascade_dask.storage.folder import Folder, to_json
from cascade_dask.storage.guard import check_entries, keep_apart

_MARK = "unfinished.json"
_GROUP = "zarr.json"
_FILES = Contents(ZARR, re.escape(_MARK))
_WRITER = "cascade_dask.write_pyramid"
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
# On microscope noise this is three times as fast as Zstandard's lowest level, and about 15% larger.
_BLOSC = {"cname": "lz4", "clevel": 5, "shuffle": "bitshuffle", "blocksize": 0}
_COLOURS = ("FF0000", "00FF00", "0000FF", "FF00FF", "00FFFF", "FFFF00")


class Work(Enum):
    """What is left to do in a pyramid's folder."""

    WRITE = auto()
    """Write the tiles that are not there."""
    COMPARE_AND_WRITE = auto()
    """The same, but the image may have changed since the others were written."""
    COMPARE = auto()
    """The pyramid is finished, but the image may have changed since."""
    NOTHING = auto()


@dataclass(frozen=True)
class PyramidFolder:
    """Arrays have the image's axes, and one for the channels after `t` if there are several."""

    folder: Folder
    axes: tuple[str, ...]
    channels: int
    dtype: np.dtype[Any]

    def _stored(self, values: Any, channel: Any) -> list[Any]:
        at = int("t" in self.axes)
        return [*values[:at], *[channel] * (self.channels > 1), *values[at:]]

    @property
    def stored_axes(self) -> list[str]:
        return self._stored(self.axes, "c")

    def begin(self, image: Image, outputs: list[Output], method: str, stamp: Stamp, overwrite: bool) -> Work:
        """Take the folder, or take up the same pyramid where it stopped. `stamp` is that of the image now."""
        out = PurePosixPath(str(self.folder))
        if out.suffix.lower() in (".tif", ".tiff", ".svs", ".n5", ".h5", ".ims"):
            raise InputError(
                f"the output is {out.name}, but a pyramid is an OME-Zarr folder. End its name in .ome.zarr."
            )
        keep_apart(self.folder.given, image.paths, _FILES)
        with wrap_errors(f"{self.folder} cannot be read"):
            present = self.folder.names()
            mark = self.folder.read_json(_MARK) if _MARK in present else None
            group = self.folder.read_json(_GROUP) if _GROUP in present else {}
            before = mark or (group.get("attributes", {}).get("ome", {}).get("multiscales") or [{}])[0].get("metadata")
        if not isinstance(before, dict) or before.get("method") != _WRITER:
            self.folder.require_empty(present, "pyramid written by this command")
        about = _about(image, outputs, method)
        if before and not overwrite and before.get("source") != about["source"]:
            raise InputError(
                f"{self.folder} holds another pyramid. Give a new folder, or overwrite (--overwrite) to replace it."
            )
        is_current = not before or overwrite or stamp.vouches_for(before.get("stamp"))
        if before and not mark and not overwrite:
            if (lost := before.get("shards", 0) - self._count_shards()) > 0:
                raise InputError(f"{self.folder} has lost {lost:,} of its shards. Use overwrite (--overwrite).")
            return Work.NOTHING if is_current else Work.COMPARE
        with wrap_errors(f"{self.folder} cannot be written"):
            if self.folder.is_local:
                check_entries(self.folder.url, _FILES)
            if before and overwrite:
                # Should this be cut short, what is left must not be taken up.
                self.folder.write_json(_MARK, {"method": _WRITER})
                for name in [_GROUP, *filter(str.isdecimal, present)]:
                    self.folder.remove(name, _FILES)
            # The mark's stamp must hold for every tile that is there.
            self.folder.write_json(_MARK, about | {"stamp": stamp.saved if is_current else None})
            for output in outputs:
                self.folder.write(f"{output.number}/zarr.json", self._array(output).kvstore["zarr.json"])
        return Work.WRITE if is_current else Work.COMPARE_AND_WRITE

    def _count_shards(self) -> int:
        with wrap_errors(f"{self.folder} cannot be read"):
            return sum("/c/" in name for name in self.folder.own_files(contents=_FILES))

    def _array(self, output: Output) -> Any:
        """An empty array in memory, where tensorstore encodes a shard, which then lands in one write."""
        blosc = {"name": "blosc", "configuration": {**_BLOSC, "typesize": self.dtype.itemsize}}
        sharding = {"chunk_shape": self._stored(output.level.chunks, 1), "codecs": [_BYTES, blosc]}
        metadata = {
            "shape": self._stored(output.level.shape, self.channels),
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self._stored(output.shard, 1)}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": self.stored_axes,
        }
        spec = {"driver": "zarr3", "kvstore": {"driver": "memory"}, "metadata": metadata}
        return tensorstore.open(spec, create=True).result()

    def _key(self, tile: Shape, channel: int) -> str:
        return "/".join(map(str, ["c", *self._stored(tile, channel)]))

    def write(self, output: Output, tile: Shape, voxels: Array, replace: bool = False) -> None:
        """A tile's shards, from `voxels` of shape (channels, *axes).

        One that is all 0 is left absent, or with `replace` is removed.
        """
        starts = np.multiply(tile, output.shard).tolist()
        place = [slice(start, start + n) for start, n in zip(starts, voxels.shape[1:], strict=True)]
        for channel, values in enumerate(voxels):
            array, key = self._array(output), self._key(tile, channel)
            array[tuple(self._stored(place, channel))].write(
                values, can_reference_source_data_indefinitely=True
            ).result()
            if content := array.kvstore.read(key).result().value:
                # Not synced, which would halve the speed. A shard that a power cut shortens fails its checksum.
                self.folder.write(f"{output.number}/{key}", content, durable=False)
            elif replace:
                self.folder.remove(f"{output.number}/{key}", _FILES)

    def holds(self, output: Output, tile: Shape) -> bool:
        """Whether the last of a tile's shards at this level is there."""
        fs, path = self.folder.locate(f"{output.number}/{self._key(tile, self.channels - 1)}")
        return bool(fs.isfile(path))

    def finish(self, image: Image, outputs: list[Output], method: str, stamp: Stamp) -> None:
        """Write the group, which makes the folder an image. `stamp` was taken before the image was read."""
        frame = image.frame
        axes = [
            {"name": name, "type": {"t": "time", "c": "channel"}.get(name, "space")} | ({"unit": unit} if unit else {})
            for name, unit in zip(self.stored_axes, self._stored(frame.units, None), strict=True)
        ]
        datasets = []
        for output in outputs:
            scale, translation = frame.place(output.level)
            steps = [
                {"type": "scale", "scale": self._stored(scale, 1.0)},
                {"type": "translation", "translation": self._stored(translation, 0.0)},
            ]
            datasets.append({"path": str(output.number), "coordinateTransformations": steps})
        about = _about(image, outputs, method) | {"stamp": stamp.saved, "shards": self._count_shards()}
        about |= {"voxel_offset": self._stored(image.origin, 0)} if any(image.origin) else {}
        ome: dict[str, Any] = {
            "version": "0.5",
            "multiscales": [{"name": "image", "type": method, "axes": axes, "datasets": datasets, "metadata": about}],
        }
        if not all(map(str.isdecimal, image.channel_names)):
            ome["omero"] = {"channels": [self._channel(*item) for item in enumerate(image.channel_names)]}
        with wrap_errors(f"{self.folder} cannot be written"):
            self.folder.write_json(_GROUP, {"zarr_format": 3, "node_type": "group", "attributes": {"ome": ome}})
            self.folder.remove(_MARK)

    def _channel(self, index: int, name: str) -> dict[str, Any]:
        """OME-Zarr has no place for a name without a colour and a display range."""
        low, high = (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max) if self.dtype.kind in "iu" else (0, 1)
        colour = _COLOURS[index % len(_COLOURS)] if self.channels > 1 else "FFFFFF"
        return {"label": name, "color": colour, "window": {"min": low, "max": high, "start": low, "end": high}}


def _about(image: Image, outputs: list[Output], method: str) -> dict[str, Any]:
    """The source is known by a hash, so that a pyramid that is passed on shows no path."""
    identity = [image.describe(), image.sources[0].digest(), method, [(o.level.chunks, o.shard) for o in outputs]]
    return {"method": _WRITER, "source": hashlib.sha256(to_json(identity).encode()).hexdigest()}
