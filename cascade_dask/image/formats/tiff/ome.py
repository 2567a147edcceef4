"""OME-XML: the files of an OME-TIFF, and what it says of an image."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from cascade_dask import units
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image.formats.tiff.files import TiffSource
from cascade_dask.storage.location import Location

_BYTE_ORDERS = (b"II", b"MM")


@dataclass(frozen=True)
class OmeMetadata:
    """The OME-XML in `location`, which is a TIFF or a companion file."""

    location: Location
    root: ElementTree.Element
    is_companion: bool

    @classmethod
    def parse(cls, location: Location, xml: str | bytes, is_companion: bool = False) -> OmeMetadata:
        with wrap_errors(f"the OME metadata in {location} is damaged, so export the image again"):
            return cls(location, ElementTree.fromstring(xml), is_companion)

    @classmethod
    def read(cls, location: Location) -> OmeMetadata:
        start, _ = location.read_range(0, 2)
        if start not in _BYTE_ORDERS:
            return cls.parse(location, location.content() or b"", is_companion=True)
        with TiffSource(location).open() as file:
            return cls.parse(location, file.ome_metadata or "")

    @property
    def deferred_to(self) -> Location | None:
        """The file that has the metadata, if this one only points there."""
        pointer = self.root.find("{*}BinaryOnly")
        return None if pointer is None else self.location.beside(pointer.attrib["MetadataFile"])

    def followed(self) -> OmeMetadata | None:
        """The whole metadata, from wherever it lies. None if that file is absent."""
        if (elsewhere := self.deferred_to) is None:
            return self
        try:
            return OmeMetadata.read(elsewhere)
        except FileNotFoundError:
            return None

    @property
    def member_names(self) -> list[str]:
        """The files that hold planes, relative to `location`, in the order that they are listed."""
        names = (uuid.get("FileName") for uuid in self.root.iterfind("{*}Image/{*}Pixels/{*}TiffData/{*}UUID"))
        return list(dict.fromkeys(filter(None, names)))

    @property
    def members(self) -> list[Location]:
        return [self.location.beside(name) for name in self.member_names]

    @property
    def is_one_z_stack(self) -> bool:
        """Whether there is one image, with a file for each z and nothing else, listed from first to last."""
        images = self.root.findall("{*}Image/{*}Pixels")
        depths = [int(data.get("FirstZ", 0)) for pixels in images for data in pixels.iterfind("{*}TiffData")]
        count = len(self.member_names)
        return len(images) == 1 and int(images[0].attrib["SizeZ"]) == count and depths == list(range(count))

    def source(self) -> TiffSource:
        """The TIFF from which tifffile finds every plane."""
        if not self.is_companion:
            return TiffSource(self.location)
        if not (members := self.members):
            raise InputError(f"{self.location} is OME metadata that names no TIFF file. Give the image's own path.")
        if not self.location.is_local:
            raise InputError(
                f"{self.location} describes an OME-TIFF in several files, which are read only from a disk. "
                "Copy their folder to one, or give the folder's address."
            )
        if not (first := next((member for member in members if os.path.isfile(member.url)), None)):
            raise InputError(f"{self.location} describes {members[0]}, which is missing. Restore it.")
        # tifffile looks for the files from the folder of the one that it has open.
        root = ElementTree.fromstring(ElementTree.tostring(self.root))
        for uuid in root.iterfind(".//{*}UUID[@FileName]"):
            member = self.location.beside(uuid.attrib["FileName"])
            uuid.set("FileName", os.path.relpath(member.url, os.path.dirname(first.url)))
        return TiffSource(first, ElementTree.tostring(root, "unicode"), ignored=("shaped",))

    def pixels(self, index: int, series: Any) -> ElementTree.Element | None:
        """The description of one of tifffile's `series`, which leave out the images that have no plane."""
        images = self.root.findall("{*}Image")
        if len(images) != len(series):
            images = [image for image in images if image.get("Name") == series[index].name]
            return images[0].find("{*}Pixels") if len(images) == 1 else None
        return images[index].find("{*}Pixels")

    def pixels_in(self, name: str) -> ElementTree.Element | None:
        """The description of the image that has a plane in the file `name`."""
        images = self.root.findall("{*}Image/{*}Pixels")
        if len(images) > 1:
            images = [
                pixels
                for pixels in images
                if any(uuid.get("FileName") == name for uuid in pixels.iterfind("{*}TiffData/{*}UUID"))
            ]
        return images[0] if images else None


def physical_sizes(pixels: ElementTree.Element) -> dict[str, float]:
    """Micrometres along each axis that `pixels` gives a size for, in a unit of length."""
    sizes = {}
    for axis in "ZYX":
        size = pixels.get(f"PhysicalSize{axis}")
        unit = units.microns(pixels.get(f"PhysicalSize{axis}Unit", "um"))
        if size and unit:
            sizes[axis.lower()] = float(size) * unit
    return sizes


def channel_names(pixels: ElementTree.Element) -> tuple[str, ...]:
    return tuple(channel.get("Name") or str(index) for index, channel in enumerate(pixels.findall("{*}Channel")))
