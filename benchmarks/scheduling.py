"""Trivial blocks a second, beside daisy. Both times include starting the workers."""

import contextlib

import daisy
import numpy as np

import cascade_dask as cd
from benchmarks.common import WORKERS, report, scratch, speed_up, timed

SIDE, BLOCK = 400, 4


def main():
    blocks = SIDE**2
    with scratch() as folder, contextlib.chdir(folder):
        whole, one = daisy.Roi((0, 0), (SIDE * BLOCK,) * 2), daisy.Roi((0, 0), (BLOCK,) * 2)
        task = daisy.Task(
            task_id="trivial",
            total_roi=whole,
            read_roi=one,
            write_roi=one,
            process_function=lambda block: None,
            read_write_conflict=False,
            max_workers=WORKERS,
        )
        options = {"progress": False, "summary": False, "block_tracking": False, "host": "127.0.0.1"}
        theirs, finished = timed(lambda: daisy.run_blockwise([task], **options))
        assert finished
        cascade = cd.Cascade([cd.Stage(lambda block: block, block=BLOCK, halo=0)])
        image = np.zeros((SIDE * BLOCK,) * 2, np.uint8)
        ours, result = timed(lambda: cd.run(cascade, image, "out", workers=WORKERS, progress=False))
        assert result.summary["stages"][0]["blocks_run"] == blocks
    report(f"daisy, {blocks:,} blocks, an empty function", f"{blocks / theirs:,.0f} a second")
    figure = f"{blocks / ours:,.0f} a second, {theirs / ours:.1f}×"
    report("ours, each also read, thresholded and journalled", figure, "2×", theirs / ours >= 2)
    speed_up("Trivial blocks: daisy", theirs / ours, 2)
