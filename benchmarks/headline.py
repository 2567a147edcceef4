"""Real pixels at their real density, with nothing set by hand: a calibrated cascade against the dense run.

Every time is that of a whole command. `python -m benchmarks.headline [WORD ...]` runs the rows whose name holds a word.
CASCADE_DASK_MODELS names a folder that keeps the networks and the images for next time.
"""

import itertools
import os
import sys
from pathlib import Path

import numpy as np
import zarr

import cascade_dask as cd
from benchmarks.common import WORKERS, command, median_time, real_data, report, scratch, speed_up, timed
from benchmarks.headline_cases import CASES
from cascade_dask.engine.calls import Cover
from cascade_dask.engine.plan import make_plan
from cascade_dask.executor.serial import SerialExecutor
from cascade_dask.geometry import Box

RECALL = 0.99
ONE_COMMAND_TARGETS = {"composed brain": 10}
NEVER_SLOWER = 0.9


def main(words=()):
    if not (data := real_data()):
        return
    with scratch() as spare:
        kept = Path(os.environ.get("CASCADE_DASK_MODELS", spare))
        for name, make in CASES.items():
            if not words or any(word in name for word in words):
                with scratch() as folder:
                    compare(name, make(data, kept), folder)
        if not words or "cheap" in words:
            CASES["real somas"](data, kept)
            cheap_last_stages(data, kept)


def cheap_last_stages(data, folder):
    """`--recall` must not slow down a last stage that costs no more than a gate."""
    (folder / "model.py").write_text("def score(block):\n    return block > 900\n")
    detectors = {
        "blob": 'threshold = 100\ndetector = { kind = "blob", diameter = "12 um" }',
        "a threshold as a function": 'detector = { kind = "function", target = "model:score" }',
    }
    images = {"the soma crop": data / "somas/crop_planes_ch0.tif", "the mirrored somas": folder / "somas-timed.zarr"}
    for (name, stage), (size, image) in itertools.product(detectors.items(), images.items()):
        (folder / "cheap.toml").write_text(f"[[stage]]\nmin_size = 20\n{stage}\n")
        with scratch() as out:
            args = ("run", folder / "cheap.toml", image, "--voxel-size", "5,2,2", "--overwrite", "-o")
            dense = median_time(lambda args=args, out=out: command(*args, out / "dense"))
            ours = median_time(lambda args=args, out=out: command(*args, out / "one", "--recall", RECALL))
            counts = " of ".join(f"{cd.open_result(out / way).count:,}" for way in ("one", "dense"))
        figure = f"{ours:.1f} s against {dense:.1f} s, {dense / ours:.2f}×; {counts} objects"
        report(f"--recall with {name} on {size}", figure, f"{NEVER_SLOWER}×", dense / ours >= NEVER_SLOWER)


def compare(name, case, folder):
    cd.save_cascade(case.alone, folder / "alone.toml")

    def run(recipe, out, *options):
        args = (folder / recipe, case.timed_image, "-o", folder / out, "--workers", WORKERS, *options)
        seconds, _ = timed(lambda: command("run", *args))
        return seconds, cd.open_result(folder / out)

    dense_seconds, dense = run("alone.toml", "dense")
    share = dense.summary["stages"][0]["worker_seconds"] / WORKERS / dense_seconds
    report(f"{name}, dense", f"{dense_seconds:.1f} s, {share:.0%} of it in the scan; {dense.count:,} objects")
    floor = floor_share(case, dense)
    report("  behind a perfect gate, the network's arithmetic", f"{floor:.1%} of dense, or {1 / floor:.1f}×")

    args = (folder / "alone.toml", case.calibration_image, "-o", folder / "tuned.toml", "--workers", WORKERS)
    seconds, _ = timed(lambda: command("calibrate", *args, "--recall", RECALL))
    gates = cd.load_cascade(folder / "tuned.toml").stages[:-1]
    chosen = ", ".join(f"{gate.detector.kind} at {gate.level}" for gate in gates)
    report("  calibrating on other pixels", f"{seconds:.1f} s; the gate is {chosen or 'none'}")
    seconds, result = run("tuned.toml", "tuned") if gates else (dense_seconds, dense)
    judge(name, "with that recipe", seconds, result, dense_seconds, dense, case.target)
    seconds, result = run("alone.toml", "one", "--recall", RECALL)
    judge(
        name,
        "as one --recall command",
        seconds,
        result,
        dense_seconds,
        dense,
        ONE_COMMAND_TARGETS.get(name, NEVER_SLOWER),
    )
    report("    the speed-up that it printed", f"{result.summary['calibration']['speed_up']:.1f}×")


def judge(name, way, seconds, result, dense_seconds, dense, target):
    columns = ["voxels", *(f"{axis}_{end}" for axis in dense.axes for end in ("min", "max"))]
    same = len(dense.objects.merge(result.objects, on=columns))
    *gates, last = result.summary["stages"]
    audit = result.summary["audit"] or {"seconds": 0}
    ratio = dense_seconds / seconds
    figure = f"{seconds:.1f} s, {ratio:.2f}×, recall {same / dense.count:.4f}, {result.count - same} other objects"
    report(f"  {way}", figure, f"{target}×", ratio >= target and same >= RECALL * dense.count)
    parts = f"gate {sum(gate['seconds'] for gate in gates):.1f} s, last stage {last['seconds']:.1f} s"
    kinds = [stage["detector"]["kind"] for stage in result.summary["recipe"]["stage"][:-1]]
    report(
        "    of that",
        f"{parts} on {last['blocks_run'] / last['blocks_total']:.1%} of blocks, audit {audit['seconds']:.1f} s {kinds}",
    )
    speed_up(f"{name.capitalize()}, {way}", ratio, target)


def floor_share(case, dense):
    """The counted cost of the calls that cover just the objects' blocks, as a share of the dense run's."""
    image = cd.open_image(case.timed_image)
    last = make_plan(case.alone, image, None, SerialExecutor(), for_calibration=True).last
    blocks = last.tiling.blocks
    labels = zarr.open_array(f"{dense.path}/labels.ome.zarr/0", mode="r")
    held = []
    for box in Box.of(labels.shape).tiles(labels.shards):
        held.append(np.unique(blocks.ids((np.argwhere(labels[box.slices]) + box.lo) // blocks.cell)))
    cover = Cover(last)
    return cover.cost_ns(np.unique(np.concatenate(held))) / (blocks.count * cover.dense_block_ns)


if __name__ == "__main__":
    main(sys.argv[1:])
