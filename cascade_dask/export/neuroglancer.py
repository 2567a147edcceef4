"""A folder for Neuroglancer: points, boxes, links to the image and the labels, and a viewer state that shows them."""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask import units
from cascade_dask.errors import CascadeWarning, InputError, redact
from cascade_dask.export.annotations import write_annotations
from cascade_dask.export.rows import batches
from cascade_dask.image import Image
from cascade_dask.results import names
from cascade_dask.results.drawing.overview import OBJECT
from cascade_dask.results.result import Result
from cascade_dask.results.table_reading import join_rows
from cascade_dask.results.table_sample import position_columns, positions
from cascade_dask.validation import level_paths

STATE = "state.json"
_SECONDS = {"nanosecond": 1e-9, "microsecond": 1e-6, "millisecond": 1e-3, "second": 1, "minute": 60, "hour": 3600}
_METADATA = ("zarr.json", ".zattrs", ".zarray", "info", "attributes.json")
_SCHEMES = ("http://", "https://", "s3://", "gs://")
_EXACT = 2**23


def write_viewer(result: Result, folder: Path, url: str) -> None:
    """Coordinates are in level-0 voxels from the zero of the image's own space, with x first."""
    if not url.startswith(_SCHEMES) or redact(url) != url:
        raise InputError(f"url is {url}, but must begin with {', '.join(_SCHEMES)} and hold no password or query")
    image, url = result.layout, url.rstrip("/")
    intensity = "mean_intensity" + "_0" * (image.channels > 1)
    rows = join_rows(list(batches(result, ["id", "voxels", "score", intensity, *position_columns(image.axes)])))
    # Where the first voxel's lower corner lies: OME-Zarr places its centre, and so does our frame.
    start = np.divide(image.frame.translation, image.frame.scale) - 0.5
    centre, lo, hi = positions(rows, image)
    centre, lo, hi = ((at + start)[:, ::-1] for at in (centre + 0.5, lo, hi))
    bounds = np.stack([start, start + image.levels[0].shape])[:, ::-1]
    if np.abs(bounds).max() > _EXACT:
        text = f"Neuroglancer stores positions as float32, which past {_EXACT:,} voxels is off by a voxel or more."
        warnings.warn(text, CascadeWarning, stacklevel=3)
    dimensions, properties = _dimensions(image), {key: rows[key] for key in ("score", "voxels")}
    for name, corners in (("points", [centre]), ("boxes", [lo, hi])):
        write_annotations(folder / name, dimensions, bounds, corners, properties)
    layers: list[dict[str, Any]] = []
    for name, kind, location in (
        ("image", "image", level_paths(image.location)[0]),
        ("labels", "segmentation", f"{result.folder}/{names.LABELS}"),
    ):
        if source := _source(location, folder / name, url):
            layers.append({"type": kind, "name": name, "source": source})
    # Left to itself, the viewer spreads its contrast over the whole type, and most 16-bit images look black.
    brightest = np.nan_to_num(rows[intensity], posinf=0).max(initial=0)
    if layers and layers[0]["type"] == "image" and image.dtype.itemsize > 1 and brightest:
        layers[0]["shaderControls"] = {"normalized": {"range": [0, image.dtype.type(brightest).item()]}}
    shown = "boxes" if result.summary["stages"][-1]["boxes"] else "points"
    for name in ("points", "boxes"):
        layer = {"type": "annotation", "name": name, "source": f"precomputed://{url}/{name}"}
        layers.append(layer | {"annotationColor": OBJECT, "visible": name == shown})
    state = {
        "dimensions": dimensions,
        "position": (centre[rows["score"].argmax()] if len(centre) else bounds.mean(axis=0)).tolist(),
        "displayDimensions": image.spatial_axes[::-1],
        "crossSectionScale": 0.5,
        "showAxisLines": False,
        "layers": layers,
        "layout": "4panel" if len(image.spatial_axes) == 3 else "xy",
    }
    (folder / STATE).write_text(json.dumps(state, indent=2))


def _dimensions(image: Image) -> dict[str, Any]:
    found = {}
    for axis, unit, scale in zip(image.axes, image.frame.units, image.frame.scale, strict=True):
        size = _SECONDS.get(unit or "") if axis == "t" else (units.microns(unit) or 0) * 1e-6
        found[axis] = [float(f"{scale * size:.12g}"), "s" if axis == "t" else "m"] if size else [scale, ""]
    return dict(reversed(found.items()))


def _source(location: str, link: Path, url: str) -> str | None:
    """Local data are linked into the folder, so that serving it exposes nothing else. Neuroglancer finds the format."""
    if location.startswith(_SCHEMES):
        return f"{location.rstrip('/')}/"
    if not any(Path(location, name).is_file() for name in _METADATA):
        text = f"The viewer state leaves out {location}, as it is not at hand as Zarr, N5 or precomputed."
        warnings.warn(f"{text} cascade-dask pyramid converts an image.", CascadeWarning, stacklevel=4)
        return None
    link.symlink_to(Path(location).resolve(), target_is_directory=True)
    return f"{url}/{link.name}/"
