"""One recipe on many images, through one cluster."""

from __future__ import annotations

import dataclasses
import os
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from cascade_dask.calibration.fit import FEWEST_OBJECTS
from cascade_dask.calibration.tune import calibrated
from cascade_dask.errors import (
    CascadeError,
    CascadeWarning,
    ClusterError,
    InputError,
    RunError,
    SetupError,
    blame,
    redact,
)
from cascade_dask.image import Image
from cascade_dask.jobs.listing import named_images
from cascade_dask.jobs.single import Request
from cascade_dask.planning.cascade import Cascade
from cascade_dask.readers import open_image
from cascade_dask.recipe import as_cascade
from cascade_dask.report.write import report_after_run
from cascade_dask.results import names, summary
from cascade_dask.results.claim import Claim, claim
from cascade_dask.results.cohort import Cohort
from cascade_dask.results.folder import Folder
from cascade_dask.runtime.launch import open_pool
from cascade_dask.runtime.progress import Progress, open_progress
from cascade_dask.runtime.session import Session
from cascade_dask.runtime.status import Reported

if TYPE_CHECKING:
    from cascade_dask.runtime.pool import Pool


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
) -> Cohort:
    """Run `cascade` on each of `images`: a list, a pattern, a mapping from names, or a table with the column `image`.

    An image that fails is noted in the result's `failed`, and the rest go on. Run it again to resume, or to add
    images. `opener` opens each image. With `recall`, the first image with enough objects calibrates all that follow.
    The other options are those of `run`.
    """
    started, named, folder = time.monotonic(), named_images(images), Folder.of(out, storage_options)
    cascade = as_cascade(cascade)
    request = Request(cascade.audited(audit), recall, region, None, max_blocks)
    identity = {"cohort": True, **summary.recipe_identity(cascade), "region": repr(region), "recall": recall}
    paths = [os.fspath(image) for image, _ in named.values() if isinstance(image, str | os.PathLike)]
    with ExitStack() as stack:
        held = stack.enter_context(claim(folder, identity, paths, overwrite))
        shown = stack.enter_context(open_progress(progress))
        stack.enter_context(blame(f"the cohort in {folder} failed", RunError))
        overall = stack.enter_context(Reported(Progress(), held))

        def pool_for(image: Image) -> Pool:
            pool = stack.enter_context(
                open_pool(Session.checked(image, cascade, device), client, workers, cluster, len(named))
            )
            pool.keeps_gpus = True
            return pool

        runner, rows = _Runner(request, held, pool_for), list[dict[str, Any]]()
        overall.start("cohort", "images")
        for name, (source, options) in named.items():
            overall.update(len(rows), len(named))
            overall.note(name)
            shown.subject(f"{name} ({len(rows) + 1} of {len(named)})")
            rows.append(runner.run(name, partial(opener, source, **options), shown) | {"location": _where(source)})
        if len(runner.bad_input) == len(rows):
            raise InputError(f"no image could be run. {rows[0]['image']}: {rows[0]['error']}")
        cohort = Cohort(folder, rows)
        runner.begin()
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


class _Runner:
    """Runs image after image. The cluster starts with the first that opens."""

    def __init__(self, request: Request, held: Claim, pool_for: Callable[[Image], Pool]) -> None:
        self.request, self.claim, self.pool_for = request, held, pool_for
        self.bad_input: list[str] = []
        self._pool: Pool | None = None
        self._shared: Request | None = None
        if not held.is_new and (decision := held.folder.read_json(names.CALIBRATION)):
            self._share(decision)

    def begin(self) -> None:
        """Own the folder. Until the last image is done, it must not look finished."""
        folder = self.claim.folder
        if self.claim.has_begun:
            return
        for name in (names.SUMMARY, names.IMAGES_TABLE, names.REPORT):
            folder.remove(name)
        for image in folder.names(names.IMAGES) if self.claim.is_new else ():
            inner = folder.inside(f"{names.IMAGES}/{image}")
            for name in (*names.PRODUCTS, names.RUN) if inner.read_json(names.RUN) else ():
                inner.remove(name)
        self.claim.begin()

    def left_out(self, named: Collection[str]) -> list[str]:
        """The other images that have a run in the folder."""
        others = (name for name in self.claim.folder.names(names.IMAGES) if name not in named)
        return [name for name in others if names.RUN in self.claim.folder.names(f"{names.IMAGES}/{name}")]

    def run(self, name: str, opened: Callable[[], Image], progress: Progress) -> dict[str, Any]:
        """The image's row in the cohort's table."""
        folder = self.claim.folder.inside(f"{names.IMAGES}/{name}")
        try:
            image = opened()
            if self.claim.is_new and not self.claim.has_begun:
                # A recipe that cannot work must not cost the runs that it would replace.
                with self._pool_on(image) as pool:
                    self.request.rehearse(image, pool)
            self.begin()
            calibrated_itself = ((folder.read_json(names.RUN) or {}).get("identity") or {}).get("recall")
            request = self.request if calibrated_itself or self._shared is None else self._shared
            found = request.run(image, folder, progress, lambda: self._pool_on(image)).summary
        except (ClusterError, SetupError):
            raise
        except CascadeError as error:
            self.bad_input += [name] * isinstance(error, InputError)
            progress.start("failed")
            progress.finish(str(error))
            return {"image": name, "status": "failed", "error": str(error)}
        if self._shared is None and request.recall and found["calibration"]["objects"] >= FEWEST_OBJECTS:
            decision = _in_microns(folder.read_json(names.CALIBRATION)["decision"], image)
            self.claim.folder.write_json(names.CALIBRATION, decision)
            self._share(decision)
        audit = {key: (found["audit"] or {}).get(key) for key in ("recall", "recall_low", "recall_high")}
        return {"image": name, "status": "finished", "objects": found["objects"], **audit, "seconds": found["seconds"]}

    def _share(self, decision: dict[str, Any]) -> None:
        self._shared = dataclasses.replace(
            self.request, cascade=calibrated(self.request.cascade, decision), recall=None
        )

    @contextmanager
    def _pool_on(self, image: Image) -> Iterator[Pool]:
        if self._pool is None:
            try:
                self._pool = self.pool_for(image)
            except InputError as error:
                raise SetupError(str(error)) from None
        yield self._pool


def _in_microns(decision: dict[str, Any], image: Image) -> dict[str, Any]:
    """Gates' levels by their size, since the same level number means different things in different files."""
    sizes = [level.voxel_size[-1] for level in image.ladder() if level.voxel_size]
    for gate in decision["gates"]:
        if sizes and sizes.index(sizes[gate["level"]]) == gate["level"]:
            gate["level"] = f"{sizes[gate['level']]:.6g} um"
    return decision
