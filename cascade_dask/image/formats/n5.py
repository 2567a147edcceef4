"""N5, with the metadata of COSEM (OpenOrganelle) or of N5-viewer.

Every vector in `attributes.json` puts x first, except those of COSEM's `transform`. Here all are reversed, so that
x comes last.
"""

import itertools
from typing import Any

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.image.formats.layout import Layout, Series, StoredLevel, axis_letters, pick_series, well_formed
from cascade_dask.image.formats.tensorstored import TensorStored
from cascade_dask.storage.location import Location
from cascade_dask.storage.threads import each

FILE = "attributes.json"


def _attributes(location: Location) -> dict[str, Any]:
    """A group need not have any."""
    return dict(location.documents(FILE).get(FILE, {}))


def is_pyramid(location: Location) -> bool:
    return "dimensions" in _attributes(location / "s0")


def open_n5(location: Location, group: dict[str, Any], series: Series) -> Layout:
    with well_formed(location / FILE):
        return _open_group(location, group, series)


def _open_group(location: Location, group: dict[str, Any], series: Series) -> Layout:
    if "dimensions" in group:
        pick_series(location, [""], series)
        return _pyramid(location, {}, [""], [group])
    listed = (group.get("multiscales") or [{}])[0].get("datasets", [])
    if listed and series is None:
        names = [dataset["path"] for dataset in listed]
        found = each(_attributes, [location / name for name in names], not location.is_local)
        return _pyramid(location, group, names, [dataset | own for dataset, own in zip(listed, found, strict=True)])
    if series is None and is_pyramid(location):
        found = list(itertools.takewhile(bool, (_level(location, index) for index in itertools.count())))
        return _pyramid(location, group, [f"s{index}" for index in range(len(found))], found)
    if not (isinstance(series, str) and "/" in series):
        if not (names := [name for name in location.names() if name != FILE]):
            raise InputError(f"{location} is not an N5 array, and nothing is listed in it. Give an array's path.")
        series = names[pick_series(location, names, series)]
    return open_n5(location / series, _attributes(location / series), None)


def _level(location: Location, index: int) -> dict[str, Any]:
    try:
        return _attributes(location / f"s{index}")
    except PermissionError:  # How a bucket that cannot be listed says that there is none.
        return {}


def _pyramid(location: Location, group: dict[str, Any], names: list[str], found: list[dict[str, Any]]) -> Layout:
    paths = [location / name if name else location for name in names]
    folders = location.with_outside(names)
    arrays = each(lambda path: TensorStored.open(path, {"driver": "n5"}), paths, not location.is_local)
    ndim, base = len(arrays[0].shape), group | found[0]
    if all("transform" in attributes for attributes in found):
        transforms = [
            _cosem(path, attributes["transform"], ndim) for path, attributes in zip(paths, found, strict=True)
        ]
        levels = [StoredLevel(a, t["scale"], t["translate"]) for a, t in zip(arrays, transforms, strict=True)]
        return Layout(str(location), levels, axis_letters(transforms[0]["axes"]), transforms[0]["units"], paths=folders)

    pixel = base.get("pixelResolution") or base.get("resolution") or [1] * ndim
    units = base.get("units") or [base.get("unit")] * ndim
    if isinstance(pixel, dict):
        pixel, units = pixel["dimensions"], [pixel.get("unit")] * ndim
    if not len(pixel) == len(units) == ndim or min(pixel) <= 0:
        raise InputError(f"{location} has the resolution {pixel} in {units}, but needs {ndim} positive numbers")
    by_level = group.get("scales") or group.get("downsamplingFactors") or []
    shift = np.array(base.get("offset") or [0] * ndim)
    levels = []
    for index, (array, attributes) in enumerate(zip(arrays, found, strict=True)):
        factors = attributes.get("downsamplingFactors") or (by_level[index : index + 1] or [None])[0]
        if index and not factors:
            levels.append(StoredLevel(array))
            continue
        # The resolution is that of the full image. A level averages `factors` of its voxels.
        scale = np.multiply(pixel, factors or 1, dtype=float)
        centre = shift + (scale - pixel) / 2
        levels.append(StoredLevel(array, tuple(scale[::-1].tolist()), tuple(centre[::-1].tolist())))
    axes = base.get("axes") or ("xyz"[:ndim] if ndim <= 3 else "")
    return Layout(str(location), levels, axis_letters(axes[::-1]), tuple(units[::-1]), paths=folders)


def _cosem(path: Location, transform: dict[str, Any], ndim: int) -> dict[str, Any]:
    step = -1 if transform.get("order") == "F" else 1
    vectors = {key: tuple(transform[key][::step]) for key in ("axes", "scale", "translate", "units")}
    if any(len(vector) != ndim for vector in vectors.values()) or min(vectors["scale"]) <= 0:
        raise InputError(f"{path} has the transform {transform}, but needs {ndim} axes with positive scales")
    return vectors
