"""The files of an output folder."""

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
IMAGES = "images"
IMAGES_TABLE = "images.csv"
MASKS = "masks"
JOURNAL = "journal"
STOP = f"{JOURNAL}/stop.json"
STATUS = f"{JOURNAL}/status.json"
WITNESSES = "witnesses.json"
CHECKSUMS = "checksums"

PRODUCTS = (SUMMARY, REPORT, LABELS, OBJECTS, AUDIT, COVERAGE, CALIBRATION, MASKS, WITNESSES, CHECKSUMS, JOURNAL)
"""All that `overwrite` removes, in order."""


def mask(stage: int) -> str:
    return f"{MASKS}/stage-{stage}.ome.zarr"
