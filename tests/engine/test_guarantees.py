"""Guarantees 1 to 3 and 5, against scikit-image on the whole array."""

import numpy as np
import pandas as pd
import pytest
from helpers import blobs, box_mean, reference
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage.measure import regionprops_table

import cascade_dask as cd
from cascade_dask.detectors import Intensity
from cascade_dask.engine import groups


@pytest.fixture(autouse=True)
def groups_of_several_blocks(deep_tree, monkeypatch):
    monkeypatch.setattr(groups, "_GROUP_BLOCKS", 8)


@st.composite
def scenes(draw):
    ndim = draw(st.sampled_from([1, 2, 2, 3, 3]))
    longest = {1: 200, 2: 48, 3: 20}[ndim]
    shape = tuple(draw(st.sampled_from([1, 2, 5, *range(longest // 2, longest)])) for _ in range(ndim))
    block = tuple(draw(st.integers(max(n // 8, 1), max(n // 2, 2))) for n in shape)
    image = blobs(
        shape, draw(st.integers(0, 999)), draw(st.sampled_from([0, 0.7, 1.5])), draw(st.sampled_from([0.05, 0.15, 0.4]))
    )
    return image, block, draw(st.integers(1, ndim)), draw(st.sampled_from([0, 2, 7]))


@settings(max_examples=30)
@given(scenes(), st.booleans())
def test_dense_run_equals_scikit_image(run, scene, smooth):
    image, block, connectivity, min_size = scene
    detector, scores, threshold = (box_mean, box_mean(image), 900) if smooth else (Intensity(), image, 1000)
    stage = cd.Stage(detector, 0, threshold, min_size=min_size, block=block, halo=1)
    result = run(cd.Cascade([stage], connectivity), image)
    expected = reference(scores, threshold, min_size, connectivity)
    np.testing.assert_array_equal(result.labels.compute(), expected)
    assert result.objects["id"].tolist() == list(range(1, expected.max() + 1))
    assert result.objects["voxels"].tolist() == np.bincount(expected.ravel())[1:].tolist()


def test_a_region_of_a_crowded_image_stays_small(run):
    image = np.zeros((400, 400), np.uint8)
    image[np.ix_(np.arange(400) % 5 != 2, np.arange(400) % 5 != 2)] = 1  # Squares across every block border.
    result = run([cd.Stage(Intensity(), block=10)], image, region="y=200:210,x=200:210")
    assert result.summary["objects"] == 9
    assert result.summary["stages"][0]["blocks_run"] == 9


def test_the_table_equals_regionprops(run):
    image = np.stack([blobs((20, 40, 50), seed) for seed in (0, 1)])
    opened = cd.open_image(image, axes="czyx", voxel_size=(5, 2, 2))
    table = run([cd.Stage(lambda block: block / 2000, block=(7, 9, 11), channel=1)], opened).objects
    labels = reference(image[1], 1000)
    props = regionprops_table(labels, np.moveaxis(image, 0, -1), ["area", "centroid", "bbox", "intensity_mean"])
    assert len(table) > 10
    for axis, name in enumerate("zyx"):
        np.testing.assert_allclose(table[name], props[f"centroid-{axis}"])
        np.testing.assert_allclose(table[f"{name}_um"], props[f"centroid-{axis}"] * (5, 2, 2)[axis])
        np.testing.assert_array_equal(table[f"{name}_min"], props[f"bbox-{axis}"])
        np.testing.assert_array_equal(table[f"{name}_max"], props[f"bbox-{axis + 3}"])
    for channel in (0, 1):
        np.testing.assert_allclose(table[f"mean_intensity_{channel}"], props[f"intensity_mean-{channel}"])
    np.testing.assert_allclose(table["score"], props["intensity_mean-1"] / 2000)
    np.testing.assert_allclose(table["volume_um3"], props["area"] * 20)
    inner = np.zeros(labels.shape, bool)
    inner[1:-1, 1:-1, 1:-1] = True
    assert set(table["id"][table["touches_edge"]]) == set(labels[~inner]) - {0}


def test_workers_and_job_sizes_change_nothing(run):
    image = blobs((30, 60, 60), share=0.15)
    stages = [cd.Stage(Intensity(), 1, 1250), cd.Stage(lambda block: np.sqrt(block) / 7, 0, 4.5, block=6)]
    first, second = run(stages, image), run(stages, image, client=None, workers=3)
    assert first.summary["stages"][1]["blocks_followed"] > 20
    pd.testing.assert_frame_equal(first.objects, second.objects, check_exact=True)
    np.testing.assert_array_equal(first.reasons[1].compute(), second.reasons[1].compute())
    np.testing.assert_array_equal(first.labels.compute(), second.labels.compute())


def test_masks_say_why_each_block_ran(run):
    fine = np.zeros((32, 64), np.uint8)
    fine[10, 2:44] = 1
    coarse = np.zeros((8, 16), np.uint8)
    coarse[2, 0] = 1
    result = run(
        cd.Cascade([cd.Stage(Intensity(), 1, margin=0), cd.Stage(Intensity(), block=8)], audit=0), [fine, coarse]
    )
    expected = np.zeros((4, 8), np.uint8)
    expected[1, :6] = [1, 2, 2, 2, 2, 2]
    np.testing.assert_array_equal(result.reasons[1].compute(), expected)
    assert result.masks[0].all().compute()
    assert result.objects["voxels"].tolist() == [42]


def test_the_chunk_rule_sends_all_children_and_does_not_follow(run):
    fine = np.zeros((32, 64), np.uint8)
    fine[10, 2:44] = 1
    coarse = np.zeros((16, 32), np.uint8)
    coarse[5, 1] = 1
    result = run(cd.Cascade([cd.Stage(Intensity(), 1), cd.Stage(Intensity(), block=8)], rule="chunk"), [fine, coarse])
    assert np.argwhere(result.masks[1].compute()).tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert result.objects["voxels"].tolist() == [14]


@pytest.mark.parametrize(("axes", "per_plane"), [("tyx", False), ("zyx", True), ("tzyx", False)])
def test_objects_do_not_join_across_time_or_planes(run, axes, per_plane):
    image = blobs((5, 9, 30, 30)[-len(axes) :], share=0.2)
    cascade = cd.Cascade(
        [cd.Stage(Intensity(), 1, 1000, downsample="max"), cd.Stage(Intensity(), 0, 1000, block=7)], per_plane=per_plane
    )
    result = run(cascade, cd.open_image(image, axes=axes))
    frames = [reference(frame, 1000) for frame in image]
    before = np.cumsum([0, *(frame.max() for frame in frames)])
    np.testing.assert_array_equal(
        result.labels.compute(), [(f + n) * (f > 0) for f, n in zip(frames, before, strict=False)]
    )
    assert result.objects[axes[0]].tolist() == np.repeat(np.arange(len(image)), np.diff(before)).tolist()


def test_a_gate_may_be_coarser_in_time(run):
    fine = np.zeros((8, 16, 16), np.uint8)
    fine[[1, 5], 4, 4] = 1
    result = run(
        [cd.Stage(Intensity(), 1), cd.Stage(Intensity())],
        cd.open_image([fine, fine[4:].max(0) * np.uint8([[[0]], [[1]]])], axes="tyx"),
    )
    assert result.objects["t"].tolist() == [5]
    assert result.masks[1].compute().ravel().tolist() == [False] * 4 + [True] * 4


def test_a_last_stage_at_a_coarse_level_reports_level_0_positions(run):
    fine = np.zeros((64, 64), np.uint8)
    fine[8:16, 20:32] = 1
    result = run([cd.Stage(Intensity(), "2 um", min_size="20 um2")], cd.open_image(fine, voxel_size=0.5))
    row = result.objects.iloc[0]
    assert row[["voxels", "y", "x", "y_min", "y_max", "x_min", "x_max", "area_um2"]].tolist() == [
        6,
        11.5,
        25.5,
        8,
        16,
        20,
        32,
        24,
    ]
    assert result.labels.shape == (16, 16)
