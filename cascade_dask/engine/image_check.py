"""The one check for a changed image: all that a run has read is read again, and compared with its checksums.

A `ImageStamp` that shows the image's files to be untouched only saves that reading. It never refuses a run.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from cascade_dask.engine.journal import DAMAGE, Journal
from cascade_dask.engine.mask_check import MaskRecord, large_masks
from cascade_dask.engine.plan import Plan
from cascade_dask.engine.read_log import ReadLog, Voxels
from cascade_dask.engine.stages import ResolvedStage
from cascade_dask.errors import InputError
from cascade_dask.executor.base import Executor
from cascade_dask.geometry import Box
from cascade_dask.image import Image
from cascade_dask.image.checksums import checksum
from cascade_dask.image.stamp import ImageStamp
from cascade_dask.progress import Progress
from cascade_dask.results.claim import Claim
from cascade_dask.retry import retried
from cascade_dask.storage import names
from cascade_dask.storage.folder import Folder

_RECORDS_PER_PART = 256
_TASKS_PER_SLOT = 4
_SPOT_CHECKS = 8
_STAMP = f"{names.CHECKSUMS}/stamp.json"
_JOURNAL_LAYOUT = 4
"""Raised whenever the files for resuming change. Results still open, but runs of another layout cannot go on."""
_REMEDY = "Give a new folder, or overwrite (--overwrite) to replace it."


class ImageCheck:
    """Keeps one attempt at a run from mixing the voxels of two images, or from answering for another one."""

    def __init__(self, executor: Executor, image: Image, claim: Claim, progress: Progress) -> None:
        self.executor = executor
        self.image = image
        self.claim = claim
        self.progress = progress
        self.stamp = ImageStamp.of(image)
        self.masks: list[MaskRecord] = []

    def require_same(self, stages: Sequence[ResolvedStage]) -> None:
        """Before an earlier attempt's work is used: refuse if the image or a mask is no longer what that one read."""
        if self.claim.is_new:
            return
        folder = self.claim.folder
        saved = folder.read_json(_STAMP)
        records = Journal.of(self.claim).all_records()
        if saved is None and not records and names.SUMMARY not in folder.names():
            return  # It was stopped before it read anything.
        if saved is None:
            raise InputError(
                f"{folder} has no record of the voxels that its run read ({_STAMP}), so the image cannot "
                f"be shown to be the same. A finished result still opens. {_REMEDY}"
            )
        if saved.get("journal") != _JOURNAL_LAYOUT:
            raise InputError(
                f"{folder} holds a run of another release of cascade-dask, which this one cannot resume or check. "
                f"A finished result still opens. {_REMEDY}"
            )
        parts = _parts(self.claim.folder)
        if len(parts) < saved["parts"]:
            raise InputError(f"{folder} has lost some of its {names.CHECKSUMS}. The result still opens. {_REMEDY}")
        self.masks = saved["masks"]
        self._compare_masks(stages)
        if self.stamp.vouches_for(saved["stamp"]):
            return
        self._compare([*parts, *records])
        if self.stamp.saved != saved["stamp"]:
            folder.write_json(_STAMP, saved | {"stamp": self.stamp.saved})

    def begin(self, plan: Plan) -> None:
        """Start to write. A new run notes the stamp of its image, and the part of each large mask that it uses."""
        records = []
        for number, mask in enumerate(large_masks([stage_plan.stage for stage_plan in plan.stages])):
            box = mask.used_by(plan.stages[mask.stage.index])
            # Calibration can move a mask to a level whose blocks reach further.
            known = _box_of(self.masks[number]) if self.masks else None
            if known is not None and known.union(box) == known:
                records.append(self.masks[number])
            else:
                records.append(mask.record(self.executor, box.union(known or box)))
        self.claim.begin()
        saved = self.claim.folder.read_json(_STAMP)
        if saved is None or records != self.masks:
            self.masks = records
            self._save(0 if saved is None else saved["parts"])

    def finish(self) -> None:
        """Before the journal goes: keep its checksums, and fail if the image changed under this attempt."""
        records = Journal.of(self.claim).all_records()
        now = ImageStamp.of(self.image)
        if now.digest != self.stamp.digest:
            self.executor.send_again(self.image)
            self._compare([*_parts(self.claim.folder), *records])
            self.stamp = now
        batches = [records[i : i + _RECORDS_PER_PART] for i in range(0, len(records), _RECORDS_PER_PART)]
        calls = [
            (self.claim, batch, f"{names.CHECKSUMS}/part-{self.claim.token}-{number}.npz")
            for number, batch in enumerate(batches)
        ]
        self.executor.map(keep_checksums, calls)
        self._save(len(_parts(self.claim.folder)))

    def _save(self, parts: int) -> None:
        saved = {"stamp": self.stamp.saved, "parts": parts, "journal": _JOURNAL_LAYOUT, "masks": self.masks}
        self.claim.folder.write_json(_STAMP, saved)

    def _compare_masks(self, stages: Sequence[ResolvedStage]) -> None:
        folder = self.claim.folder
        masks = large_masks(stages)
        if len(masks) != len(self.masks):
            raise InputError(f"{folder} has no checksum of its mask. A finished result still opens. {_REMEDY}")
        for mask, saved in zip(masks, self.masks, strict=True):
            if mask.record(self.executor, _box_of(saved))["checksum"] != saved["checksum"]:
                raise InputError(
                    f"{folder} holds another run: the mask of stage {mask.stage.index} has changed. {_REMEDY}"
                )

    def _compare(self, files: list[str]) -> None:
        """Repeat the reads that `files` list. A task gets several files if they are many, or else a share of one."""
        if not files:
            return
        self.progress.start("checking the image")
        wanted = _TASKS_PER_SLOT * max(self.executor.slots(), 1)
        per_task = min(math.ceil(len(files) / wanted), _RECORDS_PER_PART)
        shares = math.ceil(wanted / len(files))
        calls = [
            (self.image, self.claim.folder, files[first : first + per_task], share, shares)
            for first in range(0, len(files), per_task)
            for share in range(shares)
        ]
        self.executor.map(compare_checksums, calls, doing="reading again what the run has read")
        self.progress.finish("its voxels are those that the run read")


def has_changed(image: Image, folder: Folder) -> bool:
    """Whether a few of the reads of the finished run in `folder` now give other voxels. False proves nothing."""
    saved = folder.read_json(_STAMP)
    if saved is None or ImageStamp.of(image).vouches_for(saved["stamp"]):
        return False
    log = ReadLog.join(_read_log(folder, name) for name in _parts(folder)[:1])
    spot_checks = itertools.islice(log, 0, None, max(len(log) // _SPOT_CHECKS, 1))
    return _first_change(image, spot_checks) is not None


def _box_of(record: MaskRecord) -> Box:
    return Box.between(record["lo"], record["hi"])


def _parts(folder: Folder) -> list[str]:
    return [name for name in folder.own_files(names.CHECKSUMS) if name.endswith(".npz")]


def _read_log(folder: Folder, name: str) -> ReadLog:
    try:
        with folder.arrays(name) as arrays:
            return ReadLog.from_arrays(arrays)
    except DAMAGE:
        if name.startswith(names.JOURNAL):
            return ReadLog({})  # The blocks of a damaged record run again.
        raise InputError(f"{folder}/{name} is damaged. The result still opens. {_REMEDY}") from None


def keep_checksums(claim: Claim, records: list[str], name: str) -> None:
    """Copy the checksums in the journal's `records` to the file `name`, which outlasts the journal."""
    log = ReadLog.join(_read_log(claim.folder, record) for record in records)
    claim.confirm()
    claim.folder.write_arrays(name, log.arrays(), durable=True)


def compare_checksums(image: Image, folder: Folder, files: list[str], share: int, shares: int) -> None:
    """Repeat one of `shares` equal parts of the reads that `files` hold."""
    log = ReadLog.join(_read_log(folder, name) for name in files)
    reads = itertools.islice(log, len(log) * share // shares, len(log) * (share + 1) // shares)
    if where := _first_change(image, reads):
        raise InputError(f"{folder} holds another run: the image's voxels have changed in {where}. {_REMEDY}")


def _first_change(image: Image, reads: Iterable[tuple[Voxels, Box, int]]) -> str | None:
    """Where the first of `reads` lies that no longer has its checksum."""
    for voxels, box, expected in reads:
        source = image.source(voxels.level, voxels.downsample, voxels.step)
        where = f"{box.describe(image.axes)} of level {voxels.level}"
        found = retried(lambda: source.read(box, voxels.channels), lambda: f"{where}: reading failed")  # noqa: B023
        if checksum(found) != expected:
            return where
    return None
