"""Trivial blocks a second, beside daisy. Every time is the median of three, and includes starting the workers.

We hand workers their blocks in batches, and daisy hands them out one by one. So daisy also runs with batches as its
blocks, and only that is a comparison of like with like.
"""

import contextlib

import daisy
import numpy as np

import cascade_dask as cd
from benchmarks.common import WORKERS, median_time, report, scratch, share_allocator, speed_up

SIDE, BLOCK = 400, 4
BATCH_SIDE = 50
"""In blocks. It makes 64 batches, so that handing them out costs daisy little and its workers still end together."""


def detector(block):
    return block


def by_daisy(image, batch_side):
    """Each block is cut out, scored and thresholded, as in our run. Nothing is journalled or merged."""

    def process(batch):
        voxels = image[batch.read_roi.to_slices()]
        for y, x in np.ndindex(batch_side, batch_side):
            block = voxels[y * BLOCK : (y + 1) * BLOCK, x * BLOCK : (x + 1) * BLOCK]
            assert not (detector(block) > 0.5).any()

    batch = daisy.Roi((0, 0), (batch_side * BLOCK,) * 2)
    task = daisy.Task(
        task_id="trivial",
        total_roi=daisy.Roi((0, 0), image.shape),
        read_roi=batch,
        write_roi=batch,
        process_function=process,
        read_write_conflict=False,
        max_workers=WORKERS,
    )
    assert daisy.run_blockwise([task], progress=False, summary=False, block_tracking=False, host="127.0.0.1")


def by_us(image):
    cascade = cd.Cascade([cd.Stage(detector, block=BLOCK, halo=0)])
    result = cd.run(cascade, image, "out", workers=WORKERS, overwrite=True, progress=False)
    assert result.summary["stages"][0]["blocks_run"] == SIDE**2


def main():
    share_allocator()
    blocks, image = SIDE**2, np.zeros((SIDE * BLOCK,) * 2, np.uint8)
    with scratch() as folder, contextlib.chdir(folder):
        singly = median_time(lambda: by_daisy(image, 1))
        batched = median_time(lambda: by_daisy(image, BATCH_SIDE))
        ours = median_time(lambda: by_us(image))
    report(f"ours, {blocks:,} blocks", f"{blocks / ours:,.0f} a second")
    figure = f"{blocks / singly:,.0f} a second; ours is {singly / ours:.1f}× as fast, which measures batching alone"
    report("daisy, block by block", figure)
    figure = f"{blocks / batched:,.0f} a second; ours is {batched / ours:.2f}× as fast"
    report(f"daisy, in batches of {BATCH_SIDE**2:,}", figure, "2×", batched / ours >= 2)
    speed_up("Trivial blocks: daisy, in batches", batched / ours, 2)
