"""How tightly calibrated gates and confident interiors hug real objects."""

import dataclasses
import warnings

import numpy as np
from networks import UNet, seeded, whole
from scenes import marked, scene

import cascade_dask as cd
from benchmarks.common import real_data, report, scratch, share_allocator, timed, warm_client
from benchmarks.real_data import CASES, RECIPES
from cascade_dask.detectors import Blob, Tissue


def brightest_somas(data, run, client):
    image = cd.open_image(data / "somas/signal_unlabelled.tif", voxel_size=(5, 2, 2))
    fine = cd.Stage(Blob("12 um"), 0, 240, min_size=10, block=(8, 32, 32))
    dense = run(cd.Cascade([fine]), image)
    holding = len(np.unique(np.argwhere(dense.labels.compute()) // fine.block, axis=0))
    for name, gates in (("a learned gate", []), ("a tuned blob gate", [cd.Stage(Blob("12 um"), 1)])):
        summary = run(cd.calibrate(cd.Cascade([*gates, fine]), image, client=client, progress=False), image).summary
        blocks = summary["stages"][-1]["blocks_run"]
        figure = f"{blocks} run, {holding} hold one: {blocks / holding:.2f}×"
        figure += f"; {summary['objects']} of {dense.summary['objects']} objects found"
        report(f"the brightest somas, {name}", figure, "2×", blocks <= 2 * holding)


def tissue(file, run):
    gate, fine = cd.load_cascade(RECIPES / "tissue.toml").stages
    fine = dataclasses.replace(fine, block=64)
    wide = dataclasses.replace(gate, detector=Tissue(smooth=4), accept=0.55, margin=0)
    dense = run(cd.Cascade([fine]), file).labels.compute() > 0
    calls, agreement = [], []
    for cascade in (cd.Cascade([gate, fine], rule="chunk"), cd.Cascade([wide, fine])):
        result = run(cascade, file)
        audit = result.summary["audit"] or {}
        extra = sum(audit.get(key, 0) for key in ("blocks", "blocks_followed", "accepted_blocks"))
        calls.append(result.summary["stages"][-1]["blocks_run"] + extra)
        agreement.append(np.mean((result.labels.compute() > 0) == dense))
    figure = f"{calls[1]} calls against {calls[0]}: {calls[0] / calls[1]:.2f}× fewer"
    figure += f"; {agreement[1]:.2%} of pixels agree with dense"
    report(
        f"{file.name}, accept against the paper's rule",
        figure,
        "2×, 99%",
        calls[0] >= 2 * calls[1] and agreement[1] > 0.99,
    )


def ungateable(run):
    """Objects that no coarse level shows. The stand-in for a perfect model also runs a 2D U-Net, for its cost."""
    network = seeded(UNet).eval()

    def costly(block):
        for _ in range(4):
            whole(network, block[None])
        return marked(block)

    levels, cascade = scene("invisible", 5120, 100, 0), cd.Cascade([cd.Stage(costly, block=64, halo=0, align=4)])
    run(cascade, [level[:256, :256] for level in levels[:1]])
    dense, _ = timed(lambda: run(cascade, levels))
    with warnings.catch_warnings(action="ignore"):
        ours, result = timed(lambda: run(cascade, levels, recall=0.99))
    figure = f"{ours:.1f} s against {dense:.1f} s: {ours / dense:.2f}×; {result.summary['objects']} of 100 objects"
    report("--recall on an image that cannot be gated", figure, "1.15×", ours / dense <= 1.15)


def main():
    share_allocator()
    with scratch() as folder, warm_client() as client:
        numbers = iter(range(100))

        def run(cascade, image, **options):
            return cd.run(cascade, image, folder / str(next(numbers)), client=client, progress=False, **options)

        ungateable(run)
        if (data := real_data()) is None:
            return
        brightest_somas(data, run, client)
        for name, file, _ in CASES:
            if name == "tissue":
                tissue(data / file, run)
