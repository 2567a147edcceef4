"""Runs each image of a cohort, with what they all share: a cluster, a network's probe and a calibration."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

from cascade_dask.calibration.decision import Decision, calibrated
from cascade_dask.calibration.fit import FEWEST_OBJECTS
from cascade_dask.cohort.members import Member
from cascade_dask.cohort.own_mask import with_own_mask, without_own_mask
from cascade_dask.engine.plan import make_plan
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.scorers import view_of
from cascade_dask.engine.shipping import on_workers
from cascade_dask.engine.stages import resolve_stages
from cascade_dask.errors import CascadeError, ClusterError, InputError, SetupError
from cascade_dask.executor.base import Executor
from cascade_dask.image import Image
from cascade_dask.image.region import parse_region
from cascade_dask.pipeline import Request, run_image
from cascade_dask.progress import Progress
from cascade_dask.results.claim import Claim
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder

logger = logging.getLogger(__name__)

_REMEDY_FOR_ONE_RUN = "Give a new folder, or overwrite (--overwrite) to replace it."


@dataclasses.dataclass(frozen=True)
class ImageOutcome:
    """How an image's run ended.

    Attributes:
        row: Its row in the cohort's table.
        is_bad_input: It failed for a reason that trying again does not cure.
        was_all_skipped: It ran with another image's calibration, whose gates flagged none of its blocks.
    """

    row: dict[str, Any]
    is_bad_input: bool = False
    was_all_skipped: bool = False

    @property
    def has_failed(self) -> bool:
        return bool(self.row["status"] == "failed")


class ImageRuns:
    """Runs `request` on the images of the cohort whose folder is `claim`'s.

    `open_executor` is called once, with the first image that opens. Once `is_settled`, nothing that the images share
    changes any more, and `run` may be called from several threads.
    """

    def __init__(self, request: Request, claim: Claim, open_executor: Callable[[Image], Executor]) -> None:
        self._request = request
        self._claim = claim
        self._open_executor = open_executor
        self._executor: Executor | None = None
        self._probes: dict[Hashable, ProbeResult] = {}
        self._calibrated: Request | None = None

    @property
    def executor(self) -> Executor:
        """The executor that `begin` has opened."""
        assert self._executor is not None
        return self._executor

    @property
    def has_begun(self) -> bool:
        return self._claim.has_begun

    @property
    def is_settled(self) -> bool:
        """Whether the cohort has begun, and has its calibration if it needs one."""
        return self.has_begun and (self._request.recall is None or self._calibrated is not None)

    def begin(self, member: Member, image: Image) -> None:
        """Start the cluster, try the detectors on `image`, and only then own the cohort's folder.

        So a recipe that cannot work does not cost the runs that it would replace.
        """
        if self._executor is None:
            try:
                self._executor = self._open_executor(image)
            except InputError as error:
                raise SetupError(str(error)) from None
        detector = self._request.cascade.stages[-1].detector
        # A network's halo is that of its layers, whereas a function's can depend on the objects.
        shares_probe = not detector.states_halo and not detector.reach_varies
        if self._claim.is_new or shares_probe:
            cascade = with_own_mask(self._request.cascade, member.mask, image)
            with on_workers(self.executor, cascade, image):
                region = parse_region(self._request.region, image)
                is_calibrated = self._request.recall is not None
                probe = make_plan(cascade, image, region, self.executor, for_calibration=is_calibrated).probes[-1]
            if shares_probe and not (probe.doubtful or probe.untried or probe.suspect_threshold):
                logger.info("the last stage's probe on %s holds for all images of its kind", member.name)
                self._probes[self._kind_of(image)] = probe
        self._claim.begin()
        if not self._claim.is_new and (decision := self._claim.folder.read_json(names.CALIBRATION)):
            self._use(decision)

    def run(self, member: Member, image: Image, progress: Progress) -> ImageOutcome:
        """Run one image, or resume it. Until the cohort has a calibration, each image makes its own, and offers it."""
        folder = self._folder(member)
        request = self._request
        if self._calibrated is not None and not _calibrates_itself(folder):
            request = self._calibrated
        is_calibrated_elsewhere = request is self._calibrated
        if member.mask is not None:
            request = dataclasses.replace(request, cascade=with_own_mask(request.cascade, member.mask, image))
        executor = self.executor.with_rank(member.index)
        probe = self._probes.get(self._kind_of(image)) if self._probes else None
        summary = run_image(request, image, folder, progress, lambda: nullcontext(executor), probe).summary

        calibration = summary["calibration"]
        if not self.is_settled and calibration is not None and calibration["objects"] >= FEWEST_OBJECTS:
            logger.info("the calibration of %s holds for all later images", member.name)
            own = folder.read_json(names.CALIBRATION)["decision"]
            decision = without_own_mask(own, self._request.cascade, member.mask)
            self._claim.folder.write_json(names.CALIBRATION, decision)
            self._use(decision)
        row = {"image": member.name, "status": "finished", "objects": summary["objects"]}
        audit = summary["audit"]
        for key in ("recall", "recall_low", "recall_high"):
            row[key] = None if audit is None else audit.get(key)
        row["seconds"] = summary["seconds"]
        return ImageOutcome(row, was_all_skipped=is_calibrated_elsewhere and not summary["stages"][-1]["blocks_run"])

    def failure(self, member: Member, error: CascadeError) -> ImageOutcome:
        """The outcome of an image that has met `error`. One that would stop every image is raised again."""
        if isinstance(error, ClusterError | SetupError):
            raise error
        # Overwriting would run all the cohort's images again.
        remedy = f"Delete {self._folder(member)} and run again, which leaves the other images as they are."
        row = {"image": member.name, "status": "failed", "error": str(error).replace(_REMEDY_FOR_ONE_RUN, remedy)}
        logger.info("%s failed: %s", member.name, row["error"])
        return ImageOutcome(row, is_bad_input=isinstance(error, InputError))

    def _folder(self, member: Member) -> Folder:
        return self._claim.folder.inside(f"{names.IMAGES}/{member.name}")

    def _kind_of(self, image: Image) -> Hashable:
        """As much of `image` as the last stage's detector depends on when it loads."""
        last = resolve_stages(self._request.cascade, image)[-1]
        return last.detector.view_key(view_of(last))

    def _use(self, decision: Decision) -> None:
        cascade = calibrated(self._request.cascade, decision)
        self._calibrated = dataclasses.replace(self._request, cascade=cascade, recall=None)


def _calibrates_itself(folder: Folder) -> bool:
    """Whether the run in `folder` was begun before the cohort had a calibration."""
    record = folder.read_json(names.RUN)
    return names.is_run_record(record) and record["identity"].get("recall") is not None
