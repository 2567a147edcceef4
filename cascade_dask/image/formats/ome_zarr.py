"""OME-Zarr 0.1 to 0.6 with its plates and series, and plain Zarr arrays and groups."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.image.formats.layout import Layout, Series, StoredLevel, axis_letters, pick_series, well_formed
from cascade_dask.image.formats.levels import shrinks
from cascade_dask.image.formats.zarr_array import open_array
from cascade_dask.storage.location import Location
from cascade_dask.storage.threads import each

FILES = ("zarr.json", ".zattrs", ".zarray", ".zgroup")


class _Node(NamedTuple):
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
        return _parse(location.documents(*FILES))


def _child(location: Location, path: str, series: Series = None) -> Layout:
    if not (files := (location / path).documents(*FILES)):
        raise InputError(f"{location} lists the image {path}, but does not hold it")
    return open_zarr(location / path, files, series)


def open_zarr(location: Location, files: dict[str, Any], series: Series) -> Layout:
    """`files` are those of `FILES` that exist."""
    with well_formed(location / next(iter(files))):
        return _open_node(location, files, series)


def _open_node(location: Location, files: dict[str, Any], series: Series) -> Layout:
    node = _parse(files)
    assert node is not None
    attributes = node.attributes
    if node.is_array:
        pick_series(location, [""], series)
        return _plain(location, {"": node})
    if multiscales := attributes.get("multiscales"):
        # The specification makes the first one the default.
        index = pick_series(location, [str(entry.get("name", "")) for entry in multiscales], series or 0)
        return _multiscale(location, node, multiscales[index])
    if "plate" in attributes:
        wells, field = [well["path"] for well in attributes["plate"]["wells"]], None
        if isinstance(series, str) and series.count("/") == 2:
            series, _, field = series.rpartition("/")
        return _child(location, wells[pick_series(location, wells, series)], field)
    if "well" in attributes:
        fields = [str(image["path"]) for image in attributes["well"]["images"]]
        if len(fields) > 1 and series is None:
            well = "/".join(str(location).split("/")[-2:])
            raise InputError(
                f"{location} holds {len(fields)} fields. Choose with series (--series): {', '.join(fields)} of the "
                f"well, or {well}/{fields[0]} and so on of the plate"
            )
        return _child(location, fields[pick_series(location, fields, series)])
    if paths := attributes.get("labels") or ("bioformats2raw.layout" in attributes and _converted(location)):
        return _child(location, paths[pick_series(location, paths, series)])
    return _group(location, series)


def _converted(location: Location) -> list[str]:
    """The series of bioformats2raw, found without a listing, which a web server may not give."""

    def found(path: object) -> _Node | None:
        try:
            return _node(location / str(path))
        except PermissionError:  # How a bucket that cannot be listed says that there is none.
            return None

    listed = (ome := found("OME")) and ome.attributes.get("series")
    return list(map(str, listed or itertools.takewhile(found, itertools.count())))


def _group(location: Location, series: Series) -> Layout:
    if isinstance(series, str) and "/" in series:
        return _child(location, series)
    names = location.names()
    nodes = each(lambda name: _node(location / name), names, not location.is_local)
    children = {name: node for name, node in zip(names, nodes, strict=True) if node}
    if not children:
        raise InputError(f"{location} is a Zarr group with no image metadata; give the path of an array in it")
    if series is None and all(node.is_array and name.lstrip("s").isdecimal() for name, node in children.items()):
        layout = _plain(location, children)
        if all(shrinks(fine.array.shape, coarse.array.shape) for fine, coarse in itertools.pairwise(layout.levels)):
            return layout
    return _child(location, list(children)[pick_series(location, list(children), series)])


def _plain(location: Location, arrays: dict[str, _Node]) -> Layout:
    levels = [StoredLevel(open_array(location / name if name else location, n.version)) for name, n in arrays.items()]
    letters = axis_letters(next(iter(arrays.values())).dimensions)
    return Layout(str(location), levels, letters, paths=location.with_outside(arrays))


def _multiscale(location: Location, node: _Node, multiscale: dict[str, Any]) -> Layout:
    datasets, shared = multiscale["datasets"], multiscale.get("coordinateTransformations") or []
    if not datasets:
        raise InputError(f"{location} lists no level")
    # Before 0.3 there were always five axes; 0.3 names them with plain strings.
    axes = multiscale.get("axes", "tczyx")
    if systems := multiscale.get("coordinateSystems"):
        # In 0.6 the levels lead to one system. Transformations past it lead to other views of the image.
        output = datasets[0]["coordinateTransformations"][-1].get("output")
        name = output.get("name") if isinstance(output, dict) else output
        axes, shared = next((system for system in systems if system["name"] == name), systems[0])["axes"], []
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in axes]
    arrays = each(lambda item: open_array(location / item["path"], node.version), datasets, not location.is_local)
    ndim = len(arrays[0].shape)
    outer_scale, outer_shift = _transform(location, shared, ndim)
    levels, first = [], None
    for dataset, array in zip(datasets, arrays, strict=True):
        steps = dataset.get("coordinateTransformations") or []
        scale, shift = _transform(location, steps, ndim)
        first = shift if first is None else first
        # Some writers give the stage's position on level 0 only.
        shift = np.where(shift == 0, first, shift) * outer_scale + outer_shift
        placed = (tuple((scale * outer_scale).tolist()), tuple(shift.tolist())) if steps or shared else (None, None)
        levels.append(StoredLevel(array, *placed))
    if origin := (multiscale.get("metadata") or {}).get("voxel_offset"):  # As our own pyramids record it.
        levels[0] = dataclasses.replace(levels[0], origin=tuple(map(int, origin)))
    names = [axis["type"] if axis.get("type") in ("channel", "time") else axis["name"] for axis in axes]
    channels = (node.attributes.get("omero") or {}).get("channels", [])
    labels = tuple(str(channel.get("label") or index) for index, channel in enumerate(channels))
    units = tuple(axis.get("unit") for axis in axes) if len(axes) == ndim else None
    paths = location.with_outside(dataset["path"] for dataset in datasets)
    return Layout(str(location), levels, axis_letters(names), units, labels, paths)


def _flat(steps: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for step in steps:
        yield from _flat(step["transformations"]) if step["type"] == "sequence" else [step]


def _transform(location: Location, steps: list[dict[str, Any]], ndim: int) -> tuple[Any, Any]:
    """The scale and translation of the steps in turn."""
    scale, translation = np.ones(ndim), np.zeros(ndim)
    for step in _flat(steps):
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
        scale, translation = (
            (scale * values, translation * values) if kind == "scale" else (scale, translation + values)
        )
    return scale, translation
