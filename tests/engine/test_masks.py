"""A mask as a gate: the objects that touch it, whole, whatever the blocks."""

import json
import re

import numpy as np
import pytest
import shapely
from helpers import blobs, reference, subset
from matplotlib.image import imsave
from PIL import Image
from scipy import ndimage
from skimage.draw import polygon2mask
from skimage.measure import regionprops

import cascade_dask as cd
from cascade_dask.analysis.evaluation.label_image import open_labels
from cascade_dask.detectors import Boxes, Intensity, Mask
from cascade_dask.detectors.base import Patch, View
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image.opening import open_marked

IMAGE = blobs((150, 180), share=0.2)
DENSE = reference(IMAGE, 1000)
DISC = np.hypot(*np.ogrid[-60:90, -70:110]) < 31


def touching(mask, dense=DENSE):
    return subset(dense, np.unique(dense[mask]))


def fine(block=16, **options):
    return cd.Stage(Intensity(), 0, 1000, block=block, **options)


@pytest.mark.parametrize("block", [7, 16, 200])
@pytest.mark.parametrize("level", [0, 3])
def test_only_the_objects_that_touch_it_count(run, deep_tree, block, level):
    result = run([cd.Stage(Mask(DISC), level), fine(block)], IMAGE)
    np.testing.assert_array_equal(result.labels, touching(DISC))
    assert [result.summary["audit"][key] for key in ("blocks_skipped", "recall_low")] == [0, 1]


def test_following_does_not_spread_over_a_crowded_image(run):
    result = run([cd.Stage(Mask(DISC), 1), fine()], IMAGE)
    assert result.summary["stages"][1]["blocks_run"] < 60  # Of 120.


def test_a_volume_a_coarse_mask_a_margin_and_a_region(run):
    image, coarse = blobs((2, 24, 48, 48), sigma=(0, 1, 1, 1)), np.eye(6, dtype=bool)
    dense = [reference(volume, 1000) for volume in image]
    dense = np.stack([dense[0], np.where(dense[1], dense[1] + dense[0].max(), 0)])
    mask = np.broadcast_to(
        ndimage.binary_dilation(np.kron(coarse, np.ones((8, 8))), np.ones((5, 5))), image.shape
    ).copy()
    mask[:, 10:] = False
    result = run([cd.Stage(Mask(coarse), 1, margin=1), fine(10)], cd.open_image(image, axes="tzyx"), region="z=0:10")
    np.testing.assert_array_equal(result.labels, touching(mask, dense))


@pytest.mark.parametrize("order", [1, -1])
def test_the_audit_counts_what_another_gate_lost_under_the_mask(run, order):
    gates = [cd.Stage(Mask(DISC), 1, block=2), cd.Stage(Intensity(), 1, 1250, margin=0)][::order]
    first = run(cd.Cascade([*gates, fine(4)], audit=0), IMAGE)
    audit = run(cd.Cascade([*gates, fine(4)], audit=1000), IMAGE, first.path).summary["audit"]
    assert 0 < audit["missed_objects"] == touching(DISC).max() - first.count
    assert (audit["blocks_skipped"] < DISC.sum() / 16) == (order == 1)


def test_without_restrict_it_is_a_gate_like_any_other(run):
    result = run(cd.Cascade([cd.Stage(Mask(DISC, restrict=False), 1), fine(7)], audit=1000), IMAGE)
    assert touching(DISC).max() < result.count == DENSE.max() - result.summary["audit"]["missed_objects"]


def test_boxes_count_if_they_meet_it(run):
    boxes = Boxes(lambda block: [(*part.bbox, 1) for part in regionprops(reference(block, 1000))])
    result = run([cd.Stage(Mask(DISC), 1), cd.Stage(boxes, block=50, halo=100)], IMAGE)
    found = result.objects[["y_min", "x_min", "y_max", "x_max"]].to_numpy().tolist()
    assert sorted(found) == sorted(list(part.bbox) for part in regionprops(DENSE) if DISC[part.slice].any())


def test_outlines_from_qupath(run, tmp_path):
    outer, hole = np.array([[20.2, 10], [170, 30.3], [90.1, 140]]), np.array([[70, 40], [120, 40], [90.3, 90.2]])

    def feature(rings, **properties):
        rings = [[*ring.tolist(), ring[0].tolist()] for ring in rings]
        return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": rings}, "properties": properties}

    features = [feature([outer, hole], classification={"name": "Tumor"}), feature([hole], name="ne\u0301crose")]
    features.append(feature([outer * 9], objectType="detection"))
    path = tmp_path / "drawn.geojson"
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    whole, inner = (polygon2mask(IMAGE.shape, ring[:, ::-1] - 0.5) for ring in (outer, hole))
    for label, mask in ((None, whole), ("tumor", whole & ~inner), ("Nécrose", inner)):
        np.testing.assert_array_equal(run([cd.Stage(Mask(path, label), 3), fine()], IMAGE).labels, touching(mask))
    with pytest.raises(InputError, match="Did you mean 'tumor'"):
        run([cd.Stage(Mask(path, "tumour"), 3), fine()], IMAGE)
    with pytest.raises(InputError, match="outside the image"):
        run([cd.Stage(Mask(path), 1), fine()], IMAGE[:8, :8])


@pytest.mark.parametrize("block", [16, 25, 200])
def test_two_masks_count_what_lies_under_both(run, block):
    left, right = np.indices(IMAGE.shape)[1] < 70, np.indices(IMAGE.shape)[1] >= 70
    for other in (DISC, right):
        result = run([cd.Stage(Mask(left), 2), cd.Stage(Mask(other), 1), fine(block)], IMAGE)
        np.testing.assert_array_equal(result.labels, touching(left & other))


@pytest.mark.parametrize("level", [0, 4])
def test_a_margin_in_micrometres_is_the_same_at_any_level(run, level):
    result = run([cd.Stage(Mask(DISC), level, margin="5 um"), fine()], cd.open_image(IMAGE, voxel_size=1))
    np.testing.assert_array_equal(result.labels, touching(ndimage.maximum_filter(DISC, 11)))


def test_outlines_at_a_coarse_last_stage(run, tmp_path):
    shapes = [{"type": "Point", "coordinates": [9, 9]}, shapely.geometry.mapping(shapely.box(41, 30, 121, 101))]
    (tmp_path / "a.json").write_text(json.dumps([{"geometry": {"type": "GeometryCollection", "geometries": shapes}}]))
    mask, image = np.zeros((160, 160), bool), np.kron(blobs((40, 40), sigma=0, share=0.2), np.ones((4, 4), np.uint16))
    mask[30:101, 41:121] = True
    result = run([cd.Stage(Mask(tmp_path / "a.json"), 3), cd.Stage(Intensity(), 2, 1000)], image)
    wanted = touching(mask.reshape(40, 4, 40, 4).any((1, 3)), reference(image[::4, ::4], 1000))
    np.testing.assert_array_equal(result.labels, wanted)


@pytest.mark.parametrize(("palette", "indices"), [([255] * 3 + [200, 0, 0], DISC), ([255] * 3 + [0] * 3, ~DISC)])
def test_an_indexed_picture(run, tmp_path, palette, indices):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(palette)
    picture.save(tmp_path / "a.png")
    np.testing.assert_array_equal(run([cd.Stage(Mask(tmp_path / "a.png"), 1), fine()], IMAGE).labels, touching(DISC))
    with pytest.raises(InputError, match=r"label is 3, but .* only 0 \(88.9%\), (1|255) \(11.1%\)"):
        run([cd.Stage(Mask(tmp_path / "a.png", 3), 1), fine()], IMAGE)
    with pytest.raises(InputError, match="no min_size"):
        cd.Cascade([cd.Stage(Mask(tmp_path / "a.png"), min_size=9), fine()])


def painted(inside, outside):
    return np.where(DISC[..., None], inside, outside).astype(np.uint8)


def marked(mask, image=IMAGE, level=0):
    """Where the detector scores 1, on a whole level."""
    image = cd.open_image(image)
    level = image.level(level)
    scorer = mask.load(View(image, level, (0,), open_marked), "cpu")
    return next(scorer.scores([Patch(np.zeros((1, *level.shape)), Box.of(level.shape), level.shape)], None))


def as_truth(path, label=None):
    labels = open_labels(path, ("y", "x"), [IMAGE.shape], None, label).read(0, Box.of(IMAGE.shape))[0]
    return labels != 0 if label is None else labels == label


@pytest.mark.parametrize(
    ("inside", "outside", "label"),
    [
        ((1, 1, 1), (0, 0, 0), None),
        ((255, 255, 255, 255), (0, 0, 0, 255), None),
        ((255, 255), (0, 255), None),
        ((0, 255), (255, 0), None),
        ((0, 0, 0, 255), (255, 255, 255, 0), None),
        ((255, 0, 0, 90), (255, 0, 0, 0), None),
        ((255, 200, 0), (0, 0, 0), None),
        ((3, 0, 0), (1, 0, 0), 3),
        ((2, 2, 2), (1, 1, 1), 2),
        ((255, 0, 0), (255, 255, 255), 0xFF0000),
    ],
)
def test_a_picture_means_the_same_as_a_mask_and_as_labels(tmp_path, inside, outside, label):
    Image.fromarray(painted(inside, outside)).save(tmp_path / "a.png")
    for source in [tmp_path / "a.png", *([painted(inside, outside)] if len(inside) > 2 else [])]:
        np.testing.assert_array_equal(marked(Mask(source, label)), DISC)
        np.testing.assert_array_equal(as_truth(source, label), DISC)


def test_a_colour_map_is_refused_with_the_label_that_reads_it(run, tmp_path):
    imsave(tmp_path / "a.png", DISC)
    with pytest.raises(InputError, match=r"4456788 \(the colour #440154, 88.9%\), (\d+) .* no 0") as refusal:
        run([cd.Stage(Mask(tmp_path / "a.png"), 1), fine()], IMAGE)
    label = int(re.search(r"(\d+) \(the colour #\w+, 11.1%", str(refusal.value))[1])
    np.testing.assert_array_equal(
        run([cd.Stage(Mask(tmp_path / "a.png", label), 1), fine()], IMAGE).labels, touching(DISC)
    )


def with_corner(picture, colour):
    picture[:9, :9] = colour
    return picture


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        (DISC + 1, r"hold 1 \(88.9%\), 2 \(11.1%\), but no 0"),
        (painted((255, 0, 0), (255, 255, 255)), "no 0"),
        (painted((68, 1, 84), (68, 1, 84)), "no 0"),
        (np.where(DISC, 0.9, 0.02), "probabilities"),
        (np.where(DISC, 1, np.nan), "hold nan"),
        (np.where(DISC, 1, -1), "hold -1"),
        (cd.open_image(painted((1, 0), (0, 1)), axes="yxc"), "2 channels"),
        (with_corner(painted((255, 0, 0), (255, 255, 255)), 0), "either may be the background"),
        (with_corner(painted((255, 255, 255, 255), (0, 0, 0, 255)), 0), "transparent parts"),
        (with_corner(np.random.default_rng(0).integers(0, 256, (*DISC.shape, 3), np.uint8), 0), "1,024 colours"),
    ],
)
def test_a_picture_without_a_clear_background_is_refused(picture, message):
    for read in (lambda: marked(Mask(picture)), lambda: as_truth(picture)):
        with pytest.raises(InputError, match=message):
            read()


def test_several_colours_make_one_mask_but_no_labels():
    picture = with_corner(painted((255, 0, 0, 255), (0, 0, 0, 0)), (0, 0, 255, 255))
    np.testing.assert_array_equal(marked(Mask(picture)), picture[..., 3] > 0)
    np.testing.assert_array_equal(as_truth(picture, 0xFF0000), DISC)
    with pytest.raises(InputError, match="one object or for many"):
        as_truth(picture)


def test_an_empty_mask_is_refused():
    with pytest.raises(InputError, match="marks nothing"):
        marked(Mask(np.zeros_like(DISC)))


@pytest.mark.parametrize(
    ("shape", "size", "message"),
    [
        ((60, 150, 150), (2, 1, 1), "along y the mask spans 150 um"),
        ((20, 200, 200), (2, 1, 1), "along z the mask spans 40 um, .* the image spans 120 um"),
        ((60, 200, 198), (2, 1, 1), "along x"),
        ((100, 100), 1, "along y"),
        ((30, 36), 2, "along y"),
        ((100, 70), None, "other proportions"),
        ((100, 200), None, "other proportions"),
        ((150, 150), None, "too near in size"),
        ((256, 256), None, "too near in size"),
        ((20, 200, 200), None, "number of planes"),
        ((58, 200, 200), None, "number of planes"),
        ((5, 100, 100), None, "number of planes"),
    ],
)
def test_a_crop_is_refused(shape, size, message):
    image = cd.open_image(np.zeros((60, 200, 200), np.uint8), voxel_size=(2, 1, 1))
    with pytest.raises(InputError, match=message):
        marked(Mask(cd.open_image(np.ones(shape, bool), voxel_size=size)), image)


@pytest.mark.parametrize(
    ("factors", "size"),
    [((3, 1, 1), (6, 1, 1)), ((1, 7, 3), (2, 7, 3)), ((1, 1, 1), 9), ((1, 4, 4), None), ((3, 6, 6), None)],
)
def test_a_resized_mask_of_the_whole_field_is_placed(factors, size):
    image = cd.open_image(np.zeros((12, 96, 120), np.uint8), voxel_size=(2, 1, 1))
    small = np.random.default_rng(0).random(-(-np.array([12, 96, 120]) // factors)) < 0.3
    wanted = np.kron(small, np.ones(factors, bool))[:12, :96, :120]
    np.testing.assert_array_equal(marked(Mask(cd.open_image(small, voxel_size=size)), image), wanted)


@pytest.mark.parametrize(("axes", "level"), [("yx", 0), ("yx", 2), ("zyx", 0), ("zyx", 1), ("tzyx", 0)])
def test_a_run_and_its_outlines_are_masks(run, tmp_path, axes, level):
    image = cd.open_image(blobs((2, 5, 41, 50)[-len(axes) :], sigma=1, share=0.1), axes=axes)
    first = run([cd.Stage(Intensity(), level, 1000 if level == 0 else 900)], image)
    wanted = np.kron(first.labels.compute(), np.ones(np.array(first.level().factors, int), int))
    wanted = wanted[Box.of(image.levels[0].shape).slices]
    assert wanted.max() > 1
    outlines = cd.export_objects(first, "qupath", tmp_path / "found.geojson")
    for source in (first, first.path, outlines):
        for label, mask in ((None, wanted > 0), (2, wanted == 2)):
            np.testing.assert_array_equal(marked(Mask(source, label), image), mask)
    np.testing.assert_array_equal(
        marked(Mask(outlines), image, 1), marked(Mask(cd.open_image(wanted, axes=axes)), image, 1)
    )
    with pytest.raises(InputError, match="not GeoJSON"):
        marked(Mask(cd.export_objects(first, "coco", tmp_path / "found.json")), image)


def test_ignored_annotations_are_left_out_unless_named(tmp_path):
    boxes = {"Tumor": (10, 10, 90, 90), "Ignore*": (50, 50, 130, 130), "Region*": (0, 0, 170, 140)}
    areas = {name: np.zeros(IMAGE.shape, bool) for name in boxes}
    features = []
    for name, (left, top, right, bottom) in boxes.items():
        areas[name][top:bottom, left:right] = True
        geometry = shapely.geometry.mapping(shapely.box(left, top, right, bottom))
        features.append({"geometry": geometry, "properties": {"classification": {"name": name}}})
    path = tmp_path / "drawn.geojson"
    path.write_text(json.dumps(features))
    for label in (None, "Tumor", "Region*"):
        np.testing.assert_array_equal(marked(Mask(path, label)), areas[label or "Tumor"] & ~areas["Ignore*"])
    np.testing.assert_array_equal(marked(Mask(path, "Ignore*")), areas["Ignore*"])
    path.write_text(json.dumps(features[1:]))
    with pytest.raises(InputError, match="only ignored annotations"):
        marked(Mask(path))
