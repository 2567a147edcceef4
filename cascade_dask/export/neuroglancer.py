"""A folder for Neuroglancer: points, boxes, links to the image and the labels, and a viewer state that shows them."""

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from cascade_dask import units
from cascade_dask.errors import CascadeWarning, InputError, redact
from cascade_dask.export.annotations import write_annotations
from cascade_dask.export.objects import batches
from cascade_dask.image import Array, Image
from cascade_dask.results.drawing.overview import OBJECT_COLOUR
from cascade_dask.results.result import Result
from cascade_dask.results.table_reading import join_rows
from cascade_dask.results.table_sample import position_columns, positions
from cascade_dask.storage import names
from cascade_dask.validation import level_paths

_SECONDS = {"nanosecond": 1e-9, "microsecond": 1e-6, "millisecond": 1e-3, "second": 1, "minute": 60, "hour": 3600}
# One of these marks a folder as Zarr, precomputed or N5.
_METADATA_FILES = ("zarr.json", ".zattrs", ".zarray", "info", "attributes.json")
_SCHEMES = ("http://", "https://", "s3://", "gs://")
# float32 holds halves exactly up to here.
_LARGEST_EXACT = 2**23


def write_viewer(result: Result, folder: Path, url: str) -> None:
    """Write the folder, to be served at `url`.

    Coordinates are in level-0 voxels from the zero of the image's own space, with x first.
    """
    if not url.startswith(_SCHEMES) or redact(url) != url:
        raise InputError(f"url is {url}, but must begin with {', '.join(_SCHEMES)} and hold no password or query")
    url = url.rstrip("/")
    image = result.layout
    intensity = "mean_intensity_0" if image.channels > 1 else "mean_intensity"
    rows = join_rows(list(batches(result, ["voxels", "score", intensity, *position_columns(image.axes)])))
    # Where the first voxel's lower corner lies: OME-Zarr places its centre, and so does our frame.
    start = np.divide(image.frame.translation, image.frame.scale) - 0.5

    def in_viewer(places: Array) -> Array:
        return np.asarray((places + start)[:, ::-1])

    where = positions(rows, image)
    centres = in_viewer(where.centres + 0.5)
    bounds = in_viewer(np.array([[0] * len(start), image.levels[0].shape]))
    if np.abs(bounds).max() > _LARGEST_EXACT:
        _warn(
            f"Neuroglancer stores positions as float32, which past {_LARGEST_EXACT:,} voxels is off by a voxel or more."
        )
    dimensions = _dimensions(image)
    properties = {"score": rows["score"], "voxels": rows["voxels"]}
    write_annotations(folder / "points", dimensions, bounds, [centres], properties)
    write_annotations(folder / "boxes", dimensions, bounds, [in_viewer(where.lo), in_viewer(where.hi)], properties)
    position = centres[rows["score"].argmax()] if len(centres) else bounds.mean(axis=0)
    state = {
        "dimensions": dimensions,
        "position": position.tolist(),
        "displayDimensions": image.spatial_axes[::-1],
        "crossSectionScale": 0.5,
        "showAxisLines": False,
        "layers": _layers(result, folder, url, rows[intensity]),
        "layout": "4panel" if len(image.spatial_axes) == 3 else "xy",
    }
    (folder / "state.json").write_text(json.dumps(state, indent=2))


def _layers(result: Result, folder: Path, url: str, intensities: Array) -> list[dict[str, Any]]:
    """The layers of the viewer state. `intensities` are those of the objects."""
    image = result.layout
    layers: list[dict[str, Any]] = []
    if source := _link_source(level_paths(image.location)[0], folder / "image", url):
        layer: dict[str, Any] = {"type": "image", "name": "image", "source": source}
        # Left to itself, the viewer spreads its contrast over the whole type, and most 16-bit images look black.
        brightest = np.nan_to_num(intensities, posinf=0).max(initial=0)
        if image.dtype.itemsize > 1 and brightest:
            layer["shaderControls"] = {"normalized": {"range": [0, image.dtype.type(brightest).item()]}}
        layers.append(layer)
    if source := _link_source(f"{result.folder}/{names.LABELS}", folder / "labels", url):
        layers.append({"type": "segmentation", "name": "labels", "source": source})
    visible = "boxes" if result.summary["stages"][-1]["boxes"] else "points"
    for name in ("points", "boxes"):
        layer = {"type": "annotation", "name": name, "source": f"precomputed://{url}/{name}"}
        layers.append(layer | {"annotationColor": OBJECT_COLOUR, "visible": name == visible})
    return layers


def _dimensions(image: Image) -> dict[str, Any]:
    """Each axis's scale and unit, with x first."""
    axes = zip(image.axes, image.frame.scale, image.frame.units, strict=True)
    return {axis: _in_si_units(axis, scale, unit) for axis, scale, unit in reversed(list(axes))}


def _in_si_units(axis: str, scale: float, unit: str | None) -> list[Any]:
    """A scale in seconds or metres with its symbol, or as it is if its unit is unknown."""
    if axis == "t" and unit in _SECONDS:
        return [float(f"{scale * _SECONDS[unit]:.12g}"), "s"]
    if axis != "t" and (microns := units.microns(unit)):
        return [float(f"{scale * microns * 1e-6:.12g}"), "m"]
    return [scale, ""]


def _link_source(location: str, link: Path, url: str) -> str | None:
    """The URL at which the viewer finds an image, or None if it cannot read that.

    A local image is linked into the folder, so that serving the folder exposes nothing else.
    """
    if location.startswith(_SCHEMES):
        return f"{location.rstrip('/')}/"
    if not any(Path(location, name).is_file() for name in _METADATA_FILES):
        _warn(
            f"The viewer state leaves out {location}, as it is not at hand as Zarr, N5 or precomputed. "
            "cascade-dask pyramid converts an image."
        )
        return None
    link.symlink_to(Path(location).resolve(), target_is_directory=True)
    return f"{url}/{link.name}/"


def _warn(text: str) -> None:
    warnings.warn(text, CascadeWarning, stacklevel=3)
