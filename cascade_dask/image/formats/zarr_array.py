"""One Zarr array: through tensorstore where it can, and else through zarr-python."""

import json
import re
from contextlib import suppress
from typing import Any

from cascade_dask.errors import InputError
from cascade_dask.image.formats.stored import StoredArray
from cascade_dask.image.formats.tensorstored import TensorStored, UnsupportedError
from cascade_dask.storage.location import Location


def open_array(location: Location, version: int) -> StoredArray:
    """The array at `location`, in `version` 2 or 3 of the format."""
    # tensorstore refuses some protocols, codecs and loose metadata that zarr-python reads.
    with suppress(UnsupportedError):
        return TensorStored.open(location, {"driver": "zarr3" if version == 3 else "zarr"})
    from cascade_dask.image.formats.zarr_python import ZarrStored

    name = "zarr.json" if version == 3 else ".zarray"
    metadata: dict[str, Any] | None = location.documents(name).get(name)
    if metadata is None:
        raise InputError(f"{location} is not a Zarr array: it has no {name}")
    if re.search("pickle", json.dumps([metadata.get(key) for key in ("codecs", "filters", "compressor")]), re.I):
        raise InputError(f"{location} holds pickles, which could run any code. Store it with a numeric codec.")
    return ZarrStored.open(location, name, metadata)
