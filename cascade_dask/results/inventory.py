"""Whether a finished run still has all its files. A lost shard would otherwise read as background."""

from collections.abc import Mapping
from typing import Any

from cascade_dask.errors import InputError
from cascade_dask.results.records import RUN_AGAIN
from cascade_dask.results.table_reading import count_rows
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder


def images_of(summary: Mapping[str, Any]) -> list[str]:
    """The names of a finished run's OME-Zarr images."""
    return [names.LABELS, *map(names.mask, range(len(summary["stages"])))]


def count_files(folder: Folder, summary: Mapping[str, Any]) -> dict[str, int]:
    """How many files each of a run's images has, for the summary's `files`."""
    return {name: len(folder.own_files(name)) for name in images_of(summary)}


def check_image(folder: Folder, summary: Mapping[str, Any], name: str) -> None:
    """Refuse the labels or a mask if a file of it is gone."""
    files = folder.own_files(name)
    if not {f"{name}/zarr.json", f"{name}/0/zarr.json"} <= set(files):
        raise InputError(f"{folder} has lost its {name}. {RUN_AGAIN}")
    if written := summary.get("files", {}).get(name):
        if len(files) < written:
            lost = f"{written - len(files):,} of the {written:,} files"
            raise InputError(f"{folder} has lost {lost} of its {name}. {RUN_AGAIN}")
    elif name == names.LABELS and summary["objects"] and not any(file.startswith(f"{name}/0/c/") for file in files):
        # Release 0.1.0 did not count its files.
        raise InputError(f"{folder} has lost the shards of its {name}. {RUN_AGAIN}")


def check_table(folder: Folder, name: str, rows: int) -> None:
    """Refuse a table that has not the `rows` that the run wrote."""
    if (found := count_rows(folder, name)) != rows:
        raise InputError(f"the table {name} in {folder} has {found:,} of the run's {rows:,} rows. {RUN_AGAIN}")
