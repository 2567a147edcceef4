"""A finished run whose input files have been written to since. A few blocks cannot show that it still holds."""

from collections.abc import Callable

import numpy as np

from cascade_dask.errors import InputError
from cascade_dask.results import names
from cascade_dask.results.claim import Claim
from cascade_dask.results.folder import Folder
from cascade_dask.results.result import Result

LONGEST_REPEAT_S = 60


def recheck(held: Claim, stamp: str, repeat: Callable[[Folder], Result]) -> None:
    """A short run is repeated aside, since a script may have written the same image again. A long one is refused."""
    folder = held.folder
    if held.is_new or folder.read_json(names.SUMMARY) is None:
        return
    saved, before = folder.read_json(names.WITNESSES), Result(folder)
    if saved.get("stamp", stamp) == stamp:
        return
    remedy = "Give a new folder, or overwrite (--overwrite) to replace it."
    if before.summary["seconds"] > LONGEST_REPEAT_S:
        raise InputError(f"{folder} holds a finished run, but its input has been written to since. {remedy}")
    aside = held.journal.path("repeat")
    try:
        old, new = (result.objects.to_numpy(float) for result in (before, repeat(folder.inside(aside))))
    finally:
        folder.remove(aside)
    if old.shape != new.shape or not np.allclose(old, new, rtol=1e-4, equal_nan=True):
        raise InputError(
            f"{folder} holds another run: the image's voxels have changed, and give {len(new):,} objects where it "
            f"has {len(old):,}. {remedy}"
        )
    folder.write_json(names.WITNESSES, saved | {"stamp": stamp})
