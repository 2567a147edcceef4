"""Picks the format of a path or URL, from those registered by a script, those built in, and those installed."""

import functools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cascade_dask.errors import InputError, cause, wrap_errors
from cascade_dask.image.formats import arrays, unreadable
from cascade_dask.image.formats.built_in import BUILT_IN, PLANES, split_hdf5_path
from cascade_dask.image.formats.logins import open_with_login
from cascade_dask.image.formats.planes import plane_names
from cascade_dask.image.formats.protocol import SIGNATURE_BYTES, Format, OpenRequest
from cascade_dask.image.formats.stored_image import Series, StoredImage
from cascade_dask.storage.location import Location

ENTRY_POINTS = "cascade_dask.formats"

_LISTED_NAMES = 20

_logger = logging.getLogger(__name__)
_registered: dict[str, Format] = {}


def register_format(format: Format) -> None:
    """Add a format for the rest of this process, and for the workers of its runs.

    Parameters
    ----------
    format : Format
        It is tried before the built-in and the installed formats. It replaces a registered one of the same name.
    """
    if not isinstance(format, Format):
        raise InputError(f"the format is a {type(format).__name__}, but must be a cascade_dask.formats.Format")
    _registered[format.name] = format


def registered_formats() -> tuple[Format, ...]:
    """The formats that `register_format` has added in this process."""
    return tuple(_registered.values())


@functools.cache
def installed_formats() -> tuple[Format, ...]:
    """The formats that installed packages name in their entry points."""
    from importlib.metadata import entry_points

    formats = []
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        problem = f"the installed format {entry.name} ({entry.value}) cannot be loaded"
        try:
            format = entry.load()
        except Exception as error:
            # To pass over it would leave its files to a reader that may take their previews for the image.
            raise InputError(f"{problem}: {cause(error)}. Repair or uninstall its package.") from None
        if not isinstance(format, Format):
            raise InputError(f"{problem}: it is a {type(format).__name__}, but must be a cascade_dask.formats.Format")
        formats.append(format)
    return tuple(formats)


def open_stored(
    source: Any, series: Series, storage_options: dict[str, Any], marked: bool, registered: Sequence[Format]
) -> StoredImage:
    """The image at a path or URL, or in an array, as it is stored. If `marked`, a palette's indices are read."""
    if not isinstance(source, str | os.PathLike):
        return arrays.in_memory(source)
    path, series = split_hdf5_path(os.fspath(source), series)
    if "://" in path:
        scheme = path.partition("://")[0]
        services = (format for format in _readable(registered) if scheme in format.schemes)
        with wrap_errors(f"{path} cannot be opened"):
            if image := _open_first(services, OpenRequest(Location(path, storage_options), series, marked)):
                return image
    return open_with_login(
        Location.of(path, storage_options),
        lambda location: _open_file_or_folder(OpenRequest(location, series, marked), registered),
    )


def _readable(registered: Sequence[Format]) -> Iterator[Format]:
    """The formats in the order that they are tried. Looking for installed ones is slow, so it is put off."""
    yield from registered
    yield from BUILT_IN
    yield from installed_formats()


def _open_file_or_folder(request: OpenRequest, registered: Sequence[Format]) -> StoredImage:
    """Recognise the format by the suffix, or else by what the folder holds, or else by the file's first bytes."""
    location = request.location
    is_local_folder = location.is_local and os.path.isdir(location.url)
    unreadable.refuse_parts(location)
    if not is_local_folder:
        named = (format for format in _readable(registered) if format.matches_name(str(location)))
        if image := _open_first(named, request):
            return image
        unreadable.refuse_by_name(location)
    # A server does not tell a folder from a file.
    if (is_local_folder or not location.is_local) and (image := _open_folder(request, registered)):
        return image
    if not is_local_folder and (image := _open_by_content(request, registered)):
        return image
    raise InputError(f"{location} is not an image that can be read. It must be one of: {_names(registered)}")


def _open_folder(request: OpenRequest, registered: Sequence[Format]) -> StoredImage | None:
    """The image in a folder. None if nothing is listed there, so that it may be a file."""
    matching = (format for format in _readable(registered) if format.matches_folder(request))
    if image := _open_first(matching, request):
        return image
    may_be_planes = PLANES.matches_folder(request) and not _holds_previews(request.names, registered)
    if may_be_planes and (image := _open_first([PLANES], request)):
        return image
    if request.names:
        more = ", …" if len(request.names) > _LISTED_NAMES else ""
        raise InputError(
            f"{request.location} is not an image, but holds {', '.join(request.names[:_LISTED_NAMES])}{more}. "
            f"Give the path of one of: {_names(registered)}"
        )
    if request.refusal:
        raise request.refusal
    return None


def _holds_previews(names: list[str], registered: Sequence[Format]) -> bool:
    """Whether a folder holds a file of an added format, and so few pictures that they are only its previews."""
    pictures = plane_names(names)
    if len(pictures) > unreadable.MOST_PREVIEWS:
        return False
    others = [name for name in names if name not in pictures]
    return any(format.matches_name(name) for format in (*registered, *installed_formats()) for name in others)


def _open_by_content(request: OpenRequest, registered: Sequence[Format]) -> StoredImage | None:
    try:
        start, _ = request.location.read_range(0, SIGNATURE_BYTES)
    except (FileNotFoundError, InputError):
        raise InputError(f"{request.location} does not exist, or is not one of: {_names(registered)}") from None
    # The built-in formats come last here, since files of other formats, such as DICOM, can begin as a TIFF does.
    formats = (*registered, *installed_formats(), *unreadable.FORMATS, *BUILT_IN)
    return _open_first((format for format in formats if format.matches_content(start)), request)


def _open_first(formats: Iterable[Format], request: OpenRequest) -> StoredImage | None:
    """The image that the first of `formats` to accept the request gives."""
    for format in formats:
        image = format.open(request)
        if image is None:
            continue
        if not isinstance(image, StoredImage):
            raise InputError(f"the format {format.name} gave a {type(image).__name__}, but must give a StoredImage")
        if not format.has_series:
            request.pick_series([""])
        _logger.debug("opened %s as %s", request.location, format.name)
        return image
    return None


def _names(registered: Sequence[Format]) -> str:
    return f"{', '.join(format.name for format in _readable(registered))}, or {PLANES.name}"
