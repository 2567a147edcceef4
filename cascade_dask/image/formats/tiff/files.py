"""Opens a TIFF with tifffile, and finds the damage that tifffile passes over."""

from dataclasses import dataclass
from typing import Any

import tifffile

from cascade_dask.errors import InputError
from cascade_dask.storage.location import Location


@dataclass(frozen=True)
class TiffSource:
    """A TIFF file and how tifffile is to group its pages, so that every process finds the same series."""

    location: Location
    omexml: str | None = None
    """OME metadata from a companion file."""
    ignored: tuple[str, ...] = ()
    """The kinds of metadata to pass over, as tifffile names them."""

    def open(self) -> Any:
        flags: dict[str, Any] = {f"is_{kind}": False for kind in self.ignored}
        if self.location.suffix == ".ndpi":  # Only the name tells that its offsets have 64 bits.
            flags["is_ndpi"] = True
        file = self.location.url if self.location.is_local else self.location.open()
        return tifffile.TiffFile(file, omexml=self.omexml, **flags)

    def file_of(self, page: Any) -> Location:
        """The file that holds a page, which in a set of files need not be this one."""
        return Location(page.parent.filehandle.path, {}) if self.location.is_local else self.location


def is_missing(page: Any) -> bool:
    """Whether a series lists a page that its files do not hold. tifffile would read it as zeros."""
    return page is None or not (page.offset or any(page.dataoffsets))


def require_whole(location: Location, file: Any, series: Any, kind: type[Exception] = InputError) -> None:
    """Refuse a file that was cut short. tifffile only logs a broken chain of pages, and returns those it reached."""
    file_bytes = series.keyframe.parent.filehandle.size
    voxels_fit = series.dataoffset is None or series.dataoffset + series.nbytes <= file_bytes
    # The last page points to no other. A series that lists its first page only is judged by its voxels alone.
    file.filehandle.seek(file.pages.next_page_offset)
    chain_ends = series.is_truncated or file.filehandle.read(file.tiff.offsetsize) == bytes(file.tiff.offsetsize)
    # ImageJ's count of planes. In a file of a set, it may count those of all the files.
    stated_planes = 0 if series.kind in ("ome", "mmstack") else (file.imagej_metadata or {}).get("images", 0)
    has_stated_planes = stated_planes * series.keyframe.size <= series.size
    if not (voxels_fit and chain_ends and has_stated_planes):
        raise kind(
            f"{location} is truncated or damaged: some of its planes lie past the end of the file. Copy it again."
        )
