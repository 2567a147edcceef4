"""What Micro-Manager's stacks and NDTiff data sets say of their axes."""

import os
from typing import Any

from cascade_dask.errors import InputError
from cascade_dask.storage.location import Location

NDTIFF_INDEX = "NDTiff.index"

# Micro-Manager begins a new file just short of TIFF's limit of 4 GiB.
_FULL_FILE_BYTES = 2**32 - 2**27


def _summary(file: Any) -> dict[str, Any]:
    return dict((file.micromanager_metadata or {}).get("Summary") or {})


def _first_plane(file: Any) -> dict[str, Any]:
    return dict(file.pages.first.tags.valueof("MicroManagerMetadata") or {})


def require_complete(location: Location, file: Any, series: Any) -> None:
    """Refuse what tifffile reads when it cannot reach the index or the other files of an acquisition."""
    remedy = "Restore it" if location.is_local else "Copy the acquisition's whole folder to a disk"
    is_ndtiff = (file.micromanager_metadata or {}).get("MajorVersion", 0) >= 2
    if is_ndtiff and series.kind != "ndtiff":
        raise InputError(
            f"{location} is part of an NDTiff data set, and the {NDTIFF_INDEX} that says which plane is which "
            f"is not at hand. {remedy}."
        )
    if series.kind != "mmstack":
        return
    # A time series may well be stopped early, but one that ends with a full file goes on in the next.
    checked = {"Z": "Slices", "C": "Channels"}
    if file.filehandle.size > _FULL_FILE_BYTES and not series.is_multifile:
        checked["T"] = "Frames"
    extents = dict(zip(series.axes, series.shape, strict=True))
    for axis, name in checked.items():
        found = extents.get(axis, 1)
        planned = int(_summary(file).get(name, 1))
        if found < planned:
            raise InputError(
                f"{location} holds {found} of {planned} {name.lower()}: a file of the set is missing. {remedy}."
            )


def sizes_um(file: Any) -> dict[str, float]:
    """Micrometres along z, y and x. They are 0 where the microscope was not calibrated."""
    summary = _summary(file)
    pixel = float(summary.get("PixelSize_um") or _first_plane(file).get("PixelSizeUm") or 0)
    return {"z": abs(float(summary.get("z-step_um") or 0)), "y": pixel, "x": pixel}


def channel_names(file: Any, series: Any) -> tuple[str, ...]:
    if "C" not in series.axes and (name := _first_plane(file).get("Channel")):
        return (str(name),)
    if names := _indexed_names(file, series, "channel"):
        return tuple(names)
    return tuple(map(str, _summary(file).get("ChNames") or ()))


def position_names(file: Any, series: Any) -> list[str]:
    if names := _indexed_names(file, series, "position"):
        return names
    # Versions 1 and 2 of Micro-Manager use different keys.
    summary = _summary(file)
    positions = summary.get("StagePositions") or summary.get("InitialPositionList") or ()
    return [position.get("Label") or position.get("label") or "" for position in positions]


def _indexed_names(file: Any, series: Any, axis: str) -> list[str]:
    """The names along an axis of an NDTiff data set, which tifffile orders as the index first gives them."""
    if series.kind != "ndtiff":
        return []
    from tifffile import read_ndtiff_index

    entries = read_ndtiff_index(os.path.join(file.filehandle.dirname, NDTIFF_INDEX))
    values = (coordinates.get(axis) for coordinates, *_ in entries)
    return list(dict.fromkeys(value for value in values if isinstance(value, str)))
