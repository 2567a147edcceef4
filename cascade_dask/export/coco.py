"""COCO's JSON. Each plane is an image, and an object has its box on each plane that it meets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask.analysis.evaluation.compare_boxes import stack_of
from cascade_dask.export.rows import batches, in_planes, plane_boxes, write_items
from cascade_dask.results.result import Result
from cascade_dask.results.table_sample import positions

_MOST_EMPTY_PLANES = 2**20


def write_boxes(result: Result, path: Path) -> None:
    image, files = result.layout, stack_of(result).files
    times, depth, height, width = in_planes(np.array([image.levels[0].shape]), image, 1)[0].tolist()
    used: set[int] = set()

    def annotations() -> Iterator[dict[str, Any]]:
        number = 0
        for rows in batches(result):
            _, lo, hi = positions(rows, image)
            ids, scores = rows["id"].tolist(), np.nan_to_num(rows["score"]).tolist()
            for row, t, z, (left, top, right, bottom) in plane_boxes(lo, hi, image):
                number += 1
                used.add(plane := t * depth + z)
                yield {
                    "id": number,
                    "image_id": plane + 1,
                    "category_id": 1,
                    "bbox": [left, top, right - left, bottom - top],
                    "area": (right - left) * (bottom - top),
                    "iscrowd": 0,
                    "score": scores[row],
                    "object_id": ids[row],
                }

    def listed(plane: int) -> dict[str, Any]:
        """A plane with no file of its own is named by its number."""
        name = files[plane].name if files and len(files) == times * depth else str(plane)
        place = dict(zip("tz", divmod(plane, depth), strict=True))
        return {"id": plane + 1, "file_name": name, "width": width, "height": height, **place}

    with open(path, "w", encoding="utf-8") as file:
        file.write('{"info":{"description":"Objects found by cascade-dask"},"licenses":[],')
        file.write('"categories":[{"id":1,"name":"object"}],"annotations":')
        write_items(file, annotations())
        file.write(',"images":')
        write_items(file, map(listed, range(times * depth) if times * depth <= _MOST_EMPTY_PLANES else sorted(used)))
        file.write("}\n")
