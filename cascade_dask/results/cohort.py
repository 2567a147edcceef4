"""A cohort's output: a run for each image, and tables over them all."""

from __future__ import annotations

import csv
import io
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from cascade_dask import validation
from cascade_dask.errors import CascadeWarning, InputError, wrap_errors
from cascade_dask.formatting import html_table, recall_text, some_names
from cascade_dask.results.inventory import check_table
from cascade_dask.results.records import read_run, read_summary
from cascade_dask.results.result import Result, as_result
from cascade_dask.results.table_reading import read_table
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder

if TYPE_CHECKING:
    import pandas

# The columns of images.csv, with their types.
_COLUMNS: dict[str, Callable[[str], Any]] = {
    "image": str,
    "status": str,
    "objects": int,
    "recall": float,
    "recall_low": float,
    "recall_high": float,
    "seconds": float,
    "location": str,
    "error": str,
}
_NOTEBOOK_ROWS = 20
_MOST_SUGGESTIONS = 1000


class Cohort:
    """The results of one cascade on several images, as `run_cohort` returns and `open_cohort` opens them.

    `cohort[name]` is one image's `Result`.

    Attributes
    ----------
    images : pandas.DataFrame
        A row for each image, with its status, its count and its audit.
    objects : pandas.DataFrame
        The objects of all finished images.
    finished : list of str
        The names of the images that finished.
    failed : dict
        The error of each image that failed.
    """

    def __init__(self, folder: Folder, rows: Sequence[dict[str, Any]]) -> None:
        self.folder = folder
        self.rows = list(rows)

    def __repr__(self) -> str:
        return f"<Cohort {self._title}>"

    def _repr_html_(self) -> str:
        notes = []
        if len(self.rows) > _NOTEBOOK_ROWS:
            notes.append(f"The first {_NOTEBOOK_ROWS} are shown; all are in .images.")
        header, rows = self.overview()
        return html_table(self._title, header, rows[:_NOTEBOOK_ROWS], notes)

    @property
    def _title(self) -> str:
        return f"{self.folder}: {len(self.rows):,} images, {len(self.failed):,} failed"

    def overview(self) -> tuple[list[str], list[list[Any]]]:
        """The header and the rows of the short table that notebooks and the command line show."""
        rows = [[row["image"], row["status"], row.get("objects"), recall_text(row)] for row in self.rows]
        return ["image", "status", "objects", "audited recall (95%)"], rows

    def __getitem__(self, name: str) -> Result:
        if name in self.failed:
            raise InputError(f"{name} has no result, as it failed: {self.failed[name]}")
        if name not in self.finished:
            suggestion = validation.nearest(str(name), self.finished[:_MOST_SUGGESTIONS])
            raise InputError(f"the cohort has no image named {name!r}. {suggestion}")
        return self._result(name)

    def results(self) -> Iterator[tuple[str, Result]]:
        """The name and the result of each finished image."""
        return ((name, self._result(name)) for name in self.finished)

    def _result(self, name: str) -> Result:
        return Result(self.folder.inside(f"{names.IMAGES}/{name}"))

    @property
    def inputs(self) -> list[str]:
        """The files and folders that the runs read, which nothing that is made from them may replace."""
        places = [row["location"] for row in self.rows]
        for name in self.finished:
            # The tables can be exported though the runs have been removed to save space.
            with suppress(InputError):
                places += self._result(name).inputs
        return list(dict.fromkeys(places))

    @property
    def path(self) -> str:
        """The output folder's path or URL."""
        return str(self.folder)

    @property
    def finished(self) -> list[str]:
        """The names of the images that finished."""
        return [row["image"] for row in self.rows if row["status"] == "finished"]

    @property
    def failed(self) -> dict[str, str]:
        """The error of each image that failed, by the image's name."""
        return {row["image"]: row["error"] for row in self.rows if row["status"] == "failed"}

    @property
    def count(self) -> int:
        """The number of objects in all finished images."""
        return sum(row.get("objects", 0) for row in self.rows)

    @property
    def images(self) -> pandas.DataFrame:
        """A table with a row for each image, with its count and its audit. A failed image has no count."""
        import pandas

        return pandas.DataFrame(self.rows, columns=list(_COLUMNS)).astype({"objects": "Int64"})

    @cached_property
    def objects(self) -> pandas.DataFrame:
        """The tables of all finished images, with the column `image`. Ids count within each image."""
        check_table(self.folder, names.OBJECTS, self.count)
        if self.failed:
            text = f"These images failed, and are not in the table of objects: {some_names(self.failed)}."
            warnings.warn(text, CascadeWarning, stacklevel=3)
        return read_table(self.folder, names.OBJECTS)

    def write(self) -> None:
        """Write the table of objects, and then that of images, which says that every image was tried."""
        from cascade_dask.results.cohort_table import write_joined_table

        self.folder.remove(names.OBJECTS)
        if self.finished:
            write_joined_table(self.folder, {name: result.layout.channel_names for name, result in self.results()})
        text = io.StringIO()
        writer = csv.DictWriter(text, _COLUMNS)
        writer.writeheader()
        writer.writerows({key: _as_plain_cell(value) for key, value in row.items()} for row in self.rows)
        self.folder.write(names.IMAGES_TABLE, text.getvalue().encode("utf-8-sig"))


def _as_plain_cell(value: Any) -> Any:
    """`value`, marked as text if it begins like a formula, which a spreadsheet would run."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


def open_cohort(path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> Cohort:
    """Open the output folder of a cohort whose images have all been tried.

    Parameters
    ----------
    path : str or path
        The cohort's output folder, local or a URL.
    storage_options : dict, optional
        Options for a URL, such as `endpoint_url`.

    Returns
    -------
    Cohort
    """
    folder = Folder.of(path, storage_options)
    if not holds_cohort(folder):
        raise InputError(f"{folder} holds the run of one image. Open it with open_result.")
    if summary := read_summary(folder, is_cohort=True):
        return Cohort(folder, summary["images"])
    # A cohort in which an image failed has no summary.
    if names.IMAGES_TABLE not in folder.names():
        raise InputError(f"the cohort in {folder} is unfinished. Run the same command again to resume it.")
    return Cohort(folder, _read_images_table(folder))


def _read_images_table(folder: Folder) -> list[dict[str, Any]]:
    with wrap_errors(f"{folder}/{names.IMAGES_TABLE} is not as the run wrote it; the same command writes it again"):
        rows = csv.DictReader(io.StringIO(folder.read(names.IMAGES_TABLE).decode("utf-8-sig")))
        return [{key: convert(row[key]) for key, convert in _COLUMNS.items() if row[key]} for row in rows]


def holds_cohort(folder: Folder) -> bool:
    """Whether an output folder is a cohort's, and not that of one image."""
    return "cohort" in read_run(folder)["identity"]


def as_output(output: Any, storage_options: Mapping[str, Any] | None = None) -> Result | Cohort:
    """A finished result or a cohort, from itself or from its folder."""
    if isinstance(output, Cohort):
        return output
    if isinstance(output, str | os.PathLike) and holds_cohort(Folder.of(output, storage_options)):
        return open_cohort(output, storage_options=storage_options)
    return as_result(output, storage_options)
