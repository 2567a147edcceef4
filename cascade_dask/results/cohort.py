"""A cohort's output: a run for each image, and tables over them all."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from cascade_dask import validation
from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.formatting import html_table, recall_text
from cascade_dask.results import names
from cascade_dask.results.inventory import check_table
from cascade_dask.results.records import read_run, read_summary
from cascade_dask.results.result import Result, as_result
from cascade_dask.results.table_reading import part_names, read_part, read_table
from cascade_dask.storage.folder import Folder

if TYPE_CHECKING:
    import pandas

_NUMBERS = {"objects": int, **dict.fromkeys(("recall", "recall_low", "recall_high", "seconds"), float)}
_COLUMNS = ("image", "status", *_NUMBERS, "location", "error")
_PART_ROWS = 2**19
_SHOWN = 20


class Cohort:
    """What `run_cohort` returns and `open_cohort` opens. `cohort[name]` is one image's result."""

    def __init__(self, folder: Folder, rows: Sequence[dict[str, Any]]) -> None:
        self.folder, self.rows = folder, list(rows)

    def __repr__(self) -> str:
        return f"<Cohort {self.folder}: {len(self.rows):,} images, {len(self.failed):,} failed>"

    def _repr_html_(self) -> str:
        rows = [[row["image"], row["status"], row.get("objects"), recall_text(row)] for row in self.rows[:_SHOWN]]
        title = f"{self.folder}: {len(self.rows):,} images, {len(self.failed):,} failed"
        more = [f"The first {_SHOWN} are shown; all are in .images."] * (len(self.rows) > _SHOWN)
        return html_table(title, ["image", "status", "objects", "audited recall (95%)"], rows, more)

    def __getitem__(self, name: str) -> Result:
        if name in self.failed:
            raise InputError(f"{name} has no result, as it failed: {self.failed[name]}")
        if name not in (known := self.finished):
            raise InputError(f"the cohort has no image named {name!r}. {validation.nearest(str(name), known[:1000])}")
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
        return str(self.folder)

    @property
    def finished(self) -> list[str]:
        return [row["image"] for row in self.rows if row["status"] == "finished"]

    @property
    def failed(self) -> dict[str, str]:
        """Why each image that failed did."""
        return {row["image"]: row["error"] for row in self.rows if row["status"] == "failed"}

    @property
    def count(self) -> int:
        """The number of objects in all finished images."""
        return sum(row.get("objects", 0) for row in self.rows)

    @property
    def images(self) -> pandas.DataFrame:
        """A row an image, with its count and its audit. A failed image has no count."""
        import pandas

        return pandas.DataFrame(self.rows, columns=list(_COLUMNS)).astype({"objects": "Int64"})

    @cached_property
    def objects(self) -> pandas.DataFrame:
        """The tables of all finished images, with the column `image`. Ids count within each image."""
        check_table(self.folder, names.OBJECTS, self.count)
        return read_table(self.folder, names.OBJECTS)

    def write(self) -> None:
        """Write the table of objects, and then that of images, which says that every image was tried."""
        self.folder.remove(names.OBJECTS)
        if self.finished:
            self._combine(self.finished)
        text = io.StringIO()
        writer = csv.DictWriter(text, _COLUMNS)
        writer.writeheader()
        writer.writerows({key: _as_text(value) for key, value in row.items()} for row in self.rows)
        self.folder.write(names.IMAGES_TABLE, text.getvalue().encode("utf-8-sig"))

    def _combine(self, images: list[str]) -> None:
        """In parts of bounded size, which all have the columns of every image."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        channels = {name: self._result(name).layout.channel_names for name in images}
        order = list(dict.fromkeys(validation.folded(c) for own in channels.values() if _are_named(own) for c in own))

        def arrow(image: str, part: str, rows: bool) -> pa.Table:
            own = channels[image] if _are_named(channels[image]) else ()
            # One column must be one marker, whatever their order in each file.
            moved = {
                f"mean_intensity_{i}": f"mean_intensity_{order.index(validation.folded(c))}" for i, c in enumerate(own)
            }
            table = pa.Table.from_pandas(read_part(self.folder, part, rows).rename(columns=moved), preserve_index=False)
            return table.add_column(0, "image", pa.repeat(image, len(table))).replace_schema_metadata()

        parts = [
            (name, part)
            for name in images
            for part in part_names(self.folder, f"{names.IMAGES}/{name}/{names.OBJECTS}")
        ]
        empty = pa.concat_tables([arrow(*part, False) for part in parts], promote_options="permissive")
        held, number = [empty], 0
        for part in parts:
            held.append(arrow(*part, True))
            if part is parts[-1] or sum(map(len, held)) >= _PART_ROWS:
                sink = pa.BufferOutputStream()
                pq.write_table(pa.concat_tables(held, promote_options="permissive"), sink, compression="zstd")
                self.folder.write(f"{names.OBJECTS}/part-{number:06d}.parquet", sink.getvalue().to_pybytes())
                held, number = [empty], number + 1


def _are_named(channels: Sequence[str]) -> bool:
    return 1 < len(channels) == len({validation.folded(name) for name in channels if not name.isdecimal()})


def open_cohort(path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None) -> Cohort:
    """Open the output folder of a cohort whose images have all been tried."""
    folder = Folder.of(path, storage_options)
    if "cohort" not in read_run(folder)["identity"]:
        raise InputError(f"{folder} holds the run of one image. Open it with open_result.")
    if summary := read_summary(folder, is_cohort=True):
        return Cohort(folder, summary["images"])
    if names.IMAGES_TABLE not in folder.names():
        raise InputError(f"the cohort in {folder} is unfinished. Run the same command again to resume it.")
    with wrap_errors(f"{folder}/{names.IMAGES_TABLE} is not as the run wrote it; the same command writes it again"):
        rows = list(csv.DictReader(io.StringIO(folder.read(names.IMAGES_TABLE).decode("utf-8-sig"))))
        return Cohort(folder, [{key: _NUMBERS.get(key, str)(row[key]) for key in _COLUMNS if row[key]} for row in rows])


def as_output(output: Any, storage_options: Mapping[str, Any] | None = None) -> Result | Cohort:
    """A finished result or a cohort, from itself or from its folder."""
    if isinstance(output, str | os.PathLike) and "cohort" in read_run(Folder.of(output, storage_options))["identity"]:
        return open_cohort(output, storage_options=storage_options)
    return output if isinstance(output, Cohort) else as_result(output, storage_options)


def _as_text(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
