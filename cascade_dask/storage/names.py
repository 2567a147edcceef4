"""The files of a run's folder."""

import re
from typing import Any

from cascade_dask.storage.contents import ZARR, Contents

FORMAT_VERSION = 1

RUN = "run.json"
LOCK = ".lock"
SUMMARY = "summary.json"
REPORT = "report.html"
LABELS = "labels.ome.zarr"
OBJECTS = "objects.parquet"
AUDIT = "audit.parquet"
COVERAGE = "coverage.npz"
CALIBRATION = "calibration.json"
CHECKSUMS = "checksums"
IMAGES = "images"
IMAGES_TABLE = "images.csv"
MASKS = "masks"
JOURNAL = "journal"
STOP = f"{JOURNAL}/stop.json"
STATUS = f"{JOURNAL}/status.json"
WITNESSES = "witnesses.json"

PRODUCTS = (SUMMARY, REPORT, LABELS, OBJECTS, AUDIT, COVERAGE, CALIBRATION, MASKS, WITNESSES, CHECKSUMS, JOURNAL)
"""All that `overwrite` removes, in order. Of a folder, only the run's own files go."""

RESERVED = (RUN, LOCK, IMAGES_TABLE, *PRODUCTS)
"""Where no other command's output may go."""

TABLE_PART = r"part-\d+\.parquet"

REPORT_MARK = rb"""<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:;"""
"""A line near the start of every report."""

RUN_FILES = Contents(
    *map(re.escape, (RUN, SUMMARY, REPORT, COVERAGE, CALIBRATION, WITNESSES, STOP, STATUS)),
    rf"{re.escape(LABELS)}/{ZARR}",
    rf"{MASKS}/(stage-\d+\.ome\.zarr/{ZARR})?",
    rf"({re.escape(OBJECTS)}|{re.escape(AUDIT)})/({TABLE_PART})?",
    rf"{CHECKSUMS}/(stamp\.json|part-[\w-]+\.npz)?",
    # A run's id, and under it a folder for each stage, merge and table.
    rf"{JOURNAL}/([0-9a-f]{{12}}/([\w-]+(\.parquet)?/)*([\w.-]+\.(npz|json|parquet))?)?",
)
"""All that a run on one image writes in its folder."""

COHORT_FILES = Contents(RUN_FILES.pattern, re.escape(IMAGES_TABLE), rf"{IMAGES}/([^/]+/({RUN_FILES.pattern})?)?")


def mask(stage: int) -> str:
    """The name of the image that shows which blocks a stage examined."""
    return f"{MASKS}/stage-{stage}.ome.zarr"


def is_run_record(content: Any) -> bool:
    """Whether this is the content of a run's or a cohort's run.json."""
    types = {"format_version": int, "run": str, "attempt": str, "identity": dict}
    return isinstance(content, dict) and all(isinstance(content.get(key), kind) for key, kind in types.items())
