"""Opens an image with the first credentials that its server accepts."""

from collections.abc import Callable

from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.image.formats.stored_image import StoredImage
from cascade_dask.storage.location import Location


def open_with_login(location: Location, open_at: Callable[[Location], StoredImage]) -> StoredImage:
    """What `open_at` gives with the first credentials that work. It keeps them, so workers do not search again."""
    with wrap_errors(f"{location} cannot be opened"):
        for attempt in location.logins():
            try:
                return open_at(attempt)
            except PermissionError as error:
                if location.is_local:
                    raise
                refusal = error
    raise InputError(
        f"{location} cannot be opened: {refusal}. "
        "Check the address, or give credentials in storage_options (--storage)."
    )
