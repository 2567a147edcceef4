"""How the images of a cohort share one cluster, and one calibration."""

from __future__ import annotations

import dataclasses
import json
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, NamedTuple

from cascade_dask import validation
from cascade_dask.calibration.fit import FEWEST_OBJECTS
from cascade_dask.calibration.tune import calibrated
from cascade_dask.cohort.own_mask import with_own_mask, without_own_mask
from cascade_dask.engine.plan import resolve
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.shipping import on_workers
from cascade_dask.errors import CascadeError, ClusterError, InputError, SetupError
from cascade_dask.executor.base import Executor
from cascade_dask.image import Image
from cascade_dask.image.region import parse_region
from cascade_dask.pipeline import Request, run_image
from cascade_dask.progress import Progress
from cascade_dask.results import names
from cascade_dask.results.claim import Claim

Row = dict[str, Any]

# Each image in flight costs every worker a cache of chunks, and a long one keeps the cluster busy by itself.
_MOST_AT_ONCE, _SHORT_S = 4, 60.0


class Member(NamedTuple):
    """An image of a cohort: how to open it, and the path of its own mask."""

    open: Callable[[], Image]
    mask: str | None


class Runner:
    """The cluster starts with the first image that opens."""

    def __init__(self, request: Request, held: Claim, executor_for: Callable[[Image], Executor]) -> None:
        self.request, self.claim, self.executor_for = request, held, executor_for
        self.bad_input: set[str] = set()
        self._executor: Executor | None = None
        self._first: tuple[str, tuple[str, ...]] | None = None
        self._multi_file: dict[Hashable, str] = {}
        self._probes: dict[Hashable, ProbeResult] = {}
        self._shared: Request | None = None
        if not held.is_new and (decision := held.folder.read_json(names.CALIBRATION)):
            self._share(decision)

    def left_out(self, named: Collection[str]) -> list[str]:
        """The other images that have a run in the folder."""
        others = (name for name in self.claim.folder.names(names.IMAGES) if name not in named)
        return [name for name in others if names.RUN in self.claim.folder.names(f"{names.IMAGES}/{name}")]

    def run_all(self, members: Mapping[str, Member], shown: Progress, overall: Progress) -> dict[str, Row]:
        """Images run alone until one has finished and any calibration is settled. Then short ones overlap, since
        much of their time goes on steps that leave most workers idle.
        """
        rows: dict[str, Row] = {}
        waiting, suspects, running = deque(members), deque[str](), dict[Future[Row], tuple[str, float]]()
        overall.start("cohort", "images")
        with ThreadPoolExecutor(_MOST_AT_ONCE) as threads, self._stopping():
            is_short = False
            while waiting or running or suspects:
                overall.update(len(rows), len(members))
                while waiting and is_short and len(running) < _MOST_AT_ONCE:
                    name = waiting.popleft()
                    running[threads.submit(self._run, name, members[name], Progress())] = name, time.monotonic()
                if not running:
                    overall.note(name := (waiting or suspects).popleft())
                    shown.subject(f"{name} ({len(rows) + 1} of {len(members)})")
                    started, rows[name] = time.monotonic(), self._run(name, members[name], shown)
                    is_settled = rows[name]["status"] == "finished" and not (self.request.recall and not self._shared)
                    is_short = is_settled and time.monotonic() - started < _SHORT_S
                    continue
                shown.subject(f"{len(rows)} of {len(members)} images done")
                shown.start("running")
                overall.note(next(iter(running.values()))[0])
                shown.note(", ".join(name for name, _ in running.values()))
                for future in wait(running, _SHORT_S / 2, FIRST_COMPLETED).done:
                    (name, started), row = running.pop(future), future.result()
                    is_short = time.monotonic() - started < _SHORT_S * _MOST_AT_ONCE
                    if row["status"] == "failed" and name not in self.bad_input:
                        suspects.append(name)  # Another image may have killed its workers, so it is tried alone.
                        continue
                    rows[name] = row
                    shown.subject(f"{name} ({len(rows)} of {len(members)})")
                    shown.start(row["status"])
                    shown.finish(row.get("error") or f"{row['objects']:,} objects, {row['seconds']:.1f} s")
        return rows

    @contextmanager
    def _stopping(self) -> Iterator[None]:
        """Only this thread sees a Ctrl-C, and the others must end before their cluster does."""
        try:
            yield
        finally:
            if self._executor is not None:
                self._executor.stop()

    def _run(self, name: str, member: Member, progress: Progress) -> Row:
        """The image's row in the cohort's table."""
        folder = self.claim.folder.inside(f"{names.IMAGES}/{name}")
        try:
            image = member.open()
            self._require_same_markers(name, image)
            self._require_new(name, image, member.mask)

            def with_mask(request: Request) -> Request:
                if member.mask is None:
                    return request
                return dataclasses.replace(request, cascade=with_own_mask(request.cascade, member.mask, image))

            if self.claim.is_new and not self.claim.has_begun:
                # A recipe that cannot work must not cost the runs that it would replace.
                cascade = with_mask(self.request).cascade
                with self._executor_on(image) as executor, on_workers(executor, cascade, image):
                    probe = resolve(cascade, image, parse_region(self.request.region, image), executor).probes[-1]
                # What a probe found of a network holds for every image of the same kind.
                if not (
                    cascade.stages[-1].model.states_halo or cascade.stages[-1].model.reach_varies or probe.doubtful
                ):
                    self._probes[self._kind_of(image)] = probe
            self.claim.begin()
            calibrated_itself = ((folder.read_json(names.RUN) or {}).get("identity") or {}).get("recall")
            request = self.request if calibrated_itself or self._shared is None else self._shared
            known = self._probes.get(self._kind_of(image))
            result = run_image(with_mask(request), image, folder, progress, lambda: self._executor_on(image), known)
            found = result.summary
        except (ClusterError, SetupError):
            raise
        except CascadeError as error:
            if isinstance(error, InputError):
                self.bad_input.add(name)
            progress.start("failed")
            progress.finish(str(error))
            return {"image": name, "status": "failed", "error": str(error)}
        if self._shared is None and request.recall and found["calibration"]["objects"] >= FEWEST_OBJECTS:
            decision = folder.read_json(names.CALIBRATION)["decision"]
            decision = without_own_mask(decision, self.request.cascade, member.mask)
            self.claim.folder.write_json(names.CALIBRATION, decision)
            self._share(decision)
        audit = {key: (found["audit"] or {}).get(key) for key in ("recall", "recall_low", "recall_high")}
        return {"image": name, "status": "finished", "objects": found["objects"], **audit, "seconds": found["seconds"]}

    def _kind_of(self, image: Image) -> Hashable:
        return image.axes, image.dtype, len(image.channel_indices(self.request.cascade.stages[-1].channel))

    def _require_new(self, name: str, image: Image, mask: str | None) -> None:
        """The members of a multi-file image are all that one image, which shows only once it is open."""
        if len(image.paths) > 1:
            options = json.dumps(image.options, default=str)
            earlier = self._multi_file.setdefault((frozenset(map(os.path.realpath, image.paths)), options, mask), name)
            if earlier != name:
                raise InputError(f"it is a file of the same image as {earlier}, and would be counted twice. List one.")

    def _require_same_markers(self, name: str, image: Image) -> None:
        """A channel's index must not pick one marker in this image, and another in the first."""
        first, first_channels = self._first = self._first or (name, image.channel_names)
        first_known, known = ([validation.folded(c) for c in own] for own in (first_channels, image.channel_names))
        for index, stage in enumerate(self.request.cascade.stages):
            for channel in validation.listed(stage.channel):
                if not isinstance(channel, int) or not 0 <= channel < min(len(first_known), len(known)):
                    continue
                if first_known[channel] != known[channel] and first_known[channel] in known:
                    raise InputError(
                        f"stage {index}: channel {channel} is {image.channel_names[channel]} here, but "
                        f"{first_channels[channel]} in {first}. Give the stage's channel by name."
                    )

    def _share(self, decision: dict[str, Any]) -> None:
        self._shared = dataclasses.replace(
            self.request, cascade=calibrated(self.request.cascade, decision), recall=None
        )

    @contextmanager
    def _executor_on(self, image: Image) -> Iterator[Executor]:
        if self._executor is None:
            try:
                self._executor = self.executor_for(image)
            except InputError as error:
                raise SetupError(str(error)) from None
        yield self._executor
