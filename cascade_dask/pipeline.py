"""A run on one image."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

from cascade_dask import validation
from cascade_dask.cascade import Cascade
from cascade_dask.detectors import Torch
from cascade_dask.engine.driver import Run
from cascade_dask.engine.image_check import ImageCheck
from cascade_dask.engine.plan import Preflight
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.session import Session
from cascade_dask.engine.stages import resolve_stages
from cascade_dask.errors import InputError, RunError, wrap_errors
from cascade_dask.executor.launch import open_pool
from cascade_dask.image import Image
from cascade_dask.image.formats import open_image
from cascade_dask.image.formats.opening import Opening
from cascade_dask.image.region import parse_region
from cascade_dask.progress import Progress, open_progress
from cascade_dask.report.write import report_after_run
from cascade_dask.results import names, summary
from cascade_dask.results.claim import Claim, claim
from cascade_dask.results.result import Result
from cascade_dask.results.status_writer import StatusWriter
from cascade_dask.storage.folder import Folder

if TYPE_CHECKING:
    from cascade_dask.executor.dask_executor import Pool


def run(
    cascade: Cascade | str | os.PathLike[str],
    image: Any,
    out: str | os.PathLike[str],
    *,
    recall: float | None = None,
    audit: float | None = None,
    client: Any = None,
    cluster: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    device: str = "auto",
    region: Any = None,
    until: int | None = None,
    max_blocks: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    **opening: Unpack[Opening],
) -> Result:
    """Run a cascade or a recipe on anything that `open_image` takes, into the folder `out`. Run it again to resume.

    `recall` calibrates first, tuning the gates or learning one. `audit` replaces the cascade's; on a finished run, a
    larger one runs the audit alone. `client` is a Dask client or a scheduler's address, and `cluster` a file that
    describes one to start; with neither, `workers` local processes start and stop.
    `device` is "auto", "cpu" or "cuda". `region` is in level-0 voxels, as "z=0:64,y=0:2048" or {"z": (0, 64)}; the
    objects that touch it are reported whole. `until` stops after the gate of that index, with the next stage's
    mask written. `max_blocks` fails the run, resumably, if a stage needs more. `overwrite` replaces a run in `out`.
    `storage_options` are those of `out`. `axes`, `channel`, `time`, `series` and `voxel_size` are as in `open_image`.
    """
    session = Session.checked(open_image(image, **opening), cascade, device)
    request = Request(session.cascade.audited(audit), recall, region, until, max_blocks, overwrite)
    with open_progress(progress) as shown:
        folder = Folder.of(out, storage_options)
        return request.run(session.image, folder, shown, lambda: open_pool(session, client, workers, cluster))


@dataclasses.dataclass(frozen=True)
class Request:
    """What to do with an image. The fields are options of `run`."""

    cascade: Cascade
    recall: float | None = None
    region: Any = None
    until: int | None = None
    max_blocks: int | None = None
    overwrite: bool = False
    _found: dict[Any, ProbeResult] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.max_blocks is not None:
            validation.whole("max_blocks", self.max_blocks)
        gates = max(len(self.cascade.stages) - 1, self.recall is not None)
        if self.until is not None and validation.whole("until", self.until) >= gates:
            choices = f"from 0 to {gates - 1}" if gates else "and this cascade has none"
            raise InputError(f"until is {self.until}, but must be the index of a gate, {choices}")
        if self.recall is not None:
            validation.recall(self.recall)

    def run(
        self, image: Image, folder: Folder, progress: Progress, pool: Callable[[], AbstractContextManager[Pool]]
    ) -> Result:
        """`pool` is called only once the folder is claimed, so that a refusal starts no cluster."""
        started = time.monotonic()
        stages = resolve_stages(self.cascade, image)
        box = parse_region(self.region, image)
        identity = summary.identity(self._identity, image, box) | {"recall": self.recall}
        inputs = summary.inputs(self.cascade, image)
        with (
            claim(folder, identity, inputs, self.overwrite) as held,
            pool() as workers,
            wrap_errors(f"the run in {folder} failed", RunError),
            StatusWriter(progress, held) as shown,
        ):
            workers.on_note = shown.note
            workers.use(image, self.cascade)
            workers.require_reach(folder, stages[0], box)
            image_check = ImageCheck(workers, held, shown)
            image_check.require_same()
            # What a probe found of the user's own network holds for every image of the same kind.
            is_probed = isinstance(self.cascade.stages[-1].model, Torch)
            kind = image.axes, image.dtype, len(stages[-1].channels)
            attempt = Run(workers, held, box, shown, started, image_check, self.max_blocks, self._found.get(kind))
            if self.recall is not None:
                _calibrate(attempt, self.recall)
            attempt.go(self.until)
            result = Result(folder, image)
            if held.has_begun and result.finished:
                _report(result, held)
            if is_probed and held.has_begun and not attempt.preflight.findings[-1].doubtful:
                self._found.setdefault(kind, attempt.preflight.findings[-1])
        return result

    def rehearse(self, image: Image, pool: Pool) -> None:
        """Try the detectors on an image, and write nothing."""
        pool.use(image, self.cascade)
        Preflight(pool, parse_region(self.region, image))

    @cached_property
    def _identity(self) -> dict[str, Any]:
        return summary.recipe_identity(self.cascade)


def _report(result: Result, held: Claim) -> None:
    """The summary is there already, so that not even a kill while drawing costs the result."""
    report_after_run(result)
    # Tools that copy a folder by its files' times count on the summary being the last.
    with suppress(Exception):
        held.confirm()
        held.folder.write_json(names.SUMMARY, result.summary)


def _calibrate(attempt: Run, recall: float) -> None:
    """Turn the attempt's pool to the tuned cascade. The choice is made once, and kept for later attempts."""
    from cascade_dask.calibration.study import Study
    from cascade_dask.calibration.tune import calibrated, tell

    pool, held = attempt.pool, attempt.claim
    image, cascade = pool.session.image, pool.session.cascade
    saved = None if held.is_new else held.folder.read_json(names.CALIBRATION)
    if saved is None:
        study = Study(pool, held, attempt.region, recall, attempt.progress, attempt.image_check.begin)
        saved = {"decision": study.decide(), "fine": dataclasses.asdict(study.finding)}
        held.folder.write_json(names.CALIBRATION, saved)
        attempt.is_checked = True
    attempt.fine = ProbeResult.restored(saved["fine"])
    tell(saved["decision"])
    pool.use(image, calibrated(cascade, saved["decision"]))
