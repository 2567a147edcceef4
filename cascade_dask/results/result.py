"""A run's output, opened for reading."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.formatting import duration, html_table, recall_text
from cascade_dask.geometry import Box, Level
from cascade_dask.image import Array, Image, Source
from cascade_dask.image.opening import open_image
from cascade_dask.results.drawing.scene import Scene
from cascade_dask.results.inventory import check_image, check_table, images_of
from cascade_dask.results.masks import Reason, count_masks
from cascade_dask.results.records import read_run, read_summary
from cascade_dask.results.reopen import reopen_image
from cascade_dask.results.summary import Summary
from cascade_dask.results.table_reading import part_names, read_frame, read_schema, read_table
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder

if TYPE_CHECKING:
    import dask.array
    import dask.dataframe
    import pandas
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class _Examined(Source):
    """A mask's reasons, read as whether each block was examined."""

    source: Source

    def read(self, box: Box, channels: Sequence[int]) -> Array:
        return np.isin(self.source.read(box, channels), (Reason.FLAGGED, Reason.FOLLOWED, Reason.SAMPLED))


class Result:
    """The output of a run on one image, as `run` returns and `open_result` opens it.

    Tables and arrays are read when they are first used. Of a run stopped by `until`, only the masks can be read.

    Attributes
    ----------
    objects : pandas.DataFrame
        A row for each object. `lazy_objects` is the same as a dask data frame, and `count` is its length.
    missed : pandas.DataFrame
        The objects that the audit found in skipped blocks.
    labels : dask.array.Array
        Each voxel's object id, or 0.
    masks, reasons : list of dask.array.Array
        For each stage, which blocks it examined, and why.
    summary : dict
        The content of summary.json.
    axes : tuple of str
        The names of the axes of the labels and the masks.
    """

    def __init__(self, folder: Folder, image: Image | None = None) -> None:
        self.folder = folder
        self._image = image
        self._run = read_run(folder)
        self._identity = self._run["identity"]
        if "cohort" in self._identity:
            raise InputError(
                f"{folder} holds a cohort. Give one of the runs in its folder {names.IMAGES}, or in Python open them "
                "all with open_cohort."
            )
        self._summary = cast("Summary | None", read_summary(folder))
        self.axes: tuple[str, ...] = tuple(self._identity["image"]["axes"])

    def __repr__(self) -> str:
        state = f"{self.summary['objects']:,} objects" if self.finished else "unfinished"
        return f"<Result {self.folder}: {state}>"

    def _repr_html_(self) -> str:
        if not self.finished:
            return html_table(f"{self.folder}: unfinished", [], [], ["Run the same command again to resume."])
        summary = self.summary
        header = ["stage", "level", "blocks run", "of", "objects", "time"]
        rows = [
            [index, row["level"], row["blocks_run"], row["blocks_total"], row["objects"], duration(row["seconds"])]
            for index, row in enumerate(summary["stages"])
        ]
        notes = [f"Audited recall: {recall_text(summary['audit'])}."] if summary["audit"] else []
        return html_table(f"{self.folder}: {summary['objects']:,} objects", header, rows, notes + summary["warnings"])

    def plot(self, image: Any = None, *, time: int | None = None) -> Figure:
        """Draw the report's overview. Of a run stopped by `until`, it shows the newest mask.

        Parameters
        ----------
        image : optional
            The run's image, if that has moved or was an array, or False to leave it out.
        time : int, optional
            The time point to show. By default it is the one with the most objects.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from cascade_dask.results.drawing.figure import draw

        with wrap_errors(f"{self.folder} cannot be drawn"):
            return draw(self.scene(image).overview(time))

    def scene(self, image: Any = None, low_io: bool = False) -> Scene:
        """What pictures of this run are drawn from. `image` is as in `plot`."""
        opened = None if image is False else self.open_image(image)
        return Scene(self.folder, self.layout, self._identity["region"], self._summary, opened, low_io)

    @cached_property
    def layout(self) -> Image:
        """The geometry of the run's image, which need not be at hand."""
        with wrap_errors(f"{self.folder}/{names.RUN} does not describe the run's image"):
            return Image.described(self._identity["image"])

    def level(self, stage: int = -1) -> Level:
        """The level that a stage ran at, which may have been computed between two of the image's.

        Parameters
        ----------
        stage : int
            The stage's index. By default it is the last.
        """
        figures = self.summary["stages"][stage]
        return self.layout.level(figures["level"], figures.get("step"))

    def open_image(self, source: Any = None, storage_options: Mapping[str, Any] | None = None) -> Image:
        """The run's image, opened with the options that the run opened it with.

        Parameters
        ----------
        source : optional
            Where the image is now, if it has moved or was an array.
        storage_options : dict, optional
            Options for a URL. By default they are those of the output folder.
        """
        if source is None and self._image is not None:
            return self._image
        options = self._summary["image"].get("options", {}) if self._summary else {}
        return reopen_image(self.layout, source, options, storage_options or self.folder.options)

    @property
    def inputs(self) -> list[str]:
        """The files and folders that the run read, which nothing that is made from it may replace."""
        # Release 0.1.0 noted only the image's location and the recipe.
        named = [stage["detector"].get("path") for stage in self._identity["stage"]]
        noted = [*self._run.get("inputs", ()), self.layout.location, *named]
        return [place for place in noted if isinstance(place, str)]

    @property
    def path(self) -> str:
        """The output folder's path or URL."""
        return str(self.folder)

    @property
    def finished(self) -> bool:
        """Whether the run has finished."""
        return self._summary is not None

    @property
    def summary(self) -> Summary:
        """The content of summary.json, as a dict."""
        self.require_finished()
        assert self._summary is not None
        return self._summary.copy()

    @property
    def count(self) -> int:
        """The number of objects, without reading their table."""
        return int(self.summary["objects"])

    @property
    def stop(self) -> dict[str, Any]:
        """Where `until` stopped the run: the next `stage`, its `mask`, `blocks_flagged` and `blocks_total`."""
        return dict(self.folder.read_json(names.STOP) or {})

    @cached_property
    def objects(self) -> pandas.DataFrame:
        """A row for each object, in order of id. Positions are in level-0 voxels, or in micrometres if named `_um`."""
        check_table(self.folder, names.OBJECTS, self.count)
        return read_table(self.folder, names.OBJECTS)

    @cached_property
    def lazy_objects(self) -> dask.dataframe.DataFrame:
        """The same table as a dask data frame, for one too large for memory."""
        import dask.dataframe

        check_table(self.folder, names.OBJECTS, self.count)
        parts = part_names(self.folder, names.OBJECTS)
        columns = read_schema(self.folder, parts[0]).empty_table().to_pandas()
        read = functools.partial(read_frame, self.folder)
        frame: dask.dataframe.DataFrame = dask.dataframe.from_map(read, parts, meta=columns)
        return frame

    @cached_property
    def missed(self) -> pandas.DataFrame:
        """The objects that the audit found in skipped blocks, numbered apart. They are not in `objects`."""
        audit = self.summary["audit"]
        if audit is None:
            raise InputError(f"the run in {self.folder} had no audit")
        check_table(self.folder, names.AUDIT, audit["missed_objects"])
        return read_table(self.folder, names.AUDIT)

    @cached_property
    def labels(self) -> dask.array.Array:
        """Each voxel's object id, or 0, at the last stage's level."""
        self.require_finished()
        return self.open(names.LABELS)[0]

    @cached_property
    def reasons(self) -> list[dask.array.Array]:
        """For each stage, why each block was examined or not.

        The values are 0 skipped, 1 flagged, 2 followed, 3 sampled, 4 accepted and 5 audited.
        """
        return [mask[0] for mask in self._masks]

    @cached_property
    def masks(self) -> list[dask.array.Array]:
        """For each stage, whether each block was examined."""
        from cascade_dask.image.lazy import lazy_array

        return [
            lazy_array(_Examined(mask.sources[0]), mask.levels[0], 1, np.dtype(bool), mask.paths)
            for mask in self._masks
        ]

    @cached_property
    def _masks(self) -> list[Image]:
        stages = len(self.summary["stages"]) if self.finished else count_masks(self.folder)
        return [self.open(names.mask(stage)) for stage in range(stages)]

    def open(self, name: str) -> Image:
        """One of the folder's OME-Zarr images."""
        if self.finished and name in images_of(self.summary):
            check_image(self.folder, self.summary, name)
        return open_image(f"{self.folder.url}/{name}", axes=self.axes, storage_options=self.folder.options)

    def require_finished(self) -> None:
        """Refuse a run that is unfinished."""
        if not self.finished:
            raise InputError(f"the run in {self.folder} is unfinished. Run the same command again to resume it.")

    def require_whole(self) -> None:
        """Refuse a run that is unfinished, or that has lost any part of its labels, masks or tables."""
        summary = self.summary
        with wrap_errors(f"{self.folder} cannot be read"):
            for name in images_of(summary):
                check_image(self.folder, summary, name)
            check_table(self.folder, names.OBJECTS, summary["objects"])
            if summary["audit"]:
                check_table(self.folder, names.AUDIT, summary["audit"]["missed_objects"])


def open_result(
    path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None, unfinished: bool = False
) -> Result:
    """Open the output folder of a run on one image.

    Parameters
    ----------
    path : str or path
        The output folder, local or a URL.
    storage_options : dict, optional
        Options for a URL, such as `endpoint_url`.
    unfinished : bool
        Open a run that has not finished, for its masks so far. Otherwise it is refused.

    Returns
    -------
    Result
    """
    result = Result(Folder.of(path, storage_options))
    if not unfinished:
        result.require_finished()
    return result


def as_result(result: Any, storage_options: Mapping[str, Any] | None = None) -> Result:
    """A finished result, from itself or from its folder."""
    if not isinstance(result, Result | str | os.PathLike):
        raise InputError(f"the result is a {type(result).__name__}, but must be a Result or one run's output folder")
    found = result if isinstance(result, Result) else Result(Folder.of(result, storage_options))
    found.require_finished()
    return found
