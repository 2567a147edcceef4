"""How the images of a cohort share one cluster, and one calibration."""

from __future__ import annotations

import dataclasses
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from cascade_dask.calibration.fit import FEWEST_OBJECTS
from cascade_dask.calibration.tune import calibrated
from cascade_dask.errors import CascadeError, ClusterError, InputError, SetupError
from cascade_dask.image import Image
from cascade_dask.jobs.single import Request
from cascade_dask.results import names
from cascade_dask.results.claim import Claim
from cascade_dask.runtime.progress import Progress

if TYPE_CHECKING:
    from cascade_dask.runtime.pool import Pool

Row = dict[str, Any]

# Each image in flight costs every worker a cache of chunks, and a long one keeps the cluster busy by itself.
_MOST_AT_ONCE, _SHORT_S = 4, 60.0


class Runner:
    """The cluster starts with the first image that opens."""

    def __init__(self, request: Request, held: Claim, pool_for: Callable[[Image], Pool]) -> None:
        self.request, self.claim, self.pool_for = request, held, pool_for
        self.bad_input: set[str] = set()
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

    def run_all(self, openers: Mapping[str, Callable[[], Image]], shown: Progress, overall: Progress) -> dict[str, Row]:
        """Images run alone until one has finished and any calibration is settled. Then short ones overlap, since
        much of their time goes on steps that leave most workers idle.
        """
        rows: dict[str, Row] = {}
        waiting, suspects, running = deque(openers), deque[str](), dict[Future[Row], tuple[str, float]]()
        overall.start("cohort", "images")
        with ThreadPoolExecutor(_MOST_AT_ONCE) as threads, self._stopping():
            is_short = False
            while waiting or running or suspects:
                overall.update(len(rows), len(openers))
                while waiting and is_short and len(running) < _MOST_AT_ONCE:
                    name = waiting.popleft()
                    running[threads.submit(self._run, name, openers[name], Progress())] = name, time.monotonic()
                if not running:
                    overall.note(name := (waiting or suspects).popleft())
                    shown.subject(f"{name} ({len(rows) + 1} of {len(openers)})")
                    started, rows[name] = time.monotonic(), self._run(name, openers[name], shown)
                    is_settled = rows[name]["status"] == "finished" and not (self.request.recall and not self._shared)
                    is_short = is_settled and time.monotonic() - started < _SHORT_S
                    continue
                shown.subject(f"{len(rows)} of {len(openers)} images done")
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
                    shown.subject(f"{name} ({len(rows)} of {len(openers)})")
                    shown.start(row["status"])
                    shown.finish(row.get("error") or f"{row['objects']:,} objects, {row['seconds']:.1f} s")
        return rows

    @contextmanager
    def _stopping(self) -> Iterator[None]:
        """Only this thread sees a Ctrl-C, and the others must end before their cluster does."""
        try:
            yield
        finally:
            if self._pool is not None:
                self._pool.stop()

    def _run(self, name: str, opened: Callable[[], Image], progress: Progress) -> Row:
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
            self.bad_input.update([name] * isinstance(error, InputError))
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
        with self._pool.branch() as pool:
            yield pool


def _in_microns(decision: dict[str, Any], image: Image) -> dict[str, Any]:
    """Gates' levels by their size, since the same level number means different things in different files."""
    sizes = [level.voxel_size[-1] for level in image.ladder() if level.voxel_size]
    for gate in decision["gates"]:
        if sizes and sizes.index(sizes[gate["level"]]) == gate["level"]:
            gate["level"] = f"{sizes[gate['level']]:.6g} um"
    return decision
