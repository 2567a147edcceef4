"""COCO's JSON. Each plane is an image, and an object has its box on each plane that it meets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask.analysis.evaluation.compare_boxes import stack_of
from cascade_dask.export.json_list import write_json_list
from cascade_dask.export.objects import as_tzyx, batches, plane_boxes
from cascade_dask.results.result import Result
from cascade_dask.results.table_sample import position_columns

# Past this many planes, only those that hold an object are listed.
_MOST_PLANES = 2**20


def write_boxes(result: Result, path: Path) -> None:
    """Write a COCO file with one category."""
    image = result.layout
    times, depth, height, width = as_tzyx(np.array([image.levels[0].shape]), image, 1)[0].tolist()
    plane_count = times * depth
    files = stack_of(result).files or ()
    planes_with_objects: set[int] = set()

    def annotations() -> Iterator[dict[str, Any]]:
        number = 0
        for rows in batches(result, ["id", "score", *position_columns(image.axes)]):
            ids = rows["id"].tolist()
            scores = np.nan_to_num(rows["score"]).tolist()
            for row, t, z, left, top, right, bottom in plane_boxes(rows, image):
                number += 1
                plane = t * depth + z
                planes_with_objects.add(plane)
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

    def describe_plane(plane: int) -> dict[str, Any]:
        # A plane with no file of its own is named by its number.
        name = files[plane].name if len(files) == plane_count else str(plane)
        t, z = divmod(plane, depth)
        return {"id": plane + 1, "file_name": name, "width": width, "height": height, "t": t, "z": z}

    with open(path, "w", encoding="utf-8") as file:
        file.write('{"info":{"description":"Objects found by cascade-dask"},"licenses":[],')
        file.write('"categories":[{"id":1,"name":"object"}],"annotations":')
        write_json_list(file, annotations())
        file.write(',"images":')
        planes = range(plane_count) if plane_count <= _MOST_PLANES else sorted(planes_with_objects)
        write_json_list(file, map(describe_plane, planes))
        file.write("}\n")
