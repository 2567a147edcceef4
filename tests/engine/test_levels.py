"""A level named by its size, which is computed where the image has none near it."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import blobs, pyramid, reference, write_ome
from skimage.measure import block_reduce

import cascade_dask as cd
from cascade_dask.detectors import Intensity
from cascade_dask.engine.stages import resolve_stages
from cascade_dask.geometry import Box

FINE = blobs((240, 300), sigma=5).astype(np.float32)


@pytest.fixture
def slide(tmp_path):
    return write_ome(tmp_path / "a.zarr", pyramid(FINE, [4], np.mean), chunks=64, scales=[[0.25] * 2, [1] * 2])


@pytest.mark.parametrize("size", [0.22, 0.25, 0.3, 0.36, 0.5, 0.7, 0.9, 1.1, 1.4, 2, 3, 5, 13])
def test_a_stage_sees_pixels_within_15_percent_of_the_size_asked(slide, size):
    (stage,) = resolve_stages(cd.Cascade([cd.Stage(Intensity(), f"{size} um")]), cd.open_image(slide))
    assert all(1 / 1.15 <= found / size <= 1.15 for found in stage.level.voxel_size)


@pytest.mark.parametrize(("size", "parts", "whole"), [(0.5, 1, 2), (0.375, 2, 3)])
@pytest.mark.parametrize(("method", "fold"), [("mean", np.mean), ("max", np.max)])
def test_the_objects_are_those_of_the_shrunk_image(run, slide, size, parts, whole, method, fold):
    shrunk = block_reduce(FINE.repeat(parts, 0).repeat(parts, 1).astype(np.float64), whole, fold)
    gate = cd.Stage(Intensity(), "1 um", 900)
    result = run([gate, cd.Stage(Intensity(), f"{size} um", 1000.01, block=17, downsample=method)], slide)
    labels = reference(shrunk, 1000.01)
    np.testing.assert_array_equal(result.labels, labels)
    np.testing.assert_allclose(result.objects["area_um2"], np.bincount(labels.ravel())[1:] * size**2)
    assert result.level().voxel_size == (size, size)
    assert result.summary["recipe"]["stage"][1]["level"] == f"{size} um"
    (multiscale,) = json.loads(Path(result.path, "labels.ome.zarr/zarr.json").read_text())["attributes"]["ome"][
        "multiscales"
    ]
    assert multiscale["datasets"][0]["coordinateTransformations"][0]["scale"] == [size, size]
    assert cd.evaluate(result, FINE > 1000).objects.recall > 0.9
    assert run([gate, cd.Stage(Intensity(), f"{size} um", 1000.01, block=17, downsample=method)], slide, result.path)


def test_no_voxel_depends_on_the_box_that_it_is_read_in():
    image = cd.open_image(blobs((5, 101, 87)))
    step = (2.0, 1.37, 1.37)
    source, whole = image.source(0, "mean", step), Box.of(image.level(0, step).shape)
    expected = source.read(whole, [0])
    for box in whole.tiles((2, 13, 7)):
        np.testing.assert_array_equal(source.read(box, [0]), expected[:, *box.slices])


def test_thick_planes_are_not_merged():
    image = cd.open_image(np.zeros((8, 64, 64), np.uint8), voxel_size=(5, 1, 1))
    (stage,) = resolve_stages(cd.Cascade([cd.Stage(Intensity(), "1.5 um")]), image)
    assert stage.level.voxel_size == (5, 1.5, 1.5)
