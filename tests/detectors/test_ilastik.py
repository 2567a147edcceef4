"""ilastik projects: real ones against ilastik's own output, and a made-up one for what those leave out."""

import json

import h5py
import imagecodecs
import numpy as np
import pytest
from helpers import blobs, reference

import cascade_dask as cd
from cascade_dask.detectors import Ilastik
from cascade_dask.detectors.pixels.project import read_project
from cascade_dask.detectors.pixels.trees import Classifier
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box

FORESTS = "PixelClassification/ClassifierForests"
LEAF = 0x40000000
IMAGE = blobs((3, 40, 50))


@pytest.mark.parametrize(
    ("name", "source", "axes", "result"),
    [
        ("PixelClass", "1channel.png", "yx", "1channel_pc1xyc"),
        ("2464_PixelClassification_xy_input", "1channel.png", "yx", "1channel_pc1xy"),
        ("PixelClass3Channel", "3channel.png", "yxc", "3channel_pc3c"),
        ("PixelClass3D", "3D.npy", "zyxc", "3D_pc3d"),
        ("PixelClass3D_2D_3D_feature_mix", "3D.npy", "zyxc", "3D_pc3d2dfm"),
    ],
)
def test_real_projects_give_ilastiks_classes(run, shared, name, source, axes, result):
    folder = shared / "data/ilastik"
    expected, path = np.load(folder / f"res-Data_{result}.npy"), folder / f"Data_{source}"
    image = cd.open_image(np.load(path) if path.suffix == ".npy" else imagecodecs.imread(path), axes=axes)
    whole = Box.of(image.levels[0].shape)
    classes = [Classifier(*read_project(folder / f"{name}.ilp", label)[:2]) for label in range(expected.shape[-1])]
    scores = np.stack([one.scores(image.read(0, whole), whole, None) for one in classes], -1)
    assert np.mean(scores.argmax(-1) != expected.argmax(-1)) < 1e-4
    assert np.mean(np.abs(scores - expected).max(-1) < 1e-4) > 0.998
    found = run([cd.Stage(Ilastik(folder / f"{name}.ilp", "label 2"), block=45)], image)
    np.testing.assert_array_equal(found.labels, reference(scores[..., 1]))


@pytest.mark.parametrize("name", ["PixelClassNoClassifier", "PixelClassNoData"])
def test_untrained_projects_say_so(shared, name):
    with pytest.raises(InputError, match=r"no trained classifier.*Live Update"):
        read_project(shared / f"data/ilastik/{name}.ilp", 0)


def test_an_old_project_without_a_shape_is_read_as_planes(shared):
    project = read_project(shared / "data/ilastik/mitocheckPixelClassification.ilp", 1)
    assert (project.features.columns, project.features.halo, project.channels) == (49, (0, 38, 38), 1)


@pytest.fixture
def project(tmp_path):
    """One tree, which calls a voxel the third class where its value, barely smoothed, is 1000.5 or more."""
    with h5py.File(tmp_path / "made.ilp", "w") as file:
        content = {
            "workflowName": "Pixel Classification",
            "Input Data/infos/lane0000/Raw Data/axistags": json.dumps({"axes": [{"key": key} for key in "zyx"]}),
            "Input Data/infos/lane0000/Raw Data/shape": [3, 40, 50],
            "FeatureSelections/FeatureIds": [b"HessianOfGaussianEigenvalues", b"GaussianSmoothing"],
            "FeatureSelections/Scales": [0.1, 1.6],
            "FeatureSelections/SelectionMatrix": [[False, True], [True, False]],
            "FeatureSelections/ComputeIn2d": [True, False],
            "PixelClassification/LabelNames": [b"glass", b"unused", "Zellkörper".encode()],
            f"{FORESTS}/known_labels": [1, 3],
            f"{FORESTS}/Forest0000/_ext_param/column_count_": [3.0],
            f"{FORESTS}/Forest0000/_options/predict_weighted_": [0.0],
            f"{FORESTS}/Forest0000/Tree_0/topology": [3, 2, 0, 0, 7, 9, 2, LEAF, 2, LEAF, 5],
            f"{FORESTS}/Forest0000/Tree_0/parameters": [1, 1000.5, 1, 1, 0, 1, 0, 1],
        }
        for name, value in content.items():
            file[name] = value
    return tmp_path / "made.ilp"


def test_thin_stacks_fall_back_to_planes_and_unused_labels_keep_their_numbers(run, project):
    for label in (2, "zellkörper"):
        np.testing.assert_array_equal(run([cd.Stage(Ilastik(project, label))], IMAGE).labels, reference(IMAGE, 1000))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("workflowName", "Object Classification (from pixel classification)", "must be a 'Pixel Classification' one"),
        ("workflowName", None, "not an ilastik project"),
        (FORESTS, None, "no trained classifier"),
        (f"{FORESTS}/pickled_classifier", "never loaded", "pickled"),
        (f"{FORESTS}/Forest0000/_ext_param/column_count_", [9.0], "takes 9 features"),
        (f"{FORESTS}/Forest0000/Tree_0/topology", [3, 2, 0, 0, 2, 2, 2], "a loop"),
        (f"{FORESTS}/Forest0000/Tree_0/topology", [3, 2, 1, 0], "neither a threshold nor a leaf"),
        (f"{FORESTS}/Forest0000/Tree_0/topology", [3, 2, 0, 0, 7, 9, 77, LEAF, 2, LEAF, 5], "damaged"),
        ("FeatureSelections/FeatureIds", [b"Gabor", b"GaussianSmoothing"], "'Gabor' is unknown"),
    ],
)
def test_other_projects_are_refused(project, name, value, message):
    with h5py.File(project, "r+") as file:
        file.pop(name, None)
        if value is not None:
            file[name] = value
    with pytest.raises(InputError, match=message):
        cd.plan(cd.Cascade([cd.Stage(Ilastik(project, 2))]), IMAGE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"label is not set.*0 \('glass'\), 1 \('unused'\)"),
        ({"label": 3}, "label is 3"),
        ({"label": 1}, "has no strokes"),
        ({"label": 2, "pixel_size": "500 nm"}, "pixels of 0.5 µm, but the stage has pixels of 2 µm"),
    ],
)
def test_wrong_settings_are_refused(project, options, message):
    with pytest.raises(InputError, match=message):
        cd.plan(cd.Cascade([cd.Stage(Ilastik(project, **options))]), cd.open_image(IMAGE, voxel_size=2))
