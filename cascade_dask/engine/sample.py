"""Runs the last stage on a sample of blocks, and finds the objects that touch them, for calibration or an audit."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cascade_dask.engine.block_checks import verify
from cascade_dask.engine.merge.tree import merge_objects
from cascade_dask.engine.stage_scan import StageScan
from cascade_dask.geometry import Ints
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.image import Array
from cascade_dask.progress import Progress
from cascade_dask.results.claim import Claim

# A round may run this many blocks for each one drawn, and some more. Both are tuned guesses: small objects close well
# within the limit, and one that spans the image does not turn a sample into a dense run.
_ROUND_BLOCKS_PER_DRAWN = 6
_ROUND_EXTRA_BLOCKS = 64


class ObjectBlocks(NamedTuple):
    """The blocks that some objects lie in: an entry for each pair of an object's `id` and a `block`."""

    id: Ints
    block: Ints

    def where(self, kept: Array) -> ObjectBlocks:
        return ObjectBlocks(self.id[kept], self.block[kept])


def run_sample(
    scan: StageScan,
    sample: Ints,
    claim: Claim,
    table: str,
    progress: Progress,
    round_number: int | None = None,
    pay_for: Callable[[Ints], bool] = lambda ring: True,
) -> ObjectBlocks:
    """The objects that touch the blocks of `sample`: run those, follow their objects, and merge the pieces.

    What the scan's journal holds is not run again. All objects that the scan has met are written to `table`, under
    the ids that the result uses.

    Without a `round_number`, the sample is the one that the scan was made with, and objects are followed to their
    ends. With one, the sample is added to a scan that does not follow by itself, and objects are followed only for
    as long as that takes few blocks, and `pay_for` agrees to each ring of them.
    """
    if round_number is None:
        scan.resume()
        scan.run(progress)
    else:
        _run_round(scan, BlockSet.of(scan.stage_plan.tiling, sample), round_number, progress, pay_for)
    merged = merge_objects(scan.executor, scan, claim)
    blocks, ids = merged.members(merged.write_table(table)).T
    # The blocks that an object was followed into hold parts of others, which were not followed.
    touching = ids[np.isin(blocks, sample)]
    return ObjectBlocks(ids, blocks).where(np.isin(ids, touching))


def _run_round(
    scan: StageScan, sample: BlockSet, number: int, progress: Progress, pay_for: Callable[[Ints], bool]
) -> None:
    """Run `sample`, then the ring of blocks that its objects reach, and so on.

    A ring runs whole or not at all, so the blocks run do not depend on the order of tasks or on resuming.
    """
    most_blocks = len(scan.examined) + _ROUND_BLOCKS_PER_DRAWN * len(sample) + _ROUND_EXTRA_BLOCKS
    ring = sample - scan.examined
    for ring_number in itertools.count():
        if not ring or len(scan.examined) + len(ring) > most_blocks:
            return
        if ring_number and not pay_for(ring.ids()):
            return
        prefix = f"round{number}-{ring_number}"
        scan.frontier.add(ring)
        has_earlier_work = scan.resume(prefix)
        if has_earlier_work and ring_number == 0:
            verify(scan.executor, scan.stage_plan, scan.digests, str(scan.journal.folder))
        scan.run(progress, prefix)
        ring = scan.frontier.beyond - scan.examined
        scan.frontier.beyond = BlockSet(scan.stage_plan.tiling)
