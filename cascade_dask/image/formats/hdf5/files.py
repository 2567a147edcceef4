"""Opens HDF5 files beside whoever else has them open, and finds the other files that their data lies in."""

import os
import threading
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import h5py

from cascade_dask.errors import InputError
from cascade_dask.storage.location import Location

# HDF5's own limit, H5L_NUM_LINKS, which ends a loop of links.
_MOST_LINKS = 16


class Hdf5Item(NamedTuple):
    """A group or dataset, with the location of the file that it lies in, and the stream that h5py reads it from."""

    node: Any
    location: Location
    stream: Any


class Hdf5Files(ExitStack):
    """Opens HDF5 files, and keeps them open until it is closed.

    HDF5 is given Python's file objects and not paths. It would share a path with the user's own h5py, and then refuse
    whichever of the two came second for locking it differently. So links to other files are followed here.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.Lock()
        self.roots: dict[str, Hdf5Item] = {}
        self._paths: list[str] = []

    @property
    def paths(self) -> tuple[str, ...]:
        """Every file that has been opened, or that a dataset is made of, in order."""
        return tuple(dict.fromkeys(self._paths))

    def root(self, location: Location) -> Hdf5Item:
        """The root group of a file."""
        if location.url not in self.roots:
            if location.is_local:
                _flush(location.url)
            stream = self.enter_context(open(location.url, "rb", buffering=0) if location.is_local else location.open())  # noqa: SIM115
            file = self.enter_context(h5py.File(stream, "r", locking=False, rdcc_nbytes=0))
            self.roots[location.url] = Hdf5Item(file, location, stream)
            self._paths.append(str(location))
        return self.roots[location.url]

    def find(self, location: Location, path: str, links: int = _MOST_LINKS) -> Hdf5Item | None:
        """The item at `path` of a file, if there is one. `links` is how many more links may be followed."""
        at = self.root(location)
        for name in filter(None, path.split("/")):
            link = at.node.get(name, getlink=True) if isinstance(at.node, h5py.Group) else None
            if isinstance(link, h5py.HardLink):
                at = at._replace(node=at.node[name])
            elif link is not None and links and (target := self._follow(at, link, links - 1)):
                at = target
            else:
                return None
        return at

    def _follow(self, group: Hdf5Item, link: Any, links: int) -> Hdf5Item | None:
        if isinstance(link, h5py.SoftLink):
            path = link.path if link.path.startswith("/") else f"{group.node.name}/{link.path}"
            return self.find(group.location, path, links)
        try:
            return self.find(_named_by(group.location, link.filename), link.path, links)
        except FileNotFoundError:
            raise InputError(
                f"{group.location} links to {link.filename}, which is not at hand. Put it beside that file."
            ) from None

    def dataset(self, location: Location, path: str) -> Hdf5Item:
        """A dataset, ready to be read. Refuses one whose parts are missing, which HDF5 reads as its fill value."""
        found = self.find(location, path)
        if found is None or not isinstance(found.node, h5py.Dataset):
            raise InputError(f"{location} has no dataset {path}")
        parts = self._parts(found)
        self._paths += [part.url for part in parts]
        if not found.node.is_virtual:
            return found
        # Only HDF5 itself can gather a virtual dataset, and it opens all the files with one way of locking.
        files = [found.location.url, *(part.url for part in parts if h5py.is_hdf5(part.url))]
        locking = None if all(map(_can_lock, files)) else False
        return found._replace(node=self.enter_context(h5py.File(files[0], "r", locking=locking))[found.node.name])

    def _parts(self, found: Hdf5Item, links: int = _MOST_LINKS) -> list[Location]:
        """The files that a virtual dataset, or one of external raw data, is made of."""
        dataset, location, _ = found
        if not (dataset.is_virtual or dataset.external):
            return []
        whole = f"{dataset.name} of {location}"
        if not location.is_local:
            raise InputError(f"{whole} is made of other files, which are read only from a disk. Copy them all to one.")
        parts = []
        for name, offset, size in dataset.external or ():
            # HDF5 looks for these from the working folder, which workers need not share.
            if not os.path.isabs(name):
                raise InputError(f"{whole} lies in the raw file {name}, whose folder is not stated. Copy it into HDF5.")
            if not os.path.isfile(name) or os.path.getsize(name) < offset + min(size, dataset.nbytes):
                raise InputError(f"{whole} lies in the raw file {name}, which is missing or truncated. Restore it.")
            parts.append(Location(name, {}))
        sources = dataset.virtual_sources() if dataset.is_virtual else ()
        for name, path in dict.fromkeys((source.file_name, source.dset_name) for source in sources):
            file = location if name == "." else _named_by(location, name)
            with Hdf5Files() as files:  # There may be more of them than can be open at once.
                part = files.find(file, path) if links and os.path.isfile(file.url) else None
                if part is None:
                    raise InputError(f"{whole} is a virtual dataset, and {path} in its part {name} is not at hand")
                parts += [*(root.location for root in files.roots.values()), *files._parts(part, links - 1)]
        return parts


def _named_by(location: Location, name: str) -> Location:
    """The file that another one names. Like HDF5, look beside that one if an absolute path leads nowhere."""
    if os.path.isabs(name) and not (location.is_local and os.path.exists(name)):
        name = os.path.basename(name)
    return location.beside(name)


def _can_lock(path: str) -> bool:
    try:
        h5py.File(path, "r").close()
    except OSError:
        return False
    return True


def _flush(path: str) -> None:
    """Bring the file up to date if this process is writing to it."""
    for handle in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET):
        with suppress(OSError, ValueError):  # A file in memory has no path, and another thread may close its own.
            if os.path.samefile(h5py.h5f.get_name(handle), path):
                h5py.h5f.flush(handle)
