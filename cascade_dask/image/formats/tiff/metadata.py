"""Pixel sizes and channel names, as each kind of TIFF states them."""

import re
from typing import Any
from xml.etree import ElementTree

import tifffile

from cascade_dask import units
from cascade_dask.errors import InputError
from cascade_dask.image.formats.tiff import micro_manager, ome

_COARSEST_SCANNER_UM = 50
"""Pixels that are larger than this are a setting for screens or printers: 300 dots per inch are 85 µm apart."""
_PRINTING_DPI = (600, 720, 800, 900, 1000, 1200)
"""Usual for printed figures, and fine enough to be taken for a scanner's."""
_UNIT_UM = {tifffile.RESUNIT.INCH: 25400, tifffile.RESUNIT.CENTIMETER: 1e4}


def philips_spacings(file: Any) -> list[list[float]]:
    """Micrometres between the rows and between the columns of each level.

    Those of the levels are rounded, so they give only the factors; the scan's own gives the size.
    """
    scan = ElementTree.fromstring(file.philips_metadata).find(
        ".//Attribute[@Name='PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE']/.."
    )
    if scan is None:
        raise InputError("the metadata of the Philips slide lists no level")
    levels = list(map(_millimetres, scan.iterfind(".//DataObject/Attribute[@Name='DICOM_PIXEL_SPACING']")))
    own = scan.find("Attribute[@Name='DICOM_PIXEL_SPACING']")
    finest = levels[0] if own is None else _millimetres(own)
    return [
        [1e3 * size * round(coarse / fine) for size, coarse, fine in zip(finest, level, levels[0], strict=True)]
        for level in levels
    ]


def _millimetres(element: ElementTree.Element) -> list[float]:
    return [float(number) for number in (element.text or "").replace('"', " ").split()]


def sizes_um(file: Any, series: Any, pixels: ElementTree.Element | None) -> dict[str, float]:
    """Micrometres along those of z, y and x that the file states. `pixels` is its OME description."""
    if pixels is not None:
        return ome.physical_sizes(pixels)
    if file.is_micromanager:
        return micro_manager.sizes_um(file)
    if file.is_philips:
        return dict(zip("yx", philips_spacings(file)[0], strict=True))
    if file.is_lsm:
        axes = [name for name in "ZYX" if name in series.axes]
        return {name.lower(): file.lsm_metadata[f"VoxelSize{name}"] * 1e6 for name in axes}
    if file.is_stk:
        return _stk_sizes(file.stk_metadata)
    if file.is_metaseries:
        return _metaseries_sizes(file.metaseries_metadata.get("PlaneInfo", {}))
    if mpp := re.search(r"\bMPP = (\d*[.,]?\d+)", series.keyframe.description):
        return dict.fromkeys("yx", float(mpp[1].replace(",", ".")))
    if sizes := _imagej_sizes(file.imagej_metadata or {}, series):
        return sizes
    return _resolution_sizes(series.keyframe)


def _stk_sizes(metadata: dict[str, Any]) -> dict[str, float]:
    unit = units.microns(metadata.get("CalibrationUnits"))
    if not unit or not metadata.get("SpatialCalibration"):
        return {}
    sizes = {name.lower(): float(metadata.get(f"{name}Calibration", 0)) * unit for name in "YX"}
    if metadata["NumberPlanes"] > 1:
        sizes["z"] = abs(float(metadata["ZDistance"][0])) * unit
    return sizes


def _metaseries_sizes(plane: dict[str, Any]) -> dict[str, float]:
    unit = units.microns(plane.get("spatial-calibration-units"))
    if not unit or not plane.get("spatial-calibration-state"):
        return {}
    return {name: float(plane.get(f"spatial-calibration-{name}", 0)) * unit for name in "yx"}


def _imagej_sizes(metadata: dict[str, Any], series: Any) -> dict[str, float]:
    per_x, per_y = series.keyframe.resolution
    if not (_imagej_unit(metadata, "x") and per_x and per_y):
        return {}
    lengths = {"y": 1 / per_y, "x": 1 / per_x}
    if "spacing" in metadata or set(series.axes) & set("ZI"):
        lengths["z"] = abs(metadata.get("spacing") or 1)  # ImageJ leaves out a spacing of 1.
    return {axis: length * unit for axis, length in lengths.items() if (unit := _imagej_unit(metadata, axis))}


def _imagej_unit(metadata: dict[str, Any], axis: str) -> float | None:
    """Micrometres in the unit of an axis, if it is a length. ImageJ names it only where it is not that of x."""
    name = str(metadata.get(f"{axis}unit", metadata.get("unit")))
    # ImageJ escapes what is not ASCII, such as the µ of µm.
    return units.microns(re.sub(r"\\u([0-9A-Fa-f]{4})", lambda code: chr(int(code[1], 16)), name))


def _resolution_sizes(page: Any) -> dict[str, float]:
    """The sizes from TIFF's own tags, unless they hold a setting for screens or printers."""
    per_x, per_y = page.resolution
    unit = _UNIT_UM.get(page.resolutionunit)
    # Bio-Formats writes a resolution of 1 µm where it knows none.
    if not unit or page.is_ome or min(per_x, per_y) <= unit / _COARSEST_SCANNER_UM:
        return {}
    if page.resolutionunit == tifffile.RESUNIT.INCH and round(per_x) in _PRINTING_DPI:
        return {}
    return {"y": unit / per_y, "x": unit / per_x}


def channel_names(file: Any, series: Any, pixels: ElementTree.Element | None) -> tuple[str, ...]:
    """The names of the channels, if the file has them. `pixels` is its OME description."""
    if pixels is not None:
        return ome.channel_names(pixels)
    if file.is_micromanager:
        return micro_manager.channel_names(file, series)
    if file.is_lsm:
        return tuple(file.lsm_metadata.get("ChannelColors", {}).get("ColorNames", ()))
    if file.is_qpi:
        return _qptiff_names([page.aspage().description for page in series])
    return ()


def _qptiff_names(descriptions: list[str]) -> tuple[str, ...]:
    """Each channel's marker, or else its dye. In a scan of several cycles, only the markers tell them apart."""
    pages = [ElementTree.fromstring(text) for text in descriptions if text.startswith("<")]
    for tag in ("Biomarker", "Name"):
        names = tuple((page.findtext(tag) or "").strip() for page in pages)
        if all(names) and (len(set(names)) == len(names) or tag == "Name"):
            return names
    return ()
