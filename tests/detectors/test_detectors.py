"""The detectors that need no weights, on made-up and real images."""

import functools
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import blobs, reference, subset
from scipy import ndimage
from skimage.transform import resize

import cascade_dask as cd
from cascade_dask.detectors import Blob, Intensity, Mask, Tissue, View
from cascade_dask.errors import InputError

RECIPES = cd.__path__[0] + "/../deploy/recipes"


@pytest.fixture
def run(run):
    """Serial runs, since what is tested here does not depend on the workers."""
    return functools.partial(run, workers=0)


@pytest.mark.parametrize("dark", [False, True])
def test_blob_is_a_difference_of_gaussians_sized_in_microns(run, dark):
    image = blobs((20, 60, 60))
    sigma = 12 / (2 * np.sqrt(3)) / np.array([5, 2, 2])
    inner, outer = (ndimage.gaussian_filter(image / 1, sigma * k, mode="mirror", truncate=3) for k in (1, 1.6))
    result = run([cd.Stage(Blob("12 um", dark), 0, 60, block=17)], cd.open_image(image, voxel_size=(5, 2, 2)))
    np.testing.assert_array_equal(result.labels, reference(outer - inner if dark else inner - outer, 60))
    assert result.summary["objects"] > 10


def test_tissue_is_the_mean_chroma_and_ignores_every_grey(run):
    image = np.random.default_rng(0).integers(235, 245, (3, 90, 110), np.uint8)
    image[:, :20], image[:, 70:] = 0, 255
    image[:, 30:60, 20:70] = np.array([220, 150, 200])[:, None, None]
    chroma = ndimage.uniform_filter(np.ptp(image, axis=0) / 255, 13, mode="nearest")
    result = run([cd.Stage(Tissue(smooth=6), block=32)], cd.open_image(image, axes="cyx"))
    np.testing.assert_array_equal(result.labels, reference(chroma, 0.05))
    assert result.summary["objects"] == 1


@pytest.mark.parametrize("scale", [1 / 8, 1 / 3, 1, 2])
def test_a_mask_at_any_resolution(run, tmp_path, scale):
    small = np.random.default_rng(0).integers(0, 9, (int(48 * scale), int(72 * scale)))
    np.save(tmp_path / "mask.npy", small)
    wanted = small == 3
    wanted = (
        np.kron(wanted, np.ones((round(1 / scale),) * 2)) if scale <= 1 else wanted.reshape(48, 2, 72, 2).any((1, 3))
    )
    result = run([cd.Stage(Mask(tmp_path / "mask.npy", label=3), block=(1, 20, 20))], np.zeros((2, 48, 72), np.uint8))
    np.testing.assert_array_equal(result.labels, reference(np.stack([wanted] * 2)))


def test_a_mask_gates(run):
    image, mask = blobs((64, 64)), np.zeros((4, 4), bool)
    mask[1, 2] = True
    result = run([cd.Stage(Mask(mask), 3, margin=0), cd.Stage(Intensity(), 0, 1000, block=16)], image)
    assert np.argwhere(result.reasons[1].compute() == 1).tolist() == [[1, 2]]
    with pytest.raises(InputError, match="x and y swapped"):
        run([cd.Stage(Mask(np.ones((20, 30))))], np.zeros((300, 200)))


def test_the_somas_of_a_real_brain(run, shared):
    image = cd.open_image(shared / "data/somas/crop_planes_ch0.tif", voxel_size=(5, 2, 2))
    cascade = cd.load_cascade(f"{RECIPES}/somas.toml")
    found, dense = run(cascade, image).labels.compute(), run(cascade.dense(), image).labels.compute()
    np.testing.assert_array_equal(found, subset(dense, np.unique(dense[found > 0])))
    assert found.max() >= 0.99 * dense.max() > 100
    markers = ElementTree.parse(shared / "data/somas/cell_classification.xml").iter("Marker")
    points = np.array([[int(marker.findtext(f"Marker{axis}")) for axis in "ZYX"] for marker in markers])
    assert ndimage.maximum_filter(found, (3, 5, 5))[tuple(points.T)].astype(bool).mean() >= 0.9


@pytest.mark.parametrize("slide", ["slide-cmu", "slide-tcga"])
def test_the_tissue_of_real_slides(run, shared, slide):
    folder = shared / "data" / slide
    cascade = cd.load_cascade(f"{RECIPES}/tissue.toml")
    found = run(cascade, next(folder.glob("*.svs"))).labels.compute() > 0
    loose = resize(np.load(next(folder.glob("*.npy"))), found.shape, order=0)  # Dilated, with its holes filled.
    assert (found & loose).sum() > 0.97 * found.sum()
    assert (found & loose).sum() > 0.7 * loose.sum()


def test_outlines_of_a_series_are_loaded_anew_for_each_time(tmp_path):
    def square(time):
        ring = [[0, 0], [4 + time, 0], [4 + time, 4], [0, 4]]
        geometry = {"type": "Polygon", "coordinates": [ring], "plane": {"t": time}}
        return {"geometry": geometry, "properties": {"objectType": "detection"}}

    (tmp_path / "found.geojson").write_text(json.dumps([square(0), square(1)]))
    mask = Mask(tmp_path / "found.geojson")
    images = [cd.open_image(np.zeros((2, 8, 8), np.uint8), axes="tyx", time=time) for time in (0, 1)]
    first, second = (View(image, image.levels[0], (0,), cd.open_image) for image in images)
    assert [mask.load(view, "cpu").areas[()].inside.area for view in (first, second)] == [16, 20]
    assert mask.view_key(first) != mask.view_key(second)
