"""The forest engine against scikit-learn, and the model file that carries it."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import blobs, reference
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from sklearn.ensemble import RandomForestClassifier

import cascade_dask as cd
from cascade_dask.detectors import Forest, UNet
from cascade_dask.detectors.model_file import Card, write_model
from cascade_dask.detectors.pixels.features import FAMILIES, Features
from cascade_dask.detectors.pixels.trees import Classifier, Trees
from cascade_dask.errors import InputError, RunError
from cascade_dask.geometry import Box

SELECTION = [(family, 1.6, True) for family in FAMILIES]
FEATURES = Features.of(SELECTION, 1)
CLEAN = blobs((18, 70, 75), share=0.03)
IMAGE = (CLEAN + np.random.default_rng(1).normal(0, 150, CLEAN.shape)).clip(0).astype(np.uint16)
WHOLE = Box.of(IMAGE.shape)


@pytest.fixture(scope="module")
def values():
    return FEATURES.at(IMAGE[None], np.argwhere(np.ones(IMAGE.shape)))


def grown(values, step=61, **options):
    return RandomForestClassifier(24, random_state=0, **options).fit(values[::step], CLEAN.ravel()[::step] > 1000)


@pytest.fixture(scope="module")
def forest(values):
    return grown(values)


@pytest.fixture
def model(tmp_path, forest):
    card = Card("forest", 1, "uint16", (1.0,) * 3, (2.0,) * 3, FEATURES.halo, {"features": SELECTION})
    write_model(tmp_path / "forest.safetensors", card, vars(Trees.from_sklearn(forest)))
    return tmp_path / "forest.safetensors"


@pytest.mark.parametrize("options", [{}, {"min_samples_leaf": 7}, {"max_samples": 12}], ids=["pure", "mixed", "stumps"])
@pytest.mark.filterwarnings("ignore:Using the fractional value", "ignore:The number of samples")
def test_scores_are_scikit_learns_and_shortcuts_change_none_above_the_threshold(values, options):
    forest = grown(values, **options)
    classifier = Classifier(FEATURES, Trees.from_sklearn(forest))
    exact = classifier.scores(IMAGE[None], WHOLE, None)
    np.testing.assert_allclose(exact.ravel(), forest.predict_proba(values)[:, 1], atol=2e-6)
    for threshold in (-1, 0, 0.05, 0.25, 0.5, 0.9, 1):
        quick = classifier.scores(IMAGE[None], WHOLE, threshold)
        np.testing.assert_array_equal(quick, np.where(exact > np.float32(threshold), exact, 0))


def test_most_of_a_sparse_image_needs_no_tree(values, forest):
    classifier = Classifier(FEATURES, Trees.from_sklearn(forest))
    found = classifier.scores(IMAGE[None], WHOLE, 0.5) > 0.5
    np.testing.assert_array_equal(found.ravel(), forest.predict(values))
    (zone,) = classifier.backgrounds.values()
    assert ((values >= zone.bounds[0]) & (values < zone.bounds[1])).all(1).mean() > 0.8
    low, high = np.clip(zone.bounds, values.min(0), values.max(0))
    corners = np.where(np.random.default_rng(0).random((5000, len(low))) < 0.5, low, np.nextafter(high, -np.inf))
    assert not forest.predict(corners).any()


def test_a_value_on_a_limit_goes_the_way_of_scikit_learn():
    features, flat = Features.of([(FAMILIES[0], 0.1, False)], 1), np.float32([1, 2, 3, np.nextafter(np.float32(2), 3)])
    forest = RandomForestClassifier(1, bootstrap=False).fit([[1], [3]], [0, 1])
    found = Classifier(features, Trees.from_sklearn(forest)).scores(flat[None], Box.of([4]), None)
    assert found.tolist() == forest.predict(flat[:, None]).tolist() == [0, 0, 1, 1]


def test_threads_may_share_a_classifier(forest):
    classifier = Classifier(FEATURES, Trees.from_sklearn(forest))
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: classifier.scores(IMAGE[None], WHOLE, 0.5), range(8))
    assert first.any() and all(np.array_equal(first, other) for other in others)


def test_a_run_has_no_seams(run, model, values, forest):
    result = run([cd.Stage(Forest(model), block=(7, 33, 20))], cd.open_image(IMAGE, voxel_size=2))
    np.testing.assert_array_equal(result.labels, reference(forest.predict(values).reshape(IMAGE.shape)))
    assert result.summary["objects"] > 5


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_voxel_that_is_not_finite_is_never_background(run, model, bad):
    image = IMAGE.astype(np.float32)
    image[9, 60, 60] = bad
    with pytest.raises(RunError, match="NaN"):
        run([cd.Stage(Forest(model, strict=False))], image)


@pytest.mark.parametrize(
    ("image", "options", "level", "message"),
    [
        (IMAGE, {"voxel_size": 2}, 1, "trained on voxels of 2 × 2 × 2 µm, but the stage has voxels of 4 × 4 × 4"),
        (IMAGE, {"voxel_size": (5, 2, 2)}, 0, "the stage has voxels of 5 × 2 × 2"),
        (IMAGE, {}, 1, "a level reduced by 1 × 1 × 1, but the stage has a level reduced by 2 × 2 × 2"),
        (np.stack([IMAGE] * 2), {"axes": "czyx"}, 0, r"1 channel\(s\), but the stage shows it 2"),
        (IMAGE[0], {}, 0, "3 spatial axes, but the image has only y, x"),
        (IMAGE.astype(np.uint8), {}, 0, "uint16 voxels, but the image holds uint8"),
    ],
)
def test_a_model_is_refused_where_it_does_not_fit(model, image, options, level, message):
    with pytest.raises(InputError, match=message):
        cd.plan(cd.Cascade([cd.Stage(Forest(model), level)]), cd.open_image(image, **options))


def test_a_model_follows_its_voxel_size_to_another_level(model):
    assert cd.plan(cd.Cascade([cd.Stage(Forest(model), 1)]), cd.open_image(IMAGE, voxel_size=1.05)).stages[0].level == 1
    with pytest.raises(InputError, match=r"does not state its own.*strict = false"):
        cd.plan(cd.Cascade([cd.Stage(Forest(model))]), IMAGE)
    assert not cd.plan(cd.Cascade([cd.Stage(Forest(model, strict=False))]), IMAGE).notes


def test_other_files_are_refused(model, tmp_path):
    def refused(detector, message):
        with pytest.raises(InputError, match=message):
            cd.plan(cd.Cascade([cd.Stage(detector)]), cd.open_image(IMAGE, voxel_size=2))

    with safe_open(model, "numpy") as file:
        card, tensors = json.loads(file.metadata()["cascade-dask"]), load_file(model)
    refused(UNet(model), 'Use kind = "forest"')
    save_file(tensors, tmp_path / "newer", {"cascade-dask": json.dumps(card | {"format_version": 2})})
    refused(Forest(tmp_path / "newer"), "format version 2")
    save_file(tensors, tmp_path / "bare")
    refused(Forest(tmp_path / "bare"), "is not a model from")
    (tmp_path / "cut").write_bytes(model.read_bytes()[:-9])
    refused(Forest(tmp_path / "cut"), "is not a model from")


@pytest.mark.parametrize(
    ("field", "value"), [("children", 0), ("children", 10**6), ("column", 10), ("roots", 1), ("value", np.nan)]
)
def test_damaged_trees_never_reach_the_kernel(forest, field, value):
    trees = Trees.from_sklearn(forest)
    damaged = getattr(trees, field).copy()
    damaged.flat[0] = value
    with pytest.raises(InputError, match="damaged"):
        Classifier(FEATURES, dataclasses.replace(trees, **{field: damaged}))
