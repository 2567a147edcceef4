"""Small blocks that share calls of the detector."""

import dataclasses

import numpy as np
import pipeline_cases
import pytest
import torch
from helpers import interrupted, reference, subset
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import UNet, gap, seeded, whole
from scipy import ndimage

import cascade_dask as cd
from cascade_dask import detectors as D
from cascade_dask.engine.calls import Cover
from cascade_dask.engine.plan import make_plan
from cascade_dask.executor.serial import SerialExecutor

GATE = cd.Stage(D.Intensity(), 0, 0.5, channel=1, margin=0)


def smoothed(block):
    return ndimage.gaussian_filter(block.astype(float), 1)


def discs(shape, centres, radius=6):
    """Bright discs on noise, and a channel that marks the middle of each."""
    image = np.zeros((2, *shape), np.float32)
    image[1, *np.transpose(centres)] = 1
    image[0] = np.random.default_rng(0).random(shape) + 10 * (ndimage.distance_transform_edt(image[1] == 0) < radius)
    return cd.open_image(image, axes="c" + "zyx"[-len(shape) :]), image[0]


def last_plan(shape, stage, voxel_size=None, **options):
    image = cd.open_image(np.zeros((2, *shape), np.float32), axes="c" + "zyx"[-len(shape) :], voxel_size=voxel_size)
    gate = dataclasses.replace(GATE, accept=options.pop("accept", None))
    return make_plan(cd.Cascade([gate, stage], **options), image, None, SerialExecutor()).last


def network(ndim=2, **options):
    return cd.Stage(D.Torch(seeded(UNet, ndim, 1, **options), activation="sigmoid"), channel=0)


@pytest.fixture(scope="module")
def cover():
    stage_plan = last_plan((3, 1000, 700), network())
    return stage_plan.tiling, Cover(stage_plan)


@settings(max_examples=40)
@given(st.integers(0, 2**16), st.floats(0.001, 1))
def test_each_block_is_in_one_call_and_no_cover_costs_more_than_the_plain_ones(cover, seed, share):
    tiling, cover = cover
    random = np.random.default_rng(seed)
    ids = np.unique(random.integers(tiling.blocks.count, size=int(share * tiling.blocks.count) + 1))
    calls = [call for area in cover.areas(ids) for call in cover.calls(area)]
    np.testing.assert_array_equal(np.sort(np.concatenate([call.ids for call in calls])), ids)
    for box, wanted in calls:
        assert box.holds(tiling.blocks.indices(wanted)).all()
        assert box.cells(tiling.per_area).size == 1 and np.less_equal(box.hi, tiling.blocks.shape).all()
    dense = cover.cost_ns(np.arange(tiling.blocks.count))
    assert cover.cost_ns(ids) <= 1.0001 * min(dense, 1.5 * len(ids) * cover.lone_block_ns)


def test_a_full_area_is_one_call_and_distant_blocks_get_their_own(cover):
    tiling, cover = cover
    corner = tiling.blocks.ids(np.array([(0, y, x) for y in range(16) for x in range(16)]))
    assert [call.box.shape for call in cover.calls(corner)] == [(1, 16, 16)]
    assert [call.box.shape for call in cover.calls(corner[[0, 1, 16, -1]])] == [(1, 2, 2), (1, 1, 1)]


def test_blocks_are_about_cubes_in_micrometres():
    assert last_plan((64, 300, 300), network(3), (5, 2, 2)).tiling.blocks.cell == (4, 16, 16)
    assert last_plan((64, 300, 300), network(3)).tiling.blocks.cell == (16, 16, 16)


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        (dataclasses.replace(network(), block=32), {}),
        (network(norm="Instance"), {}),
        (network(), {"rule": "chunk"}),
        (network(), {"accept": 0.9}),
        (cd.Stage(lambda block: block > 5, channel=0), {}),
        (cd.Stage(D.Blob(6), threshold=1, channel=0), {}),
    ],
    ids=["stated", "no halo is enough", "the paper's rule", "accept", "halo in doubt", "cheap"],
)
def test_some_stages_keep_one_call_a_block(stage, options):
    assert not last_plan((200, 200), stage, **options).tiling.shares_calls


@pytest.mark.parametrize(("margin", "is_small"), [(None, False), (0, True)])
def test_a_gate_from_labels_flags_large_blocks_until_it_is_tuned(tmp_path, margin, is_small):
    noise = np.random.default_rng(0).integers(0, 2000, (64, 64)).astype(np.uint16)
    gate = cd.Stage(pipeline_cases.forest([noise], tmp_path).detector, margin=margin)
    block = cd.plan(cd.Cascade([gate, network()]), np.tile(noise, (10, 10))).stages[-1].block
    assert (block == (32, 32)) == is_small


def test_a_function_is_given_little_more_than_its_objects(run):
    centres = [(40, 40), (47, 50), (300, 511), (900, 700), (1023, 5)]
    image, voxels = discs((1024, 1024), centres)
    result = run([GATE, cd.Stage(smoothed, threshold=5, channel=0)], image, workers=0, audit=0)
    np.testing.assert_array_equal(result.labels, reference(smoothed(voxels) > 5))
    stage = result.summary["stages"][-1]
    assert (stage["block"], stage["blocks_followed"] > 0, stage["blocks_run"] < 12) == ([32, 32], True, True)
    assert "block" not in result.summary["recipe"]["stage"][-1]


def test_a_function_that_reaches_further_on_real_objects_still_leaves_no_seam(run):
    def filled(block):
        return smoothed(block) + 10 * ndimage.binary_fill_holes(block > 5)

    image, voxels = discs((256, 256), [(100, 100)], radius=50)
    voxels[60:135, 85:115] = 0
    image = cd.open_image(np.stack([voxels, voxels > 5]).astype(np.float32), axes="cyx")
    result = run([GATE, cd.Stage(filled, threshold=5, channel=0)], image, workers=0)
    np.testing.assert_array_equal(result.labels, reference(filled(voxels) > 5))


@pytest.mark.parametrize(("shape", "ndim"), [((700, 531), 2), ((3, 300, 290), 2), ((40, 150, 171), 3)])
@pytest.mark.parametrize("region", [None, "x=0:100"])
def test_a_network_finds_the_objects_of_the_whole_image(run, tmp_path, shape, ndim, region):
    random = np.random.default_rng(1)
    image, voxels = discs(shape, random.integers(0, shape, (40, len(shape))), radius=4)
    module = seeded(UNet, ndim, 1)
    padded = np.pad(voxels, [(0, 0)] * (len(shape) - ndim) + [(0, n % 2) for n in shape[-ndim:]], "edge")
    logits = [whole(module, part[None], 0, 1)[0] for part in padded.reshape(-1, *padded.shape[-ndim:])]
    scores = torch.tensor(np.reshape(logits, padded.shape)).sigmoid().numpy()[tuple(map(slice, shape))]
    threshold = gap(scores, 0.003)
    stages = [GATE, cd.Stage(D.Torch(module, activation="sigmoid"), threshold=threshold, channel=0)]
    assert interrupted(lambda: run(stages, image, tmp_path / "out", region=region), records=2)
    result = run(stages, image, tmp_path / "out", region=region)
    labels, dense = np.asarray(result.labels), reference(scores > threshold)
    np.testing.assert_array_equal(labels, subset(dense, np.unique(dense[labels > 0])))
    assert 0 < result.summary["stages"][-1]["blocks_run"] < result.summary["stages"][-1]["blocks_total"]
    assert result.count
    np.testing.assert_array_equal(run(stages, image, region=region, workers=0).reasons[1], result.reasons[1])
