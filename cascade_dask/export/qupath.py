"""GeoJSON for QuPath: each object's outline on each plane, with holes, along the edges of level-0 pixels."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask.export.rows import batches, in_planes, measures, plane_boxes, write_items
from cascade_dask.geometry import Box, Ints, Level, map_bounds
from cascade_dask.image import Array, Image
from cascade_dask.objects.rings import trace
from cascade_dask.results import names
from cascade_dask.results.result import Result
from cascade_dask.results.sparse_reading import open_sparse, stored_chunks, stored_shards
from cascade_dask.results.table_reading import join_rows
from cascade_dask.results.table_sample import positions

_BATCH_RUNS = 2**16

Outline = tuple[int, int, int, list[list[Any]]]
"""An object's id, t, z, and its polygons there. A polygon is a list of rings, the outer one first."""


def write_outlines(result: Result, path: Path) -> None:
    table = join_rows([measures(rows, result.layout) for rows in batches(result)])
    outlines = _of_boxes(result) if result.summary["stages"][-1]["boxes"] else _of_labels(result, table["voxels"])

    kept = result.summary["image"]["options"].get("time") or 0  # QuPath shows the whole series.

    def feature(outline: Outline) -> dict[str, Any]:
        number, t, z, polygons = outline
        kind, coordinates = ("Polygon", polygons[0]) if len(polygons) == 1 else ("MultiPolygon", polygons)
        values = {key: value for key, column in table.items() if math.isfinite(value := column[number - 1].item())}
        return {
            "type": "Feature",
            "geometry": {"type": kind, "coordinates": coordinates, "plane": {"c": -1, "z": z, "t": t + kept}},
            "properties": {"objectType": "detection", "name": str(number), "measurements": values},
        }

    with open(path, "w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":')
        write_items(file, map(feature, outlines))
        file.write("}\n")


def _of_boxes(result: Result) -> Iterator[Outline]:
    """From the table, since in the labels one box can hide part of another."""
    for rows in batches(result):
        for row, t, z, (x0, y0, x1, y1) in plane_boxes(*positions(rows, result.layout)[1:], result.layout):
            yield int(rows["id"][row]), t, z, [[[(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)]]]


def _of_labels(result: Result, voxels: Ints) -> Iterator[Outline]:
    """Walks the stored chunks, and holds an object's runs only until the last of its voxels has come."""
    image, (labels, _) = result.layout, open_sparse(result.folder, names.LABELS)
    level = result.level()
    left, held, fresh, waiting = np.r_[0, voxels], list[tuple[Ints, ...]](), 0, 0
    chunks = stored_chunks(labels, labels.shards.z_order(stored_shards(labels)).tolist())
    for chunk in itertools.chain(chunks, [None]):
        if chunk is not None:
            held.append(_runs(*chunk))
            np.subtract.at(left, held[-1][2], held[-1][1])
            fresh += len(held[-1][1])
        if fresh and (chunk is None or fresh > max(_BATCH_RUNS, waiting)):
            columns = [np.concatenate(column) for column in zip(*held, strict=True)]
            whole = left[columns[2]] == 0
            if whole.any():
                yield from _outlines(image, level, *(column[whole] for column in columns))
            held, fresh, waiting = [tuple(column[~whole] for column in columns)], 0, int((~whole).sum())
    if left.any():
        raise OSError(f"{result.folder}/{names.LABELS} has lost voxels of object {np.flatnonzero(left)[0]}")


def _runs(box: Box, chunk: Array) -> tuple[Ints, Ints, Ints]:
    """The first voxel, the length and the id of each stretch of one id along the last axis."""
    flat = chunk.reshape(-1)
    begins = np.ones(len(flat) + 1, bool)
    begins[1:-1] = flat[1:] != flat[:-1]
    begins[:: chunk.shape[-1]] = True
    edges = np.flatnonzero(begins)
    kept = np.flatnonzero(flat[edges[:-1]])
    lo = np.column_stack(np.unravel_index(edges[kept], chunk.shape)) + box.lo
    return lo, np.diff(edges)[kept], flat[edges[kept]].astype(np.int64)


def _outlines(image: Image, level: Level, lo: Ints, lengths: Ints, ids: Ints) -> Iterator[Outline]:
    """A coarse plane can cover several of level 0."""
    fine, coarse = _in_planes(image.levels[0], image), _in_planes(level, image)
    rings = trace(coarse.shape, in_planes(lo, image, 0), lengths, ids)
    first, stop = map_bounds(rings.corners, rings.corners + 1, coarse, fine)
    points = np.where(rings.corners == coarse.shape, stop, first)[:, :1:-1].tolist()
    planes = np.column_stack([rings.ids, first[rings.firsts[:-1], :2], stop[rings.firsts[:-1], :2]]).tolist()
    rows = zip(planes, rings.is_outer.tolist(), itertools.pairwise(rings.firsts.tolist()), strict=True)
    for (number, t0, z0, t1, z1), own in itertools.groupby(rows, lambda row: row[0]):
        polygons: list[list[Any]] = []
        for _, is_outer, (begin, end) in own:
            if is_outer:
                polygons.append([])
            polygons[-1].append([*points[begin:end], points[begin]])
        yield from ((number, t, z, polygons) for t in range(t0, t1) for z in range(z0, z1))


def _in_planes(level: Level, image: Image) -> Level:
    fields = zip((level.shape, level.factors, level.offset), (1, 1, 0), strict=True)
    shape, factors, offset = (tuple(in_planes(np.array([values]), image, n)[0].tolist()) for values, n in fields)
    return Level(shape, factors, offset, None, shape)
