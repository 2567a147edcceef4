"""The demo's 3D U-Net on blocks of 64³ with a halo of 8: dense, by cascade, and by the paper's rule."""

import dataclasses

import numpy as np

import cascade_dask as cd
from benchmarks.common import WORKERS, report, scratch, speed_up, timed
from benchmarks.models import bare_seconds, prepare
from cascade_dask.demo.comparison import figures
from cascade_dask.demo.unet import train

SHAPE, SOMAS = (512, 1024, 1024), 15


def main():
    with scratch() as folder:
        cascade, centres = prepare(folder, SHAPE, SOMAS)
        train(folder / "coarse.safetensors", level=1)
        gate, fine = cascade.stages
        coarse = dataclasses.replace(fine.detector, path=folder / "coarse.safetensors")
        runs = {
            "dense": cascade.dense(),
            "cascade": cascade,
            "the paper's rule, a U-Net at level 1": cd.Cascade(
                [dataclasses.replace(fine, level=1, min_size=10, detector=coarse), fine], rule="chunk"
            ),
            "the paper's rule, a threshold at level 1": cd.Cascade(
                [dataclasses.replace(gate, level=1, threshold=400, min_size=10), fine], rule="chunk"
            ),
        }
        seconds, results = {}, {}
        for index, (name, chosen) in enumerate(runs.items()):
            args = (chosen, folder / "volume.zarr", folder / f"out-{index}")
            seconds[name], results[name] = timed(lambda args=args: cd.run(*args, workers=WORKERS, progress=False))
            found = figures(results[name], centres)
            calls = f"{found['gate_calls']} + {found['fine_calls']} calls"
            report(
                name,
                f"{seconds[name]:.1f} s, {calls}, recall {found['recall']:.2f}, precision {found['precision']:.2f}",
            )
        alone = cd.Cascade([dataclasses.replace(fine, block=None, halo=None)])
        options = {"recall": 0.99, "workers": WORKERS, "progress": False}
        learned, result = timed(lambda: cd.run(alone, folder / "volume.zarr", folder / "learned", **options))
        found = figures(result, centres)
        dense = results["dense"].objects
        spans = [
            [range(row[f"{a}_min"] // 64, (row[f"{a}_max"] - 1) // 64 + 1) for a in "zyx"]
            for _, row in dense.iterrows()
        ]
        share = len({(z, y, x) for zs, ys, xs in spans for z in zs for y in ys for x in xs}) / (np.prod(SHAPE) / 64**3)
        same = dense.equals(results["cascade"].objects)
        learned_same = dense.drop(columns="score").equals(result.objects.drop(columns="score"))
        bare = bare_seconds(folder, SHAPE, 64)
    ratio = seconds["dense"] / seconds["cascade"]
    report(
        f"cascade with a gate set by hand, against dense, objects in {share:.1%} of blocks",
        f"{ratio:.1f}×, the same table: {same}",
        "20×",
        ratio >= 20 and same,
    )
    speed_up("Gate set by hand: our dense run", ratio, 20)
    for name in list(runs)[2:]:
        ratio = seconds[name] / seconds["cascade"]
        speed_up(f"Gate set by hand: {name}", ratio, 3)
        report(f"cascade with a gate set by hand, against {name}", f"{ratio:.1f}×", "3×", ratio >= 3)
    ratio = seconds["dense"] / learned
    figure = f"{learned:.1f} s, {ratio:.1f}×, {found['fine_calls']} blocks, recall {found['recall']:.2f}"
    figure += f", the same table: {learned_same}"
    report("--recall 0.99 from the U-Net alone, against dense", figure, "12×", ratio >= 12 and learned_same)
    speed_up("--recall 0.99: our dense run", ratio, 12)
    ratio = bare / seconds["dense"]
    report("dense run's rate against the cropped network's alone", f"{ratio:.0%}", "90%", ratio >= 0.9)
