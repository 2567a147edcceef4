"""OME-Zarr 0.1 to 0.6 with its plates and series, and plain Zarr arrays and groups."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.image.formats.level_lists import shrinks
from cascade_dask.image.formats.protocol import ZARR_DOCUMENTS
from cascade_dask.image.formats.stored import StoredArray
from cascade_dask.image.formats.stored_image import (
    Series,
    StoredImage,
    StoredLevel,
    axis_letters,
    pick_series,
    well_formed,
)
from cascade_dask.image.formats.zarr_array import open_array
from cascade_dask.image.source import Array
from cascade_dask.storage.location import Location
from cascade_dask.storage.threads import map_in_threads

_Steps = list[dict[str, Any]]
"""A list of OME-Zarr's coordinate transformations."""


class _Node(NamedTuple):
    """A Zarr array or group. `version` is Zarr's, and `dimensions` are the names of an array's axes."""

    version: int
    is_array: bool
    attributes: dict[str, Any]
    dimensions: list[str | None] | None


def _parse(files: dict[str, Any]) -> _Node | None:
    if (meta := files.get("zarr.json")) is not None:
        attributes = meta.get("attributes") or {}
        ome = {**attributes, **attributes.get("ome", {})}
        return _Node(3, meta["node_type"] == "array", ome, meta.get("dimension_names"))
    attributes = files.get(".zattrs") or {}
    return _Node(2, ".zarray" in files, attributes, attributes.get("_ARRAY_DIMENSIONS")) if files else None


def _node(location: Location) -> _Node | None:
    with well_formed(location):
        return _parse(location.documents(*ZARR_DOCUMENTS))


def _open_child(location: Location, path: str, series: Series = None) -> StoredImage:
    if not (files := (location / path).documents(*ZARR_DOCUMENTS)):
        raise InputError(f"{location} lists the image {path}, but does not hold it")
    return open_zarr(location / path, files, series)


def open_zarr(location: Location, files: dict[str, Any], series: Series) -> StoredImage:
    """The image that `series` picks in a Zarr array or group. `files` are those of `ZARR_DOCUMENTS` that it has."""
    with well_formed(location / next(iter(files))):
        return _open_node(location, files, series)


def _open_node(location: Location, files: dict[str, Any], series: Series) -> StoredImage:
    node = _parse(files)
    assert node is not None
    attributes = node.attributes
    if node.is_array:
        pick_series(location, [""], series)
        return _open_arrays(location, {"": node})
    if multiscales := attributes.get("multiscales"):
        # The specification makes the first one the default.
        index = pick_series(location, [str(entry.get("name", "")) for entry in multiscales], series or 0)
        return _open_multiscale(location, node, multiscales[index])
    if "plate" in attributes:
        return _open_plate(location, attributes["plate"], series)
    if "well" in attributes:
        return _open_well(location, attributes["well"], series)
    paths = attributes.get("labels")
    if not paths and "bioformats2raw.layout" in attributes:
        paths = _bioformats2raw_series(location)
    if paths:
        return _open_child(location, paths[pick_series(location, paths, series)])
    return _open_group(location, series)


def _open_plate(location: Location, plate: dict[str, Any], series: Series) -> StoredImage:
    """The well that `series` picks, or the field if it is ROW/COLUMN/FIELD."""
    wells = [well["path"] for well in plate["wells"]]
    field = None
    if isinstance(series, str) and series.count("/") == 2:
        series, _, field = series.rpartition("/")
    return _open_child(location, wells[pick_series(location, wells, series)], field)


def _open_well(location: Location, well: dict[str, Any], series: Series) -> StoredImage:
    fields = [str(image["path"]) for image in well["images"]]
    if len(fields) > 1 and series is None:
        name = "/".join(str(location).split("/")[-2:])
        raise InputError(
            f"{location} holds {len(fields)} fields. Choose with series (--series): {', '.join(fields)} of the "
            f"well, or {name}/{fields[0]} and so on of the plate"
        )
    return _open_child(location, fields[pick_series(location, fields, series)])


def _bioformats2raw_series(location: Location) -> list[str]:
    """The series of bioformats2raw, found without a listing, which a web server may not give."""

    def found(path: object) -> _Node | None:
        try:
            return _node(location / str(path))
        except PermissionError:  # How a bucket that cannot be listed says that there is none.
            return None

    if (ome := found("OME")) and (listed := ome.attributes.get("series")):
        return list(map(str, listed))
    return list(map(str, itertools.takewhile(found, itertools.count())))


def _open_group(location: Location, series: Series) -> StoredImage:
    """A group without OME metadata: a pyramid if its arrays are numbered and shrink, and otherwise one member."""
    if isinstance(series, str) and "/" in series:
        return _open_child(location, series)
    names = location.names()
    nodes = map_in_threads(lambda name: _node(location / name), names, not location.is_local)
    children = {name: node for name, node in zip(names, nodes, strict=True) if node}
    if not children:
        raise InputError(f"{location} is a Zarr group with no image metadata; give the path of an array in it")
    if series is None and all(node.is_array and name.lstrip("s").isdecimal() for name, node in children.items()):
        pyramid = _open_arrays(location, children)
        if all(shrinks(fine.array.shape, coarse.array.shape) for fine, coarse in itertools.pairwise(pyramid.levels)):
            return pyramid
    return _open_child(location, list(children)[pick_series(location, list(children), series)])


def _open_arrays(location: Location, arrays: dict[str, _Node]) -> StoredImage:
    """The image whose levels are `arrays`, by their names in `location`. The name "" is `location` itself."""
    levels = [StoredLevel(open_array(location / name if name else location, n.version)) for name, n in arrays.items()]
    letters = axis_letters(next(iter(arrays.values())).dimensions)
    return StoredImage(str(location), levels, letters, paths=location.with_outside(arrays))


def _open_multiscale(location: Location, node: _Node, multiscale: dict[str, Any]) -> StoredImage:
    datasets = multiscale["datasets"]
    if not datasets:
        raise InputError(f"{location} lists no level")
    axes, shared_steps = _axes_and_shared_steps(multiscale)
    arrays = map_in_threads(
        lambda item: open_array(location / item["path"], node.version), datasets, not location.is_local
    )
    steps = [dataset.get("coordinateTransformations") or [] for dataset in datasets]
    levels = _placed_levels(location, arrays, steps, shared_steps)
    if origin := (multiscale.get("metadata") or {}).get("voxel_offset"):  # As our own pyramids record it.
        levels[0] = dataclasses.replace(levels[0], origin=tuple(map(int, origin)))
    names = [axis["type"] if axis.get("type") in ("channel", "time") else axis["name"] for axis in axes]
    channels = (node.attributes.get("omero") or {}).get("channels", [])
    return StoredImage(
        str(location),
        levels,
        axis_letters(names),
        units=tuple(axis.get("unit") for axis in axes) if len(axes) == len(arrays[0].shape) else None,
        channel_names=tuple(str(channel.get("label") or index) for index, channel in enumerate(channels)),
        paths=location.with_outside(dataset["path"] for dataset in datasets),
    )


def _axes_and_shared_steps(multiscale: dict[str, Any]) -> tuple[list[dict[str, Any]], _Steps]:
    """The axes as version 0.4 describes them, and the transformations that follow each level's own."""
    if systems := multiscale.get("coordinateSystems"):
        # In 0.6 the levels lead to one system. Transformations past it lead to other views of the image.
        output = multiscale["datasets"][0]["coordinateTransformations"][-1].get("output")
        name = output.get("name") if isinstance(output, dict) else output
        axes = next((system for system in systems if system["name"] == name), systems[0])["axes"]
        shared_steps: _Steps = []
    else:
        # Before 0.3 there were always five axes; 0.3 names them with plain strings.
        axes = multiscale.get("axes", "tczyx")
        shared_steps = multiscale.get("coordinateTransformations") or []
    return [{"name": axis} if isinstance(axis, str) else axis for axis in axes], shared_steps


def _placed_levels(
    location: Location, arrays: list[StoredArray], steps: list[_Steps], shared_steps: _Steps
) -> list[StoredLevel]:
    """Each of `arrays` with the scale and translation of its own `steps` and then of `shared_steps`."""
    ndim = len(arrays[0].shape)
    shared_scale, shared_translation = _transform(location, shared_steps, ndim)
    _, finest_translation = _transform(location, steps[0], ndim)
    levels = []
    for array, own_steps in zip(arrays, steps, strict=True):
        if not own_steps and not shared_steps:
            levels.append(StoredLevel(array))
            continue
        scale, translation = _transform(location, own_steps, ndim)
        # Some writers give the stage's position on level 0 only.
        translation = np.where(translation == 0, finest_translation, translation) * shared_scale + shared_translation
        levels.append(StoredLevel(array, tuple((scale * shared_scale).tolist()), tuple(translation.tolist())))
    return levels


def _flattened(steps: _Steps) -> Iterator[dict[str, Any]]:
    for step in steps:
        yield from _flattened(step["transformations"]) if step["type"] == "sequence" else [step]


def _transform(location: Location, steps: _Steps, ndim: int) -> tuple[Array, Array]:
    """The scale and translation of the steps in turn."""
    scale = np.ones(ndim)
    translation = np.zeros(ndim)
    for step in _flattened(steps):
        kind = step["type"]
        if kind == "identity":
            continue
        if kind not in ("scale", "translation"):
            raise InputError(
                f"{location} is placed by a transformation of type {kind!r}, but only scales and translations can be "
                "read. Open its array itself, and give voxel_size (--voxel-size)."
            )
        values = np.array(step.get(kind, ()), float)
        if values.shape != (ndim,) or not np.isfinite(values).all() or (kind == "scale" and values.min() <= 0):
            raise InputError(f"{location} has the transformation {step}, but needs {ndim} positive scales or shifts")
        if kind == "scale":
            scale *= values
            translation *= values
        else:
            translation += values
    return scale, translation
