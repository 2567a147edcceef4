"""One recipe on many images, through one cluster."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from cascade_dask.cascade import Cascade
from cascade_dask.cohort.listing import is_listing, named_images
from cascade_dask.cohort.own_mask import require_one_mask
from cascade_dask.cohort.runner import Member, Runner
from cascade_dask.engine.session import Session
from cascade_dask.errors import (
    CascadeWarning,
    InputError,
    RunError,
    redact,
    wrap_errors,
)
from cascade_dask.executor.launch import open_pool
from cascade_dask.image import Image
from cascade_dask.image.formats import open_image
from cascade_dask.image.formats.opening import Opening
from cascade_dask.pipeline import Request
from cascade_dask.progress import Progress, open_progress
from cascade_dask.recipe import as_cascade, cascade_files
from cascade_dask.report.write import report_after_run
from cascade_dask.results import names, summary
from cascade_dask.results.claim import claim
from cascade_dask.results.cohort import Cohort
from cascade_dask.results.status_writer import StatusWriter
from cascade_dask.storage.folder import Folder
from cascade_dask.storage.guard import places_of

if TYPE_CHECKING:
    from cascade_dask.executor.dask_executor import Pool


def run_cohort(
    cascade: Cascade | str | os.PathLike[str],
    images: Any,
    out: str | os.PathLike[str],
    *,
    opener: Callable[..., Image] = open_image,
    recall: float | None = None,
    audit: float | None = None,
    client: Any = None,
    cluster: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    device: str = "auto",
    region: Any = None,
    max_blocks: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    **opening: Unpack[Opening],
) -> Cohort:
    """Run `cascade` on each of `images`: a list, a pattern, a mapping from names, or a table with the column `image`.

    An image that fails is noted in the result's `failed`, and the rest go on. Run it again to resume, or to add
    images. `opener` opens each image. With `recall`, the first image with enough objects calibrates all that follow.
    The other options are those of `run`.
    """
    started, named, folder = time.monotonic(), named_images(images), Folder.of(out, storage_options)
    cascade = as_cascade(cascade)
    if any(entry.mask for entry in named.values()):
        require_one_mask(cascade)
    request = Request(cascade.audited(audit), recall, region, None, max_blocks)
    identity = {"cohort": True, **summary.recipe_identity(cascade), "region": repr(region), "recall": recall}
    listed = [item for entry in named.values() for item in (entry.source, entry.mask)]
    paths = [*places_of([*listed, images if is_listing(images) else None]), *cascade_files(cascade)]
    with ExitStack() as stack:
        held = stack.enter_context(claim(folder, identity, paths, overwrite))
        shown = stack.enter_context(open_progress(progress))
        stack.enter_context(wrap_errors(f"the cohort in {folder} failed", RunError))
        overall = stack.enter_context(StatusWriter(Progress(), held))

        def pool_for(image: Image) -> Pool:
            pool = stack.enter_context(
                open_pool(Session.checked(image, cascade, device), client, workers, cluster, len(named))
            )
            pool.keeps_gpus = True
            return pool

        runner = Runner(request, held, pool_for)
        members = {
            name: Member(partial(opener, entry.source, **{**opening, **entry.options}), entry.mask)
            for name, entry in named.items()
        }
        done = runner.run_all(members, shown, overall)
        rows = [done[name] | {"location": _where(entry.source)} for name, entry in named.items()]
        if len(runner.bad_input) == len(rows):
            raise InputError(f"no image could be run. {rows[0]['image']}: {rows[0]['error']}")
        cohort = Cohort(folder, rows)
        held.begin()
        cohort.write()
        if earlier := runner.left_out(named):
            text = f"{len(earlier):,} image(s) that ran earlier are not named now, and are left out of the tables"
            warnings.warn(
                f"{text}: {', '.join(earlier[:10])}. Name them too; they will not run again.", CascadeWarning, 2
            )
        report_after_run(cohort)
        if cohort.failed:
            overall.fail(f"these images failed: {', '.join(cohort.failed)}")
        else:
            totals = {"objects": cohort.count, "seconds": round(time.monotonic() - started, 3)}
            folder.write_json(names.SUMMARY, {"format_version": names.FORMAT_VERSION, **totals, "images": rows})
    return cohort


def _where(source: Any) -> str:
    return (
        redact(os.fspath(source)) if isinstance(source, str | os.PathLike) else getattr(source, "location", "<array>")
    )
