"""A mask as a gate: the objects that touch it, whole, whatever the blocks."""

import json

import numpy as np
import pytest
import shapely
from helpers import blobs, reference, subset
from PIL import Image
from scipy import ndimage
from skimage.draw import polygon2mask
from skimage.measure import regionprops

import cascade_dask as cd
from cascade_dask.detectors import Boxes, Intensity, Mask
from cascade_dask.errors import InputError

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
    with pytest.warns(cd.CascadeWarning, match="marks nothing"):
        assert run([cd.Stage(Mask(tmp_path / "a.png", 3), 1), fine()], IMAGE).count == 0
    with pytest.raises(InputError, match="no min_size"):
        cd.Cascade([cd.Stage(Mask(tmp_path / "a.png"), min_size=9), fine()])


def test_a_crop_is_not_stretched_silently(run):
    with pytest.warns(cd.CascadeWarning, match="stretched unevenly"):
        result = run([cd.Stage(Mask(DISC[:100, :70]), 1), fine()], IMAGE)
    assert "stretched unevenly" in result.summary["warnings"][0]
    mask, image = cd.open_image(DISC[:30, :36], voxel_size=2), cd.open_image(IMAGE, voxel_size=1)
    with pytest.warns(cd.CascadeWarning, match="72 um wide, and the image 180 um"):
        run([cd.Stage(Mask(mask)), fine()], image)
