"""Imaris files, which have an HDF5 dataset for each level, time point and channel."""

from typing import Any

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.geometry import Shape
from cascade_dask.image.formats.hdf5.arrays import Datasets
from cascade_dask.image.formats.hdf5.files import Hdf5Files
from cascade_dask.image.formats.stored_image import Series, StoredImage, StoredLevel, pick_series
from cascade_dask.image.source import Array
from cascade_dask.storage.location import Location


def is_imaris(location: Location, files: Hdf5Files) -> bool:
    return files.find(location, "DataSet/ResolutionLevel 0") is not None


def open_imaris(location: Location, files: Hdf5Files, series: Series) -> StoredImage:
    """The image that `series` picks. A file's images are named DataSet, DataSet1 and so on."""
    groups = [name for name in files.root(location).node if name.startswith("DataSet")]
    images = [name for name in groups if files.find(location, f"{name}/ResolutionLevel 0")]
    image = images[pick_series(location, images, series)]
    times = len(_node(location, files, f"{image}/ResolutionLevel 0"))
    channels = len(_node(location, files, f"{image}/ResolutionLevel 0/TimePoint 0"))
    levels = len(_node(location, files, image))
    finest, *coarser = (_level(location, files, image, level, times, channels) for level in range(levels))

    info = image.replace("DataSet", "DataSetInfo")
    about = _node(location, files, f"{info}/Image")
    corner = _corner(about, "ExtMin")
    sizes = (_corner(about, "ExtMax") - corner) / finest.shape[2:]
    is_stated = sizes > 0
    sizes = np.where(is_stated, sizes, 1)
    unit = _text(about, "Unit") or "um"
    first = StoredLevel(finest, (1.0, 1.0, *sizes.tolist()), (0.0, 0.0, *(corner + sizes / 2).tolist()))
    names = [_text(_node(location, files, f"{info}/Channel {c}"), "Name") or str(c) for c in range(channels)]
    return StoredImage(
        str(location),
        [first, *map(StoredLevel, coarser)],
        "tczyx",
        units=(None, None, *(unit if stated else None for stated in is_stated)),
        channel_names=tuple(names),
        paths=files.paths,
    )


def _level(location: Location, files: Hdf5Files, image: str, level: int, times: int, channels: int) -> Datasets:
    groups: dict[Shape, str] = {
        (t, c): f"{image}/ResolutionLevel {level}/TimePoint {t}/Channel {c}" for t, c in np.ndindex(times, channels)
    }
    paths = {index: f"{group}/Data" for index, group in groups.items()}
    data = files.dataset(location, paths[0, 0]).node
    if location.is_local:  # Each may link to a file of its own. On a server that takes too many requests to see.
        for path in paths.values():
            files.dataset(location, path)
    # The data is padded to whole chunks.
    group = _node(location, files, groups[0, 0])
    shape = tuple(int(_text(group, f"ImageSize{axis}") or n) for axis, n in zip("ZYX", data.shape, strict=True))
    if any(stated > stored for stated, stored in zip(shape, data.shape, strict=True)):
        raise InputError(f"level {level} of {location} states the size {shape}, but holds only {data.shape}")
    chunks = (1, *data.shape[1:]) if data.chunks is None else data.chunks
    return Datasets((times, channels, *shape), data.dtype, (1, 1, *chunks), 0, location, paths)


def _node(location: Location, files: Hdf5Files, path: str) -> Any:
    """The group or dataset at `path`, or None."""
    found = files.find(location, path)
    return None if found is None else found.node


def _corner(about: Any, name: str) -> Array:
    """A corner of the image as z, y, x. Imaris numbers the axes from x."""
    return np.array([float(_text(about, f"{name}{axis}") or 0) for axis in (2, 1, 0)])


def _text(node: Any, name: str) -> str:
    """An attribute, or "" if there is none. Imaris writes arrays of single characters, some with a NUL at the end."""
    value = "" if node is None else node.attrs.get(name, "")
    text = value if isinstance(value, str) else np.asarray(value).tobytes().decode(errors="replace")
    return text.strip("\0 ")
