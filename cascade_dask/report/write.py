"""`write_report`, and the report that each run writes of itself."""

import os
import re
import warnings
from contextlib import suppress
from typing import Any

from cascade_dask.errors import CascadeWarning, InputError, RunError, cause, wrap_errors
from cascade_dask.results.cohort import Cohort, as_output
from cascade_dask.results.result import Result
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder
from cascade_dask.storage.guard import OutputKind, check_output, file_contains

_PAGE = OutputKind("a report", file_contains(names.REPORT_MARK))


def write_report(
    result: Result | Cohort | str | os.PathLike[str],
    path: str | os.PathLike[str] | None = None,
    *,
    image: Any = None,
    time: int | None = None,
    overwrite: bool = False,
) -> str:
    """Draw a finished run's report again, reading more of the image than the run did.

    Parameters
    ----------
    result : Result, Cohort, str or path
        A finished run or a cohort, or its output folder. Of a cohort, every image's page is drawn again, and the
        page that lists them.
    path : str or path, optional
        A local file to write. By default the folder's own report.html is replaced.
    image : optional
        The run's image, if that has moved or was an array, or False to leave it out.
    time : int, optional
        The overview's time point. By default it is the one with the most objects.
    overwrite : bool
        Replace an earlier report at `path`. No other file is ever replaced.

    Returns
    -------
    str
        The path or URL of the page.
    """
    from cascade_dask.engine.image_check import has_changed
    from cascade_dask.report.page import run_page

    output = as_output(result)
    if isinstance(output, Cohort):
        return _write_cohort_reports(output, path, image, time)
    scene = output.scene(image)
    if path is None:
        _check_own_page(output.folder)
        folder, name = output.folder, names.REPORT
    else:
        image_paths = scene.image.paths if scene.image else ()
        target = check_output(path, _PAGE, [*output.inputs, *image_paths], overwrite)
        folder, name = Folder.of(target.parent), target.name
    with wrap_errors(f"the report on {output.folder} cannot be drawn", RunError):
        if scene.image and has_changed(scene.image, output.folder):
            raise InputError(
                f"the voxels of {scene.image.location} are not those that the run read. Give the run's own image as "
                "image (--image), or leave it out: image=False (--no-image)."
            )
        content = run_page(scene, [], time)
    return _write(folder, name, content)


def _write_cohort_reports(cohort: Cohort, path: str | os.PathLike[str] | None, image: Any, time: int | None) -> str:
    from cascade_dask.report.page import cohort_page

    names_an_image = image is not None and image is not False
    if path is not None or names_an_image:
        raise InputError(
            f"{cohort.folder} holds a cohort, whose pages stay in its folder and each have their own image. "
            f"Give one of the runs in {names.IMAGES}."
        )
    _check_own_page(cohort.folder)
    for _, result in cohort.results():
        write_report(result, image=image, time=time)
    return _write(cohort.folder, names.REPORT, cohort_page(cohort))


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
    """Write the run's own report, which reads little and nothing that was skipped. It never raises."""
    try:
        _write_own_report(result, None, [])
    except Exception as error:
        problem = f"The report could not be drawn in full: {cause(error)}."
        with suppress(Exception):
            _write_own_report(result, False, [problem])
        warnings.warn(
            f"{problem} The result is complete. To try again: cascade-dask report {result.folder}",
            CascadeWarning,
            stacklevel=2,
        )


def _write_own_report(result: Result | Cohort, image: Any, notes: list[str]) -> None:
    from cascade_dask.report.page import cohort_page, run_page

    content = cohort_page(result) if isinstance(result, Cohort) else run_page(result.scene(image, low_io=True), notes)
    _write(result.folder, names.REPORT, content)
