"""`--recall 0.99` from the fine model alone: the calls that it takes and the recall that it reaches, over seeds.

This counts calls, not time. The model is a stand-in that reads the truth from each voxel's lowest bit, on blocks of 16²
with no halo. `network` times the same option with a real model.
"""

import os
import warnings

import numpy as np
import tifffile
from scenes import audit_trial, disc, marked, scene
from scipy import ndimage
from skimage.feature import peak_local_max

import cascade_dask as cd
from benchmarks.common import real_data, report, scratch, share_allocator, warm_client

SIDE, BLOCK, OBJECTS, RECALL = 5120, 16, 480, 0.99
SEEDS = range(int(os.environ.get("SEEDS", 20)))


def real_somas(data):
    """Scenes composed of real somas, in the plane of their centres, on a mosaic of real soma-free tissue."""
    stack = tifffile.imread(data / "somas/crop_planes_ch0.tif").astype(np.float32)
    contrast = ndimage.gaussian_filter(stack, (0.5, 1.5, 1.5)) - ndimage.gaussian_filter(stack, (1, 4, 4))
    peaks = peak_local_max(contrast, 3, threshold_abs=200, exclude_border=(1, 8, 8))
    crops = [stack[z, y - 7 : y + 8, x - 7 : x + 8] for z, y, x in peaks]
    distance = np.hypot(*np.ogrid[-7:8, -7:8])
    clear = np.argwhere(ndimage.maximum_filter(contrast, (1, 72, 72))[:, 32:-32, 32:-32] < 60)

    def look(random):
        crop = np.rot90(crops[random.integers(len(crops))], random.integers(4))
        return (crop - np.median(crop[distance > 7])) * np.clip((8 - distance) / 2, 0, 1), distance < 3.5

    def make(seed):
        corners = clear[np.random.default_rng(seed).integers(len(clear), size=(SIDE // 64, SIDE // 64))]
        tiles = [[stack[z, y : y + 64, x : x + 64] for z, y, x in row] for row in corners]
        return scene(
            look, SIDE, OBJECTS, seed, np.block([[tile - np.median(tile) + 500 for tile in row] for row in tiles])
        )

    return make


def fading(random):
    """The faintest of these sink into the noise."""
    mask = disc("invisible", random)[1]
    return mask * 400 * random.lognormal(0, 0.6), mask


def main():
    share_allocator()
    makers = {
        look: lambda seed, look=look: scene(look, SIDE, OBJECTS, seed)
        for look in ("bright", "dim", "dark", "textured", "mixed")
    }
    makers["fading"] = lambda seed: scene(fading, SIDE, OBJECTS, seed)
    if data := real_data():
        makers["real somas"] = real_somas(data)
    blocks = (SIDE // BLOCK) ** 2
    with scratch() as folder, warm_client() as client, warnings.catch_warnings(action="ignore"):
        for name, make in makers.items():
            recalls, fewer = [], []
            for seed in SEEDS:
                levels = make(seed)
                cascade = cd.Cascade([cd.Stage(marked, block=BLOCK, halo=0)], seed=seed)
                options = {"recall": RECALL, "client": client, "overwrite": True, "progress": False}
                summary = cd.run(cascade, levels, folder, **options).summary
                audit = summary["audit"] or {"blocks": 0, "blocks_followed": 0}
                recalls.append(summary["objects"] / OBJECTS)
                fewer.append(
                    blocks / (summary["stages"][-1]["blocks_run"] + audit["blocks"] + audit["blocks_followed"])
                )
            share = marked(levels[0]).reshape(SIDE // BLOCK, BLOCK, -1, BLOCK).any(axis=(1, 3)).mean()
            figure = f"median {np.median(fewer):.1f}×, least {min(fewer):.1f}×"
            measure = f"{name}, in {share:.1%} of {blocks:,} blocks: fewer calls of a stand-in model (not time)"
            report(measure, figure, "10×", np.median(fewer) >= 10)
            reached = sum(recall >= RECALL for recall in recalls)
            figure = f"{reached} of {len(SEEDS)} seeds, least {min(recalls):.3f}"
            report(f"{name}: recall of {RECALL}", figure, "19 of 20", reached >= 0.95 * len(SEEDS))
    for kind in ("even", "clustered", "near", "wrong gate", "rare"):
        trials = [audit_trial(kind, seed) for seed in range(200)]
        held = sum(bounds.low <= true <= bounds.high for true, bounds in trials)
        report(f"audit, {kind} misses: the interval holds the recall", f"{held} of 200", "184", held >= 184)
        if kind == "even":
            own = [max(b.high - b.estimate, b.estimate - b.low) for _, b in trials]
            far = [max(b.high - true, true - b.low) for true, b in trials]
            figure = f"median {np.median(far):.3f}, within 0.1 in {sum(d <= 0.1 for d in far)} of 200"
            figure += f"; at most {max(own):.3f} from the estimate"
            report(f"its farther end from the true recall of {trials[0][0]:.2f}", figure, "0.1", np.median(far) <= 0.1)
