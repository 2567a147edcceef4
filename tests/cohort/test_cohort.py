"""Many images through one cluster, limits on a run, and forecasts."""

import collections
import csv
import json
import signal
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import blobs, cli, reference, state, wait_for, write_ome
from scenes import marked, scene

import cascade_dask as cd
from cascade_dask.cohort.list_table import ListedImage
from cascade_dask.cohort.listing import named_images
from cascade_dask.detectors import Intensity
from cascade_dask.detectors.base import Detector, Filter, InputSpec
from cascade_dask.errors import InputError, RunError

CASCADE = cd.Cascade([cd.Stage(Intensity(), 1, 900), cd.Stage(Intensity(), 0, 1000, block=16)])


@pytest.fixture
def cohort(client, tmp_path):
    def run(cascade, images, **options):
        return cd.run_cohort(cascade, images, tmp_path / "out", client=client, progress=False, **options)

    return run


@pytest.fixture
def slides(tmp_path):
    paths = [tmp_path / name for name in ("a.tif", "=b.ome.tif", "c.tif")]
    for seed, path in enumerate(paths):
        tifffile.imwrite(path, blobs((64, 48 + seed), seed))
    return paths


def test_a_bad_slide_is_named_and_the_rest_are_kept_and_resumed(tmp_path, slides, client):
    (tmp_path / "recipe.toml").write_text('[[stage]]\nthreshold = 1000\ndetector = { kind = "intensity" }')
    (tmp_path / "list.csv").write_text("Study 7\n\nPatient;Slide\n1;a.tif\n2;=b.ome.tif\n\n3;c.tif\n", "utf-8-sig")
    good = slides[1].read_bytes()
    slides[1].write_bytes(good[:300])
    args = ["run", "recipe.toml", "list.csv", "-o", "out", "--scheduler", client.scheduler.address]
    failed = cli(*args, cwd=tmp_path)
    assert failed.returncode == 1
    assert "1 of 3 images failed:\n  _b: " in failed.stderr
    rows = list(csv.DictReader((tmp_path / "out/images.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["image"], row["status"], bool(row["objects"])) for row in rows] == [
        ("a", "finished", True),
        ("_b", "failed", False),
        ("c", "finished", True),
    ]
    assert cd.status(tmp_path / "out")["state"] == "failed"
    first = (tmp_path / "out/images/a/summary.json").read_bytes()
    slides[1].write_bytes(good)
    assert len(json.loads(cli(*args, "--json", cwd=tmp_path).stdout)["images"]) == 3
    assert (tmp_path / "out/images/a/summary.json").read_bytes() == first
    counts = pd.read_parquet(tmp_path / "out/objects.parquet").groupby("image", sort=False).size()
    assert counts.tolist() == [reference(tifffile.imread(path), 1000).max() for path in slides]
    assert cd.status(tmp_path / "out")["objects"] == counts.sum()


class Counted(Detector):
    kind = "counted"

    def settings(self):
        return {"kind": self.kind}

    def load(self, view, device):
        state.loads += 1
        return Filter(InputSpec.known([0, 0]), lambda voxels: voxels[0] & 1)


def test_one_model_load_a_worker_and_one_calibration(cohort):
    state.loads = 0
    images = {
        name: scene("dark", 1200, count, seed)
        for seed, (name, count) in enumerate([("blank", 0), ("a", 40), ("b", 35), ("c", 30)])
    }
    cascade = cd.Cascade([cd.Stage(Counted(), block=16)])
    with pytest.warns(cd.CascadeWarning, match="too few"):
        found = cohort(cascade, images, recall=0.99)
        assert state.loads <= 2
        assert cohort(cascade, images, recall=0.99).rows == found.rows
    assert found.images["objects"].tolist() == [0, 40, 35, 30]
    stages = {name: found[name].summary["stages"][-1] for name in images}
    assert [stages[name]["blocks_sampled"] > 0 for name in "abc"] == [True, False, False]
    assert stages["c"]["blocks_run"] < stages["c"]["blocks_total"] / 20
    assert collections.Counter(found.objects["image"]) == {"a": 40, "b": 35, "c": 30}


def test_another_recipe_is_refused_and_a_broken_one_overwrites_nothing(cohort, slides):
    before = cohort(CASCADE, slides).objects
    with pytest.raises(InputError, match="holds another run"):
        cohort(CASCADE.dense(), slides)
    with pytest.raises(InputError, match=r"no image could be run.*returned shape"):
        cohort(cd.Cascade([cd.Stage(lambda block: block[0])]), slides, overwrite=True)
    pd.testing.assert_frame_equal(cohort(CASCADE, slides).objects, before)
    replaced = cohort(CASCADE.dense(), slides[:1], overwrite=True)
    assert set(replaced.objects["image"]) == {"a"}
    with pytest.raises(InputError, match="no image named 'c'"):
        replaced["c"]
    with pytest.raises(InputError, match="holds no run"):
        cd.open_result(f"{replaced.folder}/images/c")
    with pytest.raises(InputError, match="holds a cohort"):
        cd.open_result(replaced.folder.url)


def test_images_with_other_columns_share_one_table(cohort):
    images = {"flat": blobs((32, 32)), "deep": cd.open_image(blobs((8, 32, 32)), voxel_size=2)}
    table = cohort(CASCADE, images).objects
    assert table.groupby("image")["z_um"].count().to_dict() == {"flat": 0, "deep": (table["image"] == "deep").sum()}


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_cohort_opens_again_and_exports(cohort, slides, tmp_path, is_whole):
    images = {"Zoë 1": slides[0], "007": slides[1]} | ({} if is_whole else {"lost": tmp_path / "lost.tif"})
    counts = {name: reference(tifffile.imread(images[name]), 1000).max() for name in ("Zoë 1", "007")}
    ran, out = cohort(CASCADE.dense(), images), tmp_path / "out"
    opened = cd.open_cohort(out)
    pd.testing.assert_frame_equal(opened.images.fillna(0), ran.images.fillna(0), check_dtype=False)
    assert {name: result.count for name, result in opened.results()} == counts
    done = cli("export", out, "--to", "csv", "-o", tmp_path / "all.csv", "--skip-failed")
    assert (f"{sum(counts.values())} objects" in done.stdout, "lost" in done.stderr) == (True, not is_whole)
    table = pd.read_csv(tmp_path / "all.csv", dtype={"image": str})
    pd.testing.assert_frame_equal(table, ran.objects, check_dtype=False)
    with warnings.catch_warnings(action="ignore"):
        folder = cd.export_objects(opened, "qupath", tmp_path / "outlines", skip_failed=True)
        assert {file.stem: len(json.loads(file.read_text())["features"]) for file in folder.iterdir()} == counts
        (folder / "Zoë 1.geojson").unlink()
        with pytest.raises(InputError, match=r"007\.geojson exists"):
            cd.export_objects(out, "qupath", folder, skip_failed=True)
        assert len(list(folder.iterdir())) == 1
        viewers = cd.export_objects(out, "neuroglancer", tmp_path / "view", skip_failed=True)
        view = json.loads((viewers / "Zoë 1/state.json").read_text())
        assert view["layers"][-1]["source"] == "precomputed://http://127.0.0.1:9000/Zo%C3%AB%201/boxes"
        for to, path, message in [("qupath", "all.geojson", "needs a folder"), ("csv", "out/images.csv", "belongs")]:
            with pytest.raises(InputError, match=message):
                cd.export_objects(out, to, tmp_path / path, skip_failed=True, overwrite=True)
    (out / "images.csv").unlink()
    (out / "summary.json").unlink(missing_ok=True)
    with pytest.raises(InputError, match="unfinished"):
        cd.open_cohort(out)


def test_names(tmp_path):
    names = list(named_images(["x/slide.svs", "y/Slide.svs", "s3://me:pw@bucket/brain.ome.zarr/", "../../x/..svs"]))
    assert [name[:6] for name in names[:3]] == ["slide-", "Slide-", "brain"]
    assert len(set(names)) == 4
    assert not any("/" in name or name.startswith(".") for name in names)
    assert list(named_images({"Zoe\u0308\xa01": "a.svs"})) == ["Zoë 1"]
    with pytest.raises(InputError, match="twice"):
        named_images(["a.svs", "./a.svs"])
    (tmp_path / "my, slide.svs").touch()
    for text in ("my, slide.svs\n\n", 'Name,File Path\r\n"my, slide","my, slide.svs"\r\n'):
        (tmp_path / "list.csv").write_text(text)
        assert named_images(tmp_path / "list.csv") == {"my, slide": ListedImage(str(tmp_path / "my, slide.svs"), {})}
    (tmp_path / "list.csv").write_text("id,where\n1,a.svs\n")
    with pytest.raises(InputError, match='column headed "image"'):
        named_images(tmp_path / "list.csv")


@pytest.mark.parametrize("limit", [0, 5])
def test_max_blocks_stops_flagged_and_followed_blocks_resumably(run, tmp_path, limit):
    fine, coarse = np.ones((256, 512), np.uint8), np.zeros((128, 256), np.uint8)
    coarse[1, 1] = 1
    stages = [cd.Stage(Intensity(), 1), cd.Stage(Intensity(), block=4)]
    with pytest.raises(RunError, match=f"max_blocks .* is {limit}"):
        run(stages, [fine, coarse], tmp_path / "out", max_blocks=limit)
    assert "max_blocks" in cd.status(tmp_path / "out")["error"]
    assert run(stages, [fine, coarse], tmp_path / "out").objects["voxels"].tolist() == [fine.size]


def test_the_table_can_be_read_lazily(run, monkeypatch):
    monkeypatch.setattr("cascade_dask.engine.merge.tree.PART_ROWS", 1)
    image = np.zeros((200, 200), np.uint8)
    image[::2, ::2] = 1
    result = run([cd.Stage(Intensity())], image)
    assert result.lazy_objects.npartitions > 5
    pd.testing.assert_frame_equal(result.lazy_objects.compute().reset_index(drop=True), result.objects)


def test_plan_estimates_blocks_bytes_memory_and_gpu_hours(run, tmp_path):
    import torch

    path = write_ome(tmp_path / "a.zarr", scene("bright", 1600, 300, 0), chunks=256)
    gate = cd.Stage(cd.detectors.Blob(4), 1, 100, block=160)
    ran = run([gate, cd.Stage(marked, block=16)], path).summary["stages"]
    network = cd.detectors.Torch(torch.nn.Conv2d(1, 1, 3, padding=1), activation="sigmoid")
    forecast = cd.plan(cd.Cascade([gate, cd.Stage(network, block=16, halo=1)]), path)
    first, last = forecast.stages
    assert (first.blocks, first.gpu_hours) == (ran[0]["blocks_run"], None)
    assert last.blocks == pytest.approx(ran[1]["blocks_run"], rel=0.3)
    assert last.bytes_read == pytest.approx(last.blocks * 18 * 18 * 2, rel=0.05)
    assert 2e8 < forecast.worker_bytes < 4e9
    if not torch.cuda.is_available():
        # A CPU computes four neighbours of so narrow a layer at once, with a kernel of 3 by 6.
        assert last.gpu_hours == pytest.approx(last.blocks * 16 * 16 * 18 * 2 / 2e13 / 3600, rel=0.1)


def test_plan_counts_all_the_blocks_under_a_gates_box():
    gate = cd.Stage(cd.detectors.Boxes(lambda block: np.array([[1, 1, 5, 5, 0.9]])), 1)
    cascade = cd.Cascade([gate, cd.Stage(Intensity(), block=8)], audit=0)
    assert cd.plan(cascade, np.ones((64, 64), np.uint8)).stages[1].blocks == 4


def test_markers_in_another_order_keep_their_column(cohort, tmp_path):
    markers = {"DAPI": 200, "CD3": 3, "CD8": 8}
    for file, order in (("a", ["DAPI", "CD3", "CD8"]), ("b", ["CD8", "DAPI", "CD3"])):
        voxels = np.stack([np.eye(9, dtype=np.uint16) * markers[name] for name in order])
        tifffile.imwrite(tmp_path / f"{file}.ome.tif", voxels, metadata={"axes": "CYX", "Channel": {"Name": order}})
    table = cohort(cd.Cascade([cd.Stage(Intensity(), channel="DAPI")]), str(tmp_path / "*.ome.tif")).objects
    assert table[[f"mean_intensity_{i}" for i in range(3)]].to_numpy().tolist() == [[200, 3, 8]] * 2


def test_adding_images_loses_none_silently(cohort, slides, run, tmp_path):
    cohort(CASCADE, pd.DataFrame({"Slide": slides[:2]}))
    with pytest.warns(cd.CascadeWarning, match="left out of the tables: _b, a"):
        assert cohort(CASCADE, slides[2:]).finished == ["c"]
    with pytest.raises(InputError, match="give it with the others"):
        run(CASCADE, slides[0], tmp_path / "out", overwrite=True)
    with pytest.raises(InputError, match="run of one image"):
        cd.run_cohort(CASCADE, slides, run(CASCADE, slides[0]).path)


def test_a_row_gives_its_images_voxel_size(slides, tmp_path, client):
    (tmp_path / "recipe.toml").write_text('[[stage]]\nthreshold = 1000\ndetector = { kind = "intensity" }')
    (tmp_path / "list.csv").write_text("image;Voxel size\na.tif;0,5\n=b.ome.tif;2 x 3\nc.tif;\n")
    args = ["recipe.toml", "list.csv", "-o", "out", "--voxel-size", ".25", "--scheduler", client.scheduler.address]
    assert cli("run", *args, cwd=tmp_path).returncode == 0
    table = cd.open_cohort(tmp_path / "out").objects
    assert (table["area_um2"] / table["voxels"]).unique().tolist() == [0.25, 6, 0.0625]


def meets_others(block):
    """Each image has its own value. The second waits for the third, which can only come if they overlap."""
    if block.shape == (30, 30):
        state.seen.add(value := int(block.max()))
        assert value != 2 or wait_for(lambda: 3 in state.seen, 20)
        if value == 4:
            raise OSError("this one always fails")
    return block


def test_short_images_overlap_and_keep_their_order(tmp_path, monkeypatch):
    from distributed import Client

    monkeypatch.setattr("cascade_dask.retry._PAUSES_S", ())
    state.seen, images = set(), [np.diag(np.arange(30) % 2 * (np.arange(30) < 2 * n) * n) for n in range(1, 8)]
    cascade = cd.Cascade([cd.Stage(meets_others, halo=0, align=1)])
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://", "set_as_default": False}
    with Client(n_workers=1, threads_per_worker=4, processes=False, **options) as client:
        found = cd.run_cohort(cascade, images, tmp_path / "out", client=client, progress=False)
        assert not [name for name in client.cluster.workers[0].plugins if name.startswith("cascade")]
    assert [row.get("objects") for row in found.rows] == [1, 2, 3, None, 5, 6, 7]
    assert "always fails" in found.failed["image-3"]


def test_ctrl_c_stops_overlapping_images_and_they_resume(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, time\ndef score(block):\n    time.sleep(60 * os.path.exists('slow') * (block.shape == (9, 9)))\n"
        "    return block"
    )
    recipe = '[[stage]]\nhalo = 0\nalign = 1\ndetector = { kind = "function", target = "slow:score" }'
    (tmp_path / "recipe.toml").write_text(recipe)
    (tmp_path / "slow").touch()
    for name, side in zip("abcd", (8, 9, 9, 9), strict=True):
        np.save(tmp_path / name, np.ones((side, side), np.uint8))
    args = ["run", "recipe.toml", "*.npy", "-o", "out", "--workers", "2"]
    process = subprocess.Popen([sys.executable, "-m", "cascade_dask", *args], cwd=tmp_path, stderr=subprocess.DEVNULL)
    try:
        wait_for((tmp_path / "out/images/c").exists)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130
    finally:
        process.kill()
    (tmp_path / "slow").unlink()
    resumed = cli(*args[:-1], "0", "--json", cwd=tmp_path)
    assert [row["objects"] for row in json.loads(resumed.stdout)["images"]] == [1] * 4
