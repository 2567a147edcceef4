"""Sparse images, huge or of many looks. The benchmarks use them too."""

import functools

import numpy as np
import tensorstore
from helpers import write_ome

import cascade_dask as cd
from cascade_dask.audit import estimate
from cascade_dask.audit.sample import draw
from cascade_dask.detectors.base import InputSpec
from cascade_dask.engine.layout import lay_out
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.stages import resolve_stages
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.image import reduce


def planted(path, count, side=10**5, factors=(1, 16, 512), seed=0):
    """A cube of `side` voxels of which only the chunks near `count` objects of 3×3×3 exist. Gives their centres."""
    write_ome(path, [(-(-side // factor),) * 3 for factor in factors], chunks=64, scales=[[f] * 3 for f in factors])
    centres = np.random.default_rng(seed).integers(16, side - 16, (count, 3))
    for index, factor in enumerate(factors):
        level = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}/{index}"}).result()
        with tensorstore.Transaction() as batch:
            for centre in centres:
                box = tuple(slice((n - 1) // factor, (n + 1) // factor + 1) for n in centre)
                level.with_transaction(batch)[box] = 255
    return centres


def marked(block):
    """A stand-in for a perfect model. Scenes hide the truth in the lowest bit, which no coarse level shows."""
    return block & 1


def disc(look, random):
    """What one object adds to a background whose noise has a deviation of 100, and its mask."""
    radius = random.uniform(3, 5)
    mask = np.hypot(*np.ogrid[-5:6, -5:6]) < radius
    look = random.choice(["bright", "dark"]) if look == "mixed" else look
    added = {
        "bright": 1000 * random.lognormal(0, 0.5),
        "dim": random.uniform(220, 320),
        "dark": -random.uniform(400, 900),
        "textured": 700 * random.choice([-1, 1], (6, 6)).repeat(2, 0).repeat(2, 1)[:11, :11],
        "invisible": 0,
    }[look]
    return added * mask, mask


def scene(look, side, count, seed, background=None):
    """Three levels of a 2D image with `count` objects on an uneven background.

    `look` is a name that `disc` knows, or a function like it of the generator alone.
    """
    random = np.random.default_rng(seed)
    if background is None:
        wave = np.sin(np.arange(side, dtype=np.float32) / 150)
        background = 3000 + 300 * np.outer(wave, wave) + 100 * random.standard_normal((side, side), np.float32)
    truth = np.zeros(background.shape, bool)
    cells = random.choice((side // 24) ** 2, count, replace=False)
    corners = np.stack(np.divmod(cells, side // 24), axis=1) * 24 + random.integers(0, 8, (count, 2))
    for y, x in corners:
        added, mask = look(random) if callable(look) else disc(look, random)
        background[y : y + len(mask), x : x + len(mask)] += added
        truth[y : y + len(mask), x : x + len(mask)] = mask
    fine = background.clip(0, 65535).astype(np.uint16) & 0xFFFE | truth
    return [fine, reduce(fine, (2, 2), "mean"), reduce(fine, (4, 4), "mean")]


@functools.cache
def _audited_plan():
    cascade, image = cd.Cascade([cd.Stage(marked, block=4)]), cd.open_image(np.zeros((400, 400), np.uint8))
    return lay_out(cascade, image, resolve_stages(cascade, image), [ProbeResult(InputSpec(2))], None)[0]


def audit_trial(kind, seed):
    """A simulated run of 10,000 blocks whose audit samples 300. Gives the true recall and the audit's bounds."""
    random, plan = np.random.default_rng(seed), _audited_plan()
    order = random.permutation(10_000)
    examined, skipped = order[:6000], order[6000:]
    near, counts, found, crowding = skipped[:600], np.zeros(10_000), 1500, 1.0
    if kind == "even":  # A tenth of the skipped blocks hold a miss, and the gate gives no hint of which.
        counts[random.choice(skipped, 400, replace=False)] = 1
    elif kind == "clustered":  # In one patch of the image, several to a block, as the objects found are.
        patch = np.sort(skipped)[1000:1060]
        counts[patch], crowding = random.geometric(1 / 5, len(patch)), 9.0
    elif kind == "near":
        counts[near[random.random(600) < np.exp(-np.arange(600) / 100)]] = counts[skipped[-20:]] = 1
    elif kind == "wrong gate":  # Most objects are missed, and none of them is among the near misses.
        counts[skipped[600:]], found = random.poisson(0.5, 3400), 200
    else:
        counts[skipped[-8:]] = 1
    sample = draw(plan, BlockSet.of(plan.tiling, examined), near, 300, seed)
    held = counts[sample.blocks]
    return found / (found + counts.sum()), estimate.recall(found, int(held.sum()), sample.weights, held, crowding)
