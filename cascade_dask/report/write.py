"""Writes the page into a run's folder, or anywhere else."""

import os
import re
import warnings
from contextlib import suppress
from typing import Any

from cascade_dask.errors import CascadeWarning, InputError, RunError, cause, wrap_errors
from cascade_dask.results import names
from cascade_dask.results.cohort import Cohort, as_output
from cascade_dask.results.result import Result
from cascade_dask.storage.folder import Folder
from cascade_dask.storage.guard import Kind, check_output, marked

_PAGE = Kind("a report", marked(names.REPORT_MARK))


def write_report(
    result: Result | Cohort | str | os.PathLike[str],
    path: str | os.PathLike[str] | None = None,
    *,
    image: Any = None,
    time: int | None = None,
    overwrite: bool = False,
) -> str:
    """Draw a finished run's report again, reading more of the image than the run did. Gives where it lies.

    It replaces the folder's own report.html, unless `path` names another file. `image` is the run's image, if that
    has moved or was an array, or False to leave it out. `time` is the overview's time point.

    Of a cohort, every image's page is drawn again, and the page that lists them.
    """
    from cascade_dask.report.page import cohort_page, page

    result = as_output(result)
    if isinstance(result, Cohort):
        if path is not None or image not in (None, False):
            raise InputError(
                f"{result.folder} holds a cohort, whose pages stay in its folder and each have their own image. "
                f"Give one of the runs in {names.IMAGES}."
            )
        _check_own_page(result.folder)
        for _, one in result.results():
            write_report(one, image=image, time=time)
        return _write(result.folder, names.REPORT, cohort_page(result))
    scene = result.scene(image)
    if path is None:
        _check_own_page(result.folder)
        folder, name = result.folder, names.REPORT
    else:
        shown = scene.image.paths if scene.image else ()
        target = check_output(path, _PAGE, [*result.inputs, *shown], overwrite)
        folder, name = Folder.of(target.parent), target.name
    with wrap_errors(f"the report on {result.folder} cannot be drawn", RunError):
        content = page(scene, [], time)
    return _write(folder, name, content)


def _check_own_page(folder: Folder) -> None:
    with wrap_errors(f"{folder}/{names.REPORT} cannot be read"):
        head = folder.head(names.REPORT)
    if head and not re.search(names.REPORT_MARK, head):
        raise InputError(f"{folder}/{names.REPORT} is not the run's own report. Move it away, or give a path (-o).")


def _write(folder: Folder, name: str, content: str) -> str:
    with wrap_errors(f"{folder}/{name} cannot be written", InputError):
        folder.write(name, content.encode(errors="replace"), durable=False)
    return f"{folder}/{name}"


def report_after_run(result: Result | Cohort) -> None:
    """The run's own report, which reads little and nothing that was skipped. It never raises."""
    try:
        _attempt(result, None, [])
    except Exception as error:
        problem = f"The report could not be drawn in full: {cause(error)}."
        with suppress(Exception):
            _attempt(result, False, [problem])
        warnings.warn(
            f"{problem} The result is complete. To try again: cascade-dask report {result.folder}",
            CascadeWarning,
            stacklevel=2,
        )


def _attempt(result: Result | Cohort, image: Any, notes: list[str]) -> None:
    from cascade_dask.report.page import cohort_page, page

    content = cohort_page(result) if isinstance(result, Cohort) else page(result.scene(image, frugal=True), notes)
    _write(result.folder, names.REPORT, content)
