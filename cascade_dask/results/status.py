"""`status`: how far the run in a folder has come."""

import os
import time
from collections.abc import Mapping
from typing import Any

from cascade_dask.errors import wrap_errors
from cascade_dask.results.records import read_run, read_summary
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder

BEAT_S = 5.0
"""How often a live run writes its status."""
_LOST_AFTER_S = 12 * BEAT_S


def status(path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return how far a run has come. It works from any machine that can read the run's folder.

    Parameters
    ----------
    path : str or path
        The output folder of a run or a cohort, local or a URL.
    storage_options : dict, optional
        Options for a URL, such as `endpoint_url`.

    Returns
    -------
    dict
        `state` is "running", "finished", "failed", "stopped", or "lost" if the run went silent. A finished run has
        `objects` and `seconds`. Any other has its `step`, `done` of `total`, a `note` such as the time left, and any
        `error`. One that `until` stopped has `stopped_before`, the next stage. A cohort has the status of its
        `current` image too.
    """
    folder = Folder.of(path, storage_options)
    with wrap_errors(f"{folder} cannot be read"):
        return _status(folder)


def _status(folder: Folder) -> dict[str, Any]:
    is_cohort = "cohort" in read_run(folder)["identity"]
    if summary := read_summary(folder, is_cohort):
        return {"state": "finished", "objects": summary["objects"], "seconds": summary["seconds"]}
    found: dict[str, Any] = folder.read_json(names.STATUS) or {"state": "lost", "step": "starting", "time": 0}
    found["silent_seconds"] = round(time.time() - found.pop("time"), 1)
    if found["state"] == "running" and found["silent_seconds"] > _LOST_AFTER_S:
        found["state"] = "lost"
    if found["state"] == "stopped" and (stop := folder.read_json(names.STOP)):
        found["stopped_before"] = stop["stage"]
    if found["state"] == "running" and found.get("unit") == "images":
        current = folder.inside(f"{names.IMAGES}/{found['note']}")
        found["current"] = _status(current) if current.read_json(names.RUN) else None
    return found
