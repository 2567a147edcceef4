"""Reads run.json and summary.json, and refuses one that is damaged."""

from typing import Any

from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder

RUN_AGAIN = "Run it again with overwrite (--overwrite), or into a new folder."

# The keys that a summary must have, with their types.
_TOTALS: dict[str, Any] = {"format_version": int, "objects": int, "seconds": int | float}
_COHORT_KEYS = _TOTALS | {"images": list}
_RUN_KEYS = _TOTALS | {"stages": list, "audit": dict | None, "warnings": list, "recipe": dict, "image": dict}


def read_run(folder: Folder) -> dict[str, Any]:
    """The content of run.json. Its `identity` is what the run or the cohort is known by."""
    with wrap_errors(f"{folder} cannot be read"):
        run = folder.read_json(names.RUN)
    if run is None:
        raise InputError(f"{folder} holds no run")
    if not names.is_run_record(run) or not _is_identity(run["identity"]):
        raise InputError(
            f"{folder} holds no run: its {names.RUN} is damaged, or another program's. Restore it, or run again "
            "into a new folder."
        )
    if run["format_version"] > names.FORMAT_VERSION:
        raise InputError(f"{folder} has format {run['format_version']}, which needs a newer cascade-dask")
    return dict(run)


def _is_identity(identity: dict[str, Any]) -> bool:
    image = identity.get("image")
    return "cohort" in identity or (isinstance(image, dict) and "axes" in image and "region" in identity)


def read_summary(folder: Folder, is_cohort: bool = False) -> dict[str, Any] | None:
    """The content of summary.json, or None if the run is unfinished."""
    remedy = "Run the same command again to write it anew." if is_cohort else RUN_AGAIN
    with wrap_errors(f"{folder} cannot be read"):
        summary = folder.read_json(names.SUMMARY, remedy)
        if summary is None and names.SUMMARY not in folder.names():
            return None
    for key, kind in (_COHORT_KEYS if is_cohort else _RUN_KEYS).items():
        if not isinstance(summary, dict) or key not in summary or not isinstance(summary[key], kind):
            raise InputError(f"{folder}/{names.SUMMARY} is damaged: it lacks a valid {key!r}. {remedy}")
    return dict(summary)
