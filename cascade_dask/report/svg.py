"""Pictures and SVG paths for the report's templates."""

import base64
import io

import numpy as np
from PIL import Image as Picture

from cascade_dask.image import Array
from cascade_dask.results.drawing.overview import Markers

_MOST_LOSSLESS_PIXELS = 2**16


def data_url(pixels: Array) -> str:
    """An RGB or RGBA picture as a URL. A large one is JPEG, which keeps the page small."""
    picture = Picture.fromarray(pixels)
    buffer = io.BytesIO()
    if picture.mode == "RGB" and picture.width * picture.height > _MOST_LOSSLESS_PIXELS:
        kind = "jpeg"
        picture.save(buffer, kind, quality=82)
    else:
        kind = "png"
        picture.save(buffer, kind, compress_level=2)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def rectangles(rows: Array) -> str:
    """A path of rectangles, from rows of x, y, width and height."""
    return "".join(f"M{x:.1f} {y:.1f}h{w:.1f}v{h:.1f}h{-w:.1f}z" for x, y, w, h in rows.tolist())


def rings(markers: Markers) -> list[tuple[float, float, float, int]]:
    """Each marker's x, y, radius and id, with few digits."""
    x, y, radius = (values.round(1).tolist() for values in (markers.x, markers.y, markers.radius))
    return list(zip(x, y, radius, markers.ids.tolist(), strict=True))


def dots(markers: Markers) -> str:
    """A path of lines without length, which round caps show as dots."""
    points = np.rint(np.column_stack([markers.x, markers.y])).astype(int)
    return "".join(f"M{x} {y}h0" for x, y in points.tolist())


def outline(mask: Array) -> str:
    """A path of the edges between a mask's pixels and the others, in pixels."""
    padded = np.zeros(np.add(mask.shape, 2), bool)
    padded[1:-1, 1:-1] = mask
    horizontal = [f"M{start} {y}H{stop}" for y, start, stop in _edges_between_rows(padded)]
    vertical = [f"M{x} {start}V{stop}" for x, start, stop in _edges_between_rows(padded.T)]
    return "".join(horizontal + vertical)


def _edges_between_rows(padded: Array) -> list[tuple[int, int, int]]:
    """The row, start and stop of each stretch in which a padded mask differs from its row above."""
    differs = padded[1:] != padded[:-1]
    rows, ends = np.nonzero(differs[:, 1:] != differs[:, :-1])
    return list(zip(rows[::2].tolist(), ends[::2].tolist(), ends[1::2].tolist(), strict=True))
