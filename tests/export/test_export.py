"""Each export, read back by its tool's own library and laid over labels that scikit-image found."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely
import zarr
from helpers import blobs, cli, pyramid, reference, write_ome
from kinds import KINDS
from scipy import ndimage
from skimage.measure import block_reduce

import cascade_dask as cd
from cascade_dask.analysis.evaluation.points import read_points
from cascade_dask.detectors import Intensity
from cascade_dask.errors import InputError
from cascade_dask.export import annotations, write
from cascade_dask.results import label_levels

every_kind = pytest.mark.parametrize("kind", KINDS)


def boxes(truth):
    """Rows of the lower and the upper corner."""
    found = [[[s.start for s in box], [s.stop for s in box]] for box in ndimage.find_objects(truth)]
    return np.reshape(found, (-1, 2, truth.ndim))


def centres(kind, truth):
    if kind == "boxes":
        return (boxes(truth).sum(axis=1) - 1) / 2
    return np.reshape(ndimage.center_of_mass(truth > 0, truth, range(1, truth.max() + 1)), (-1, truth.ndim))


def same_rows(found, wanted, atol=1e-9):
    """In any order: boxes are numbered by their corners, and components by their first voxels."""
    found, wanted = (np.reshape(rows, (len(rows), np.shape(wanted)[1])) for rows in (found, wanted))
    assert len(found) == len(wanted)
    for row in wanted:
        assert np.abs(found - row).max(axis=1).min() <= atol


def as_planes(kind, truth):
    """With the axes t, z, y, x."""
    return truth[:, None] if kind == "time" else truth[(None,) * (4 - truth.ndim)]


@every_kind
def test_csv_is_the_table(of_kind, tmp_path, kind):
    result = of_kind(kind)[1]
    table = pd.read_csv(cd.export_objects(result, "csv", tmp_path / "a.csv"))
    pd.testing.assert_frame_equal(table, result.objects, check_dtype=False, rtol=1e-12)


@every_kind
def test_napari_reads_points_on_the_objects(of_kind, tmp_path, kind):
    from napari.layers import Points
    from napari_builtins.io import csv_to_layer_data

    case, result = of_kind(kind)
    path = cd.export_objects(result, "napari", tmp_path / "a.csv")
    if kind == "empty":  # napari's reader cannot index a table with no rows.
        assert path.read_text() == "index,axis-0,axis-1,id,voxels,score,mean_intensity,touches_edge\n"
        return
    data, settings, layer_type = csv_to_layer_data(str(path))
    layer = Points(data, **settings)
    assert layer_type == "points" and layer.ndim == max(case.truth.ndim, 2)
    same_rows(layer.data[:, -case.truth.ndim :], centres(kind, case.truth))
    np.testing.assert_allclose(layer.features["score"], result.objects["score"])


def test_physical_points_lie_over_a_scaled_image_layer(of_kind, tmp_path):
    from napari.layers import Labels
    from napari_builtins.io import csv_to_layer_data

    case, result = of_kind("offset")
    data = csv_to_layer_data(str(cd.export_objects(result, "napari", tmp_path / "a.csv", physical=True)))[0]
    layer = Labels(case.truth, scale=(40, 8, 4), translate=np.multiply((30.5, 200.5, 1000.5), (40, 8, 4)))
    same_rows([layer.world_to_data(point) for point in data], centres("offset", case.truth), 1e-6)


def painted_outlines(path, shape):
    canvas = np.zeros(shape, int)
    y, x = np.indices(shape[2:]) + 0.5
    for feature in json.loads(path.read_text())["features"]:
        geometry, plane = shapely.geometry.shape(feature["geometry"]), feature["geometry"]["plane"]
        inside = shapely.contains_xy(geometry, x, y)
        assert geometry.is_valid and geometry.area == inside.sum()
        assert all(part.exterior.is_ccw for part in shapely.get_parts(geometry))
        assert feature["properties"]["objectType"] == "detection"
        canvas[plane["t"], plane["z"]][inside] = feature["properties"]["measurements"]["id"]
    return canvas


@every_kind
def test_outlines_hold_exactly_the_objects_pixels(of_kind, tmp_path, kind):
    case, result = of_kind(kind)
    path, planes = cd.export_objects(result, "qupath", tmp_path / "a.geojson"), as_planes(kind, case.truth)
    if kind == "boxes":
        found = [shapely.geometry.shape(item["geometry"]).bounds for item in json.loads(path.read_text())["features"]]
        same_rows(found, boxes(case.truth)[..., ::-1].reshape(-1, 4))
    else:
        np.testing.assert_array_equal(painted_outlines(path, planes.shape), planes)


def test_outlines_keep_holes_islands_and_corners_across_shards(run, deep_tree, tmp_path):
    image = (np.random.default_rng(1).random((50, 60)) < 0.45).astype(np.uint8)
    image[10:30, 10:30], image[13:27, 13:27], image[17:23, 17:23], image[19, 19] = 1, 0, 1, 0
    result = run([cd.Stage(Intensity(), block=8)], image)
    path = cd.export_objects(result, "qupath", tmp_path / "a.geojson")
    np.testing.assert_array_equal(painted_outlines(path, (1, 1, 50, 60))[0, 0], reference(image))
    island = json.loads(path.read_text())["features"]
    island = next(f for f in island if f["properties"]["name"] == str(reference(image)[17, 17]))
    assert [len(ring) for ring in island["geometry"]["coordinates"]] == [5, 5]
    Path(result.path, "labels.ome.zarr/0/c/0/0").unlink()
    with pytest.raises(InputError, match="has lost voxels of object 1"):
        cd.export_objects(result, "qupath", path, overwrite=True)
    assert json.loads(path.read_text())["features"]


@every_kind
def test_pycocotools_reads_a_box_on_each_plane(of_kind, tmp_path, kind):
    from pycocotools.coco import COCO

    case, result = of_kind(kind)
    coco, planes = COCO(cd.export_objects(result, "coco", tmp_path / "a.json")), as_planes(kind, case.truth)
    assert [(i["t"], i["z"], i["height"], i["width"]) for i in coco.imgs.values()] == [
        (t, z, *planes.shape[2:]) for t, z in np.ndindex(planes.shape[:2])
    ]
    found = [[*(coco.imgs[a["image_id"]][key] for key in "tz"), *a["bbox"]] for a in coco.anns.values()]
    wanted = [
        [t, z, lo[3], lo[2], hi[3] - lo[3], hi[2] - lo[2]]
        for lo, hi in boxes(planes).tolist()
        for t in range(lo[0], hi[0])
        for z in range(lo[1], hi[1])
    ]
    assert sorted(found) == sorted(wanted)


@pytest.mark.parametrize("kind", ["boxes", "time"])
def test_a_run_scores_fully_against_its_own_coco_file(of_kind, tmp_path, kind):
    result = of_kind(kind)[1]
    assert cd.evaluate(result, cd.export_objects(result, "coco", tmp_path / "a.json")).average_precision == 1


def reader(folder):
    from neuroglancer.read_precomputed_annotations import AnnotationReader

    return AnnotationReader(f"file://{folder}/")


@every_kind
@pytest.mark.filterwarnings("ignore:The viewer state leaves out")
def test_neuroglancer_reads_points_boxes_and_the_state(of_kind, tmp_path, kind):
    from neuroglancer import ViewerState

    case, result = of_kind(kind)
    folder = cd.export_objects(result, "neuroglancer", tmp_path / "view")
    # Precomputed counts from a voxel's corner, and OME-Zarr from its centre.
    start = np.array((30, 200, 1000)) if kind == "offset" else -0.5
    points = list(reader(folder / "points").get_within_spatial_bounds())
    same_rows([p.point[::-1] for p in points], centres(kind, case.truth) + start + 0.5, 1e-3)
    found = reader(folder / "boxes").get_within_spatial_bounds()
    wanted = (boxes(case.truth) + start).reshape(-1, 2 * case.truth.ndim)
    same_rows([[*box.point_a[::-1], *box.point_b[::-1]] for box in found], wanted)
    for point in points[:3]:
        again = reader(folder / "points").by_id[int(point.id)]
        assert again.point.tolist() == point.point.tolist()
        assert again.props[1] == result.objects["voxels"][int(point.id) - 1]
    state = ViewerState(json.loads((folder / "state.json").read_text()))
    stored = kind in ("2d", "3d", "offset")
    assert [layer.name for layer in state.layers] == ["image"] * stored + ["labels", "points", "boxes"]
    assert state.dimensions.names == result.axes[::-1]
    if kind == "offset":
        np.testing.assert_allclose(state.dimensions.scales, [4e-9, 8e-9, 40e-9])
        assert state.layers["image"].shader_controls["normalized"].range[1] == int(
            result.objects["mean_intensity"].max()
        )


def test_many_annotations_are_split_over_levels_and_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(annotations, "CELL_LIMIT", 100)
    monkeypatch.setattr(annotations, "_PRESHIFT_BITS", 3)
    monkeypatch.setattr(annotations, "_MINISHARD_BITS", 2)
    random = np.random.default_rng(0)
    lo = random.integers(0, 900, (1500, 3)) // random.choice([1, 30], (1500, 1))
    hi = lo + random.integers(1, 100, lo.shape)
    space = {name: [1e-9, "m"] for name in "xyz"}
    annotations.write_annotations(tmp_path, space, np.array([[0.0] * 3, [1000] * 3]), [lo, hi], {"n": np.arange(1500)})
    read = reader(tmp_path)
    assert len(read.spatial) > 3 and len(list((tmp_path / "by_id").iterdir())) == 47
    for number in (1, 7, 8, 31, 32, 33, 512, 1500):
        assert read.by_id[number].point_b.tolist() == hi[number - 1].tolist()
    assert 0 not in read.by_id and 1501 not in read.by_id
    # As the viewer does, ask each level for the cell at a point. The reader's own test of boxes drops some.
    for point in [*(lo[:20] + 0.5), *(hi[:20] - 0.5)]:
        cells = [
            level.get(tuple((point // level.metadata["chunk_size"]).astype(int))).result() for level in read.spatial
        ]
        found = {int(box.id) - 1 for cell in cells for box in cell or ()}
        assert found >= set(np.flatnonzero(((lo < point) & (hi > point)).all(axis=1)))


def test_nothing_is_overwritten_unasked_and_bad_input_is_told(of_kind, tmp_path, monkeypatch):
    case, result = of_kind("2d")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/thesis.tex").write_text("mine")
    for to, path, options, why in [
        ("csv", tmp_path / "mine/thesis.tex", {}, "exists"),
        ("csv", tmp_path / "mine", {"overwrite": True}, "is a folder"),
        ("neuroglancer", tmp_path / "mine", {"overwrite": True}, "holds thesis.tex"),
        ("coco", f"{result.path}/summary.json", {"overwrite": True}, "belongs to the run"),
        ("csv", case.image / "a.csv", {}, "inside the input"),
        ("csv", "s3://bucket/a.csv", {}, "path on this machine"),
        ("qpath", tmp_path / "a", {}, "qupath"),
        ("napari", tmp_path / "a.txt", {}, r"ends in \.csv"),
        ("csv", tmp_path / "a", {"physical": True}, "belongs to the format napari"),
        ("neuroglancer", tmp_path / "a", {"url": "https://me:hunter2@127.0.0.1"}, "is https://127.0.0.1, but"),
    ]:
        with pytest.raises(InputError, match=why):
            cd.export_objects(result, to, path, **options)
    monkeypatch.setitem(write._FORMATS, "qupath", write._FORMATS["qupath"]._replace(max_objects=3))
    with pytest.raises(InputError, match="past the limit of 3"):
        cd.export_objects(result, "qupath", tmp_path / "a.json")
    assert [path.name for path in tmp_path.rglob("*")] == ["mine", "thesis.tex"]
    for overwrite in (False, True):
        cd.export_objects(result, "neuroglancer", tmp_path / "view", overwrite=overwrite)
    assert (tmp_path / "view/image/zarr.json").exists() and result.labels.max().compute() == case.truth.max()


def test_the_command_needs_only_the_folder(run, tmp_path):
    path = write_ome(tmp_path / "a.zarr", [blobs((40, 40))])
    result = run([cd.Stage(Intensity(), 0, 1000)], path)
    shutil.rmtree(path)
    done = cli("export", result.path, "--to", "coco", "-o", "new/a.json", "--json", cwd=tmp_path)
    assert json.loads(done.stdout) == {"path": str(tmp_path / "new/a.json"), "objects": len(result.objects)}


def test_a_result_on_s3_is_reported_and_exported(run, s3, tmp_path):
    image = blobs((40, 300))
    run([cd.Stage(Intensity(), 0, 1000)], image, "s3://test/viewing", storage_options=s3)
    result = cd.open_result("s3://test/viewing", storage_options=s3)
    assert "report.html" in result.folder.names()
    path = cd.export_objects(result, "qupath", tmp_path / "a.geojson")
    np.testing.assert_array_equal(painted_outlines(path, (1, 1, 40, 300))[0, 0], reference(image, 1000))
    assert "data:image" in Path(cd.write_report(result, tmp_path / "a.html", image=image)).read_text("utf-8")


@pytest.mark.parametrize(
    ("shape", "factors", "wanted"),
    [
        ((12, 70, 90), [(1, 2, 2), (3, 6, 6)], [(1, 2, 2), (3, 6, 6)]),
        ((33, 1100), [], [(2, 2), (4, 4), (8, 8)]),
        ((2100,), [3], [(3,), (6,), (12,)]),
    ],
)
def test_coarser_labels_keep_the_highest_id_under_each_voxel(run, deep_tree, monkeypatch, shape, factors, wanted):
    from ome_zarr_models.v05.image_label import ImageLabel

    monkeypatch.setattr(label_levels, "_SHARD_VOXELS", 2**9)
    image = blobs(shape, share=0.02)
    image[(-1,) * len(shape)] = 2000
    result = run([cd.Stage(Intensity(), 0, 1000, block=(7, 23, 50)[-len(shape) :])], pyramid(image, factors))
    group = zarr.open_group(f"{result.path}/labels.ome.zarr", mode="r")
    datasets = group.attrs["ome"]["multiscales"][0]["datasets"]
    if len(shape) > 1:  # OME-Zarr has no 1D images.
        ImageLabel.from_zarr(group)
    for dataset, factor in zip(datasets[1:], wanted, strict=True):
        scale, shift = dataset["coordinateTransformations"]
        assert (scale["scale"], shift["translation"]) == (list(factor), [(n - 1) / 2 for n in factor])
        np.testing.assert_array_equal(group[dataset["path"]], block_reduce(reference(image, 1000), factor, np.max))


def test_labels_share_the_images_levels_when_those_are_rounded_down_or_uneven(run):
    image = np.zeros((101, 103), np.uint8)
    image[100, 102] = image[50, 7] = 1
    result = run([cd.Stage(Intensity())], [image, np.zeros((50, 51), np.uint8), np.zeros((29, 30), np.uint8)])
    labels = result.open("labels.ome.zarr")
    assert np.argwhere(labels[1].compute()).tolist() == [[25, 3], [49, 50]]
    assert np.argwhere(labels[2].compute()).tolist() == [[14, 2], [28, 29]]


def test_one_time_point_lies_on_its_own_frame_in_qupath(run, tmp_path):
    result = run([cd.Stage(Intensity())], cd.open_image(np.ones((4, 8, 8), np.uint8), axes="tyx", time=3))
    (feature,) = json.loads(cd.export_objects(result, "qupath", tmp_path / "a.json").read_text())["features"]
    assert feature["geometry"]["plane"]["t"] == 3
    with pytest.raises(InputError, match="plain text"):
        cd.export_objects(result, "csv", tmp_path / "a.xlsx")


@pytest.mark.parametrize("share", [0.3, 0.6, 0.85])
def test_outlines_of_noise_are_valid_and_exact(run, tmp_path, monkeypatch, share):
    monkeypatch.setattr("cascade_dask.export.qupath._BATCH_RUNS", 50)
    monkeypatch.setattr("cascade_dask.results.sparse_zarr._CHUNK_VOXELS", 256)
    image = (np.random.default_rng(0).random((3, 40, 50)) < share).astype(np.uint8)
    result = run(cd.Cascade([cd.Stage(Intensity(), block=16)], per_plane=share > 0.5), image)
    painted, (y, x) = np.zeros(image.shape, int), np.indices(image.shape[1:]) + 0.5
    for feature in json.loads(cd.export_objects(result, "qupath", tmp_path / "a.json").read_text())["features"]:
        outline = shapely.geometry.shape(feature["geometry"])
        assert outline.is_valid
        assert all(p.exterior.is_ccw and not any(r.is_ccw for r in p.interiors) for p in shapely.get_parts(outline))
        painted[feature["geometry"]["plane"]["z"]] += shapely.contains_xy(outline, x, y) * int(
            feature["properties"]["name"]
        )
    np.testing.assert_array_equal(painted, result.labels)


@pytest.mark.parametrize("kind", ["1d", "2d", "3d", "time", "offset"])
def test_each_export_comes_back_as_truth_or_is_refused(of_kind, tmp_path, kind):
    case, result = of_kind(kind)
    image, wanted = result.layout, centres(kind, case.truth)
    tables = [cd.export_objects(result, "napari", tmp_path / f"{flag}.csv", physical=flag) for flag in (False, True)]
    tables.append(cd.export_objects(result, "csv", tmp_path / "table.csv"))
    for table in tables:
        same_rows(read_points(table, image.axes, case.truth.shape, image.origin), wanted, 1e-6)
        assert cd.evaluate(result, table, tolerance=3).objects.f1 == 1
    coco = cd.export_objects(result, "coco", tmp_path / "boxes.json")
    if kind in ("2d", "time"):
        assert cd.evaluate(result, coco).objects.f1 == cd.evaluate(result, tables[-1], iou=1).objects.f1 == 1
    else:
        with pytest.raises(InputError, match=r"in one plane|one axis"):
            cd.evaluate(result, coco)
    with pytest.raises(InputError, match="outlines"):
        cd.evaluate(result, cd.export_objects(result, "qupath", tmp_path / "outlines.geojson"))


def test_a_column_that_the_user_added_is_not_overwritten(of_kind, tmp_path):
    path = cd.export_objects(of_kind("3d")[1], "csv", tmp_path / "a.csv")
    cd.export_objects(of_kind("2d")[1], "csv", path, overwrite=True)
    pd.read_csv(path).assign(verdict="cell").to_csv(path, index=False)
    for to in ("csv", "napari"):
        with pytest.raises(InputError, match="has the column 'verdict'"):
            cd.export_objects(of_kind("2d")[1], to, path, overwrite=True)
    assert "verdict" in pd.read_csv(path)


def test_an_export_of_a_table_that_lost_rows_is_refused(of_kind, tmp_path):
    folder = shutil.copytree(of_kind("2d")[1].path, tmp_path / "run")
    part = folder / "objects.parquet/part-000000.parquet"
    pq.write_table(pq.read_table(part).slice(1), part)
    for to in ("csv", "qupath", "coco"):
        with pytest.raises(InputError, match=r"has \d+ of the run's \d+ rows"):
            cd.export_objects(folder, to, tmp_path / "a.json")
    assert not (tmp_path / "a.json").exists()


def test_text_columns_are_read_and_exported_without_pandas(of_kind, tmp_path):
    folder = shutil.copytree(of_kind("2d")[1].path, tmp_path / "run")
    part = folder / "objects.parquet/part-000000.parquet"
    table = pq.read_table(part)
    texts = [f'cortex, "layer" {number % 3} µ' for number in range(len(table))]
    table = table.append_column("area", pa.array(texts)).append_column("class", pa.array(texts).dictionary_encode())
    pq.write_table(table, part)
    code = (
        "import sys, cascade_dask as cd\n"
        "for to in ('csv', 'napari', 'qupath', 'coco', 'neuroglancer'):\n"
        "    cd.export_objects('run', to, to + ('.csv' if to == 'napari' else '.json'))\n"
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    result = cd.open_result(folder)
    tables = [result.objects, result.lazy_objects.compute()]
    for found in [*tables, pd.read_csv(tmp_path / "csv.json"), pd.read_csv(tmp_path / "napari.csv")]:
        assert found["area"].tolist() == found["class"].tolist() == texts
    for feature in json.loads((tmp_path / "qupath.json").read_text())["features"]:
        text = texts[int(feature["properties"]["name"]) - 1]
        assert feature["properties"]["metadata"] == {"area": text, "class": text}
    cd.export_objects(result, "csv", tmp_path / "csv.json", overwrite=True)
