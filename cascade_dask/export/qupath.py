"""GeoJSON for QuPath: each object's outline on each plane, with holes, along the edges of level-0 pixels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cascade_dask.export.json_list import write_json_list
from cascade_dask.export.objects import as_tzyx, batches, feature_names, plane_boxes
from cascade_dask.geometry import Box, Ints, Level, Shape, map_bounds
from cascade_dask.image import Array, Image
from cascade_dask.objects.rings import trace
from cascade_dask.results.result import Result
from cascade_dask.results.sparse_reading import open_sparse, stored_chunks, stored_shards
from cascade_dask.results.table_reading import Rows, join_rows
from cascade_dask.storage import names

_BATCH_RUNS = 2**16


class _Outline(NamedTuple):
    """An object on one plane. A polygon is a list of rings, the outer one first."""

    id: int
    t: int
    z: int
    polygons: list[list[Any]]


class _LabelRuns(NamedTuple):
    """Stretches of one id along the last axis. `starts` has a row for each, with the index of its first voxel."""

    starts: Ints
    lengths: Ints
    ids: Ints

    @classmethod
    def of_chunk(cls, box: Box, labels: Array) -> _LabelRuns:
        flat = labels.reshape(-1)
        is_edge = np.ones(len(flat) + 1, bool)
        is_edge[1:-1] = flat[1:] != flat[:-1]
        is_edge[:: labels.shape[-1]] = True
        edges = np.flatnonzero(is_edge)
        foreground = np.flatnonzero(flat[edges[:-1]])
        firsts = edges[foreground]
        starts = np.column_stack(np.unravel_index(firsts, labels.shape)) + box.lo
        return cls(starts, np.diff(edges)[foreground], flat[firsts].astype(np.int64))

    @classmethod
    def join(cls, parts: Sequence[_LabelRuns]) -> _LabelRuns:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def where(self, chosen: Array) -> _LabelRuns:
        return _LabelRuns(self.starts[chosen], self.lengths[chosen], self.ids[chosen])


def write_outlines(result: Result, path: Path) -> None:
    """Write a detection for each object on each plane. Numbers become its measurements, and text its metadata."""
    table = join_rows([_features(rows, result.layout) for rows in batches(result)])
    texts = {name: column for name, column in table.items() if column.dtype == object}
    numbers = {name: column for name, column in table.items() if name not in texts}
    has_boxes = result.summary["stages"][-1]["boxes"]
    outlines = _box_outlines(result) if has_boxes else _label_outlines(result, table["voxels"])
    # A run on one time point calls it 0, but QuPath shows the whole series.
    first_time = result.summary["image"]["options"].get("time") or 0

    def as_feature(outline: _Outline) -> dict[str, Any]:
        row = outline.id - 1
        if len(outline.polygons) == 1:
            geometry: dict[str, Any] = {"type": "Polygon", "coordinates": outline.polygons[0]}
        else:
            geometry = {"type": "MultiPolygon", "coordinates": outline.polygons}
        geometry["plane"] = {"c": -1, "z": outline.z, "t": outline.t + first_time}
        measurements = {name: value for name, column in numbers.items() if math.isfinite(value := column.item(row))}
        properties = {"objectType": "detection", "name": str(outline.id), "measurements": measurements}
        if texts:
            properties["metadata"] = {name: column[row] for name, column in texts.items() if column[row] is not None}
        return {"type": "Feature", "geometry": geometry, "properties": properties}

    with open(path, "w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":')
        write_json_list(file, map(as_feature, outlines))
        file.write("}\n")


def _features(rows: Rows, image: Image) -> Rows:
    """The columns that describe the objects, with 0 and 1 for false and true."""
    chosen = {name: rows[name] for name in feature_names(rows, image)}
    return {name: column.astype(np.uint8) if column.dtype == bool else column for name, column in chosen.items()}


def _box_outlines(result: Result) -> Iterator[_Outline]:
    """The outlines of boxes. They come from the table, since in the labels one box can hide part of another."""
    for rows in batches(result):
        for row, t, z, left, top, right, bottom in plane_boxes(rows, result.layout):
            ring = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
            yield _Outline(int(rows["id"][row]), t, z, [[ring]])


def _label_outlines(result: Result, sizes: Ints) -> Iterator[_Outline]:
    """The outlines of the objects in the labels. `sizes` has each object's voxels, in order of id."""
    for runs in _whole_objects(result, sizes):
        if len(runs.ids):
            yield from _trace(runs, result.layout, result.level())


def _whole_objects(result: Result, sizes: Ints) -> Iterator[_LabelRuns]:
    """The runs of whole objects, in batches. An object's runs are held only until its last voxel has been read."""
    labels, _ = open_sparse(result.folder, names.LABELS)
    unread = np.concatenate([[0], sizes])  # By id.
    held: list[_LabelRuns] = []
    new_runs = open_runs = 0
    for box, chunk in stored_chunks(labels, labels.shards.z_order(stored_shards(labels)).tolist()):
        runs = _LabelRuns.of_chunk(box, chunk)
        np.subtract.at(unread, runs.ids, runs.lengths)
        held.append(runs)
        new_runs += len(runs.ids)
        # Waiting for as many new runs as are open keeps the work linear, however large an object is.
        if new_runs > max(_BATCH_RUNS, open_runs):
            runs = _LabelRuns.join(held)
            is_whole = unread[runs.ids] == 0
            yield runs.where(is_whole)
            held = [runs.where(~is_whole)]
            open_runs = len(held[0].ids)
            new_runs = 0
    if unread.any():
        raise OSError(f"{result.folder}/{names.LABELS} has lost voxels of object {np.flatnonzero(unread)[0]}")
    if held:
        yield _LabelRuns.join(held)


def _trace(runs: _LabelRuns, image: Image, level: Level) -> Iterator[_Outline]:
    """The outlines of whole objects at `level`. One of its planes can cover several of level 0, and each gets one."""
    fine, coarse = _tzyx_level(image.levels[0], image), _tzyx_level(level, image)
    rings = trace(coarse.shape, as_tzyx(runs.starts, image, 0), runs.lengths, runs.ids)
    starts, stops = map_bounds(rings.corners, rings.corners + 1, coarse, fine)
    _, _, y, x = np.where(rings.corners == coarse.shape, stops, starts).T
    points = np.column_stack([x, y]).tolist()
    t_start, z_start, _, _ = starts[rings.firsts[:-1]].T
    t_stop, z_stop, _, _ = stops[rings.firsts[:-1]].T
    # The rings of one object on one plane follow each other, each outer ring before its holes.
    places = np.column_stack([rings.ids, t_start, t_stop, z_start, z_stop]).tolist()
    is_outer = rings.is_outer.tolist()
    firsts = rings.firsts.tolist()
    for (number, t0, t1, z0, z1), members in itertools.groupby(range(len(places)), places.__getitem__):
        polygons: list[list[Any]] = []
        for ring in members:
            if is_outer[ring]:
                polygons.append([])
            corners = points[firsts[ring] : firsts[ring + 1]]
            polygons[-1].append([*corners, corners[0]])
        for t in range(t0, t1):
            for z in range(z0, z1):
                yield _Outline(number, t, z, polygons)


def _tzyx_level(level: Level, image: Image) -> Level:
    """`level` with all of the axes t, z, y, x."""

    def padded(values: Sequence[float], missing: int) -> Shape:
        return tuple(as_tzyx(np.array([values]), image, missing)[0].tolist())

    shape = padded(level.shape, 1)
    return Level(shape, padded(level.factors, 1), padded(level.offset, 0), None, shape)
