"""N5, with the metadata of COSEM (OpenOrganelle) or of N5-viewer.

Every vector in `attributes.json` puts x first, except those of COSEM's `transform`. Here all are reversed, so that
x comes last.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.image.formats.protocol import N5_DOCUMENT
from cascade_dask.image.formats.stored import StoredArray
from cascade_dask.image.formats.stored_image import (
    Series,
    StoredImage,
    StoredLevel,
    axis_letters,
    pick_series,
    well_formed,
)
from cascade_dask.image.formats.tensorstored import TensorStored
from cascade_dask.storage.location import Location
from cascade_dask.storage.threads import map_in_threads


def _attributes(location: Location) -> dict[str, Any]:
    """The attributes of an array or a group. A group need not have any."""
    return dict(location.documents(N5_DOCUMENT).get(N5_DOCUMENT, {}))


def _is_pyramid(location: Location) -> bool:
    return "dimensions" in _attributes(location / "s0")


def open_n5(location: Location, group: dict[str, Any], series: Series) -> StoredImage:
    """The array or pyramid at `location`, or the one in it that `series` picks. `group` are its attributes."""
    with well_formed(location / N5_DOCUMENT):
        return _open_group(location, group, series)


def _open_group(location: Location, group: dict[str, Any], series: Series) -> StoredImage:
    if "dimensions" in group:
        pick_series(location, [""], series)
        return _pyramid(location, {}, [""], [group])
    listed = (group.get("multiscales") or [{}])[0].get("datasets", [])
    if listed and series is None:
        names = [dataset["path"] for dataset in listed]
        found = map_in_threads(_attributes, [location / name for name in names], not location.is_local)
        return _pyramid(location, group, names, [dataset | own for dataset, own in zip(listed, found, strict=True)])
    if series is None and _is_pyramid(location):
        found = list(itertools.takewhile(bool, (_level_attributes(location, index) for index in itertools.count())))
        return _pyramid(location, group, [f"s{index}" for index in range(len(found))], found)
    if not (isinstance(series, str) and "/" in series):
        if not (names := [name for name in location.names() if name != N5_DOCUMENT]):
            raise InputError(f"{location} is not an N5 array, and nothing is listed in it. Give an array's path.")
        series = names[pick_series(location, names, series)]
    return open_n5(location / series, _attributes(location / series), None)


def _level_attributes(location: Location, index: int) -> dict[str, Any]:
    try:
        return _attributes(location / f"s{index}")
    except PermissionError:  # How a bucket that cannot be listed says that there is none.
        return {}


def _pyramid(location: Location, group: dict[str, Any], names: list[str], found: list[dict[str, Any]]) -> StoredImage:
    """The image whose levels are the arrays `names`, which have the attributes `found`."""
    paths = [location / name if name else location for name in names]
    folders = location.with_outside(names)
    arrays = map_in_threads(lambda path: TensorStored.open(path, {"driver": "n5"}), paths, not location.is_local)
    ndim = len(arrays[0].shape)
    if not all("transform" in attributes for attributes in found):
        return dataclasses.replace(_viewer_pyramid(location, group, arrays, found), paths=folders)
    transforms = [_cosem(path, attributes["transform"], ndim) for path, attributes in zip(paths, found, strict=True)]
    levels = [
        StoredLevel(array, transform["scale"], transform["translate"])
        for array, transform in zip(arrays, transforms, strict=True)
    ]
    finest = transforms[0]
    return StoredImage(str(location), levels, axis_letters(finest["axes"]), finest["units"], paths=folders)


def _viewer_pyramid(
    location: Location, group: dict[str, Any], arrays: Sequence[StoredArray], found: list[dict[str, Any]]
) -> StoredImage:
    """The image that N5-viewer's metadata describes, under any of the keys that its versions have used."""
    ndim = len(arrays[0].shape)
    finest = group | found[0]
    resolution = finest.get("pixelResolution") or finest.get("resolution") or [1] * ndim
    units = finest.get("units") or [finest.get("unit")] * ndim
    if isinstance(resolution, dict):
        units = [resolution.get("unit")] * ndim
        resolution = resolution["dimensions"]
    if not len(resolution) == len(units) == ndim or min(resolution) <= 0:
        raise InputError(f"{location} has the resolution {resolution} in {units}, but needs {ndim} positive numbers")
    factors_by_level = group.get("scales") or group.get("downsamplingFactors") or []
    offset = np.array(finest.get("offset") or [0] * ndim)
    levels = []
    for index, (array, attributes) in enumerate(zip(arrays, found, strict=True)):
        factors = attributes.get("downsamplingFactors")
        if not factors and index < len(factors_by_level):
            factors = factors_by_level[index]
        if index > 0 and not factors:
            levels.append(StoredLevel(array))
            continue
        # The resolution is that of the full image. A level averages `factors` of its voxels.
        scale = np.multiply(resolution, factors or 1, dtype=float)
        centre = offset + (scale - resolution) / 2
        levels.append(StoredLevel(array, tuple(scale[::-1].tolist()), tuple(centre[::-1].tolist())))
    axes = finest.get("axes")
    if not axes:
        axes = "xyz"[:ndim] if ndim <= 3 else ""
    return StoredImage(str(location), levels, axis_letters(axes[::-1]), tuple(units[::-1]))


def _cosem(path: Location, transform: dict[str, Any], ndim: int) -> dict[str, Any]:
    """The vectors of COSEM's `transform`, with x last."""
    step = -1 if transform.get("order") == "F" else 1
    vectors = {key: tuple(transform[key][::step]) for key in ("axes", "scale", "translate", "units")}
    if any(len(vector) != ndim for vector in vectors.values()) or min(vectors["scale"]) <= 0:
        raise InputError(f"{path} has the transform {transform}, but needs {ndim} axes with positive scales")
    return vectors
