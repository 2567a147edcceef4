"""The metadata of OME-Zarr 0.5 images, as this package writes it and reads it back.

Other programs' OME-Zarr, of any version, is read by `image.formats.ome_zarr`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

METADATA = "zarr.json"
"""The file that describes a Zarr group or array."""

_AXIS_TYPES = {"t": "time", "c": "channel"}
_BYTES_CODEC = {"name": "bytes", "configuration": {"endian": "little"}}


class Placement(NamedTuple):
    """Where a level lies: the size of a voxel, and the centre of the first. Each has one value an axis."""

    scale: Sequence[float]
    translation: Sequence[float]


class ShardedArray(NamedTuple):
    """How an array is stored: `shard` is the shape of a file, and `chunk` that of each compressed part of it."""

    shape: Sequence[int]
    shard: Sequence[int]
    chunk: Sequence[int]
    dtype: str
    fill: int = 0

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> "ShardedArray":
        (sharding,) = metadata["codecs"]
        return cls(
            shape=metadata["shape"],
            shard=metadata["chunk_grid"]["configuration"]["chunk_shape"],
            chunk=sharding["configuration"]["chunk_shape"],
            dtype=metadata["data_type"],
            fill=metadata["fill_value"],
        )

    def metadata(self, axes: Sequence[str], compressor: Mapping[str, Any], index_checksum: bool) -> dict[str, Any]:
        """The content of the array's zarr.json. `compressor` is a Zarr codec."""
        sharding = {
            "chunk_shape": self.chunk,
            "codecs": [_BYTES_CODEC, compressor],
            "index_codecs": [_BYTES_CODEC, {"name": "crc32c"}] if index_checksum else [_BYTES_CODEC],
            "index_location": "end",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.shard}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": False if self.dtype == "bool" else self.fill,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": axes,
            "attributes": {},
        }


def shard_key(index: Iterable[int]) -> str:
    """The name of a shard's file within its array."""
    return "/".join(["c", *map(str, index)])


def multiscale(
    name: str, axes: Sequence[str], units: Sequence[str | None], placements: Iterable[Placement]
) -> dict[str, Any]:
    """The description of an image whose levels are the arrays named 0, 1 and so on."""
    described_axes = []
    for axis, unit in zip(axes, units, strict=True):
        described = {"name": axis, "type": _AXIS_TYPES.get(axis, "space")}
        if unit:
            described["unit"] = unit
        described_axes.append(described)
    datasets = []
    for number, placement in enumerate(placements):
        transformations = [
            {"type": "scale", "scale": placement.scale},
            {"type": "translation", "translation": placement.translation},
        ]
        datasets.append({"path": str(number), "coordinateTransformations": transformations})
    return {"name": name, "axes": described_axes, "datasets": datasets}


def group_metadata(image: Mapping[str, Any], sections: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The content of the zarr.json of a group that holds one `multiscale` image.

    `sections` are further parts of the OME metadata, such as "omero" and "image-label".
    """
    ome = {"version": "0.5", "multiscales": [image], **(sections or {})}
    return {"zarr_format": 3, "node_type": "group", "attributes": {"ome": ome}}


def multiscale_of(group: Any) -> dict[str, Any]:
    """The `multiscale` in the content of a group's zarr.json; empty if that is something else."""
    try:
        return dict(group["attributes"]["ome"]["multiscales"][0])
    except (LookupError, TypeError, ValueError):
        return {}


def placement_of(group: Mapping[str, Any], level: int = 0) -> Placement:
    """Where a level lies, from the content of a zarr.json that `group_metadata` gave."""
    scale, translation = multiscale_of(group)["datasets"][level]["coordinateTransformations"]
    return Placement(scale["scale"], translation["translation"])
