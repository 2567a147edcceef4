"""BigDataViewer's HDF5 files, and the XML that describes their views. Its vectors are x, y, z."""

import os
import re
from collections import defaultdict
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from cascade_dask import units
from cascade_dask.errors import InputError
from cascade_dask.geometry import Shape
from cascade_dask.image.formats.hdf5.arrays import Datasets, chunks_of
from cascade_dask.image.formats.hdf5.files import Hdf5Files
from cascade_dask.image.formats.stored_image import (
    MissingPlanes,
    Series,
    StoredImage,
    StoredLevel,
    pick_series,
    well_formed,
)
from cascade_dask.storage.location import Location

_CELLS = re.compile(r"/?t\d{5,}/(s\d{2,})/\d+/cells")
_LOADER = "SequenceDescription/ImageLoader"


class _Setup(NamedTuple):
    """One channel of one tile, angle and illumination."""

    number: int
    name: str = ""
    channel: str = ""
    voxel_um: tuple[float, ...] | None = None
    field: Any = None
    """What the channels of one image share: the other attributes, the size and the place in the world."""

    @property
    def group(self) -> str:
        return f"s{self.number:02d}"


class _Xml(NamedTuple):
    """The XML file that describes a data set."""

    location: Location
    root: ElementTree.Element


def is_big_data_viewer(file: Any) -> bool:
    setups = _setup_numbers(file)
    return bool(_time_points(file) and setups) and "resolutions" in file[_Setup(setups[0]).group]


def _time_points(file: Any) -> list[int]:
    return sorted(int(name[1:]) for name in file if re.fullmatch(r"t\d{5,}", name))


def _setup_numbers(file: Any) -> list[int]:
    return sorted(int(name[1:]) for name in file if re.fullmatch(r"s\d{2,}", name))


def meant_dtype(file: Any, path: str, stored: np.dtype[Any]) -> np.dtype[Any]:
    """The type of the dataset at `path`. BigDataViewer keeps uint16 in int16, unless the setup names its type."""
    cells = _CELLS.fullmatch(path)
    if not cells or cells[1] not in file or stored.kind != "i":
        return stored
    stated = file[cells[1]].attrs.get("dataType", "uint16" if stored.itemsize == 2 else "")
    name = stated.decode() if isinstance(stated, bytes) else str(stated)
    return np.dtype(f"{stored.byteorder}u{stored.itemsize}") if name.startswith("uint") else stored


def open_xml(location: Location, root: ElementTree.Element, series: Series) -> StoredImage:
    """The data set that the XML file at `location` describes."""
    with well_formed(location), Hdf5Files() as files:
        loader = root.findall(_LOADER)[0].attrib["format"]
        if loader != "bdv.hdf5":
            raise InputError(
                f"{location} is a BigDataViewer data set stored as {loader}, but only its HDF5 can be read through "
                "the XML. Give the image's own path, such as dataset.n5/setup0/timepoint0."
            )
        data = _data_of(location, root)
        try:
            files.root(data)
        except FileNotFoundError:
            raise InputError(f"{location} keeps its voxels in {data}, which is missing. Restore it.") from None
        return _views(location, files, data, _Xml(location, root), series)


def open_views(location: Location, files: Hdf5Files, series: Series) -> StoredImage:
    """The HDF5 file, described by the XML of the same name if that is beside it."""
    xml = location.beside(f"{os.path.splitext(os.path.basename(str(location)))[0]}.xml")
    try:
        content = xml.content()
    except PermissionError:  # How a bucket that cannot be listed says that there is none.
        content = None
    with well_formed(xml):
        root = ElementTree.fromstring(content) if content and b"bdv.hdf5" in content else None
        if root is None or str(_data_of(xml, root)) != str(location):
            return _views(location, files, location, None, series)
        return _views(location, files, location, _Xml(xml, root), series)


def _data_of(xml: Location, root: ElementTree.Element) -> Location:
    """The HDF5 file that an XML file names."""
    base = root.findtext("BasePath") or "."
    name = root.findall(f"{_LOADER}/hdf5")[0].text or ""
    return xml.beside(os.path.join(base.strip(), name.strip()))


def _setups(root: ElementTree.Element) -> list[_Setup]:
    channels = {
        channel.findtext("id"): channel.findtext("name") or ""
        for channel in root.iterfind("SequenceDescription/ViewSetups/Attributes[@name='channel']/*")
    }
    places: dict[int, list[list[str]]] = defaultdict(list)
    for view in root.iterfind("ViewRegistrations/ViewRegistration"):
        places[int(view.attrib["setup"])] += [(affine.text or "").split() for affine in view.iter("affine")]
    setups = []
    for setup in root.iterfind("SequenceDescription/ViewSetups/ViewSetup"):
        number = int(setup.findtext("id") or "")
        unit = units.microns(setup.findtext("voxelSize/unit"))
        sizes = (setup.findtext("voxelSize/size") or "").split()
        voxel_um = tuple(float(size) * unit for size in sizes[::-1]) if unit and len(sizes) == 3 else None
        others = [setup.findtext(f"attributes/{name}") for name in ("tile", "angle", "illumination")]
        field = repr((others, setup.findtext("size"), voxel_um, places[number]))
        channel_id = setup.findtext("attributes/channel") or ""
        channel = channels.get(channel_id) or channel_id
        setups.append(_Setup(number, setup.findtext("name") or "", channel, voxel_um, field))
    return setups


def _images(files: Hdf5Files, data: Location, setups: list[_Setup]) -> list[list[_Setup]]:
    """The setups in groups that differ only in their channel."""
    file = files.root(data).node
    fields = defaultdict(list)
    for setup in setups:
        fields[setup.field, file[f"{setup.group}/resolutions"][()].tobytes()].append(setup)
    images = []
    for alike in fields.values():
        are_channels = len({setup.channel for setup in alike} - {""}) == len(alike)
        images += [alike] if are_channels else [[setup] for setup in alike]
    return images


def _views(location: Location, files: Hdf5Files, data: Location, xml: _Xml | None, series: Series) -> StoredImage:
    """One image of the HDF5 file `data`, with its views as time points and channels. `location` is what was opened."""
    file = files.root(data).node
    times = _time_points(file)
    setups = list(map(_Setup, _setup_numbers(file)))
    if xml:
        setups = _setups(xml.root)
        if listed := {int(view.attrib["timepoint"]) for view in xml.root.iterfind("ViewRegistrations/*")}:
            times = sorted(listed)
    images = _images(files, data, setups)
    image = images[pick_series(location, [first.name or first.group for first, *_ in images], series)]
    views = {(t, c): f"t{time:05d}/{setup.group}" for t, time in enumerate(times) for c, setup in enumerate(image)}
    present = {index: path for index, path in views.items() if files.find(data, f"{path}/0/cells")}
    if not present:
        raise InputError(f"{data} holds no view of {image[0].group}. Export the data set again.")
    voxel_um = image[0].voxel_um
    levels = []
    for level, factors in enumerate(file[f"{image[0].group}/resolutions"][()]):
        paths: dict[Shape, str] = {index: f"{path}/{level}/cells" for index, path in present.items()}
        array = _level(files, data, (len(times), len(image)), paths)
        scale = np.multiply(voxel_um or 1.0, factors[::-1])
        levels.append(StoredLevel(array, (1.0, 1.0, *scale.tolist())))
    absent = [index for index in views if index not in present]
    return StoredImage(
        str(location),
        levels,
        "tczyx",
        (None, None, *["micrometer"] * 3) if voxel_um else None,
        tuple(setup.channel for setup in image) if len(image) > 1 else (),
        paths=(*files.paths, str(xml.location)) if xml else files.paths,
        missing=MissingPlanes(absent, "The data set lacks those views. Export it again") if absent else None,
    )


def _level(files: Hdf5Files, data: Location, counts: tuple[int, int], paths: dict[Shape, str]) -> Datasets:
    """One level of all the views. `counts` are those of the time points and of the channels."""
    first_path, *others = paths.values()
    first = files.dataset(data, first_path).node
    for path in others:
        if (shape := files.dataset(data, path).node.shape) != first.shape:
            raise InputError(
                f"{path} of {data} has shape {shape}, but {first_path} has {first.shape}. "
                "Give the path of one as series (--series)."
            )
    dtype = meant_dtype(files.root(data).node, first_path, first.dtype)
    return Datasets((*counts, *first.shape), dtype, (1, 1, *chunks_of(first.shape, first.chunks)), 0, data, paths)
