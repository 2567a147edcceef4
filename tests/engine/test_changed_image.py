"""Guarantee 8, for images: a changed one never gets the old result, and an unchanged one always does."""

import json
import os
import shutil

import dask.array
import h5py
import numpy as np
import pytest
import tifffile
import zarr
from helpers import serve, state, write_ome

import cascade_dask as cd
from cascade_dask.detectors import Intensity
from cascade_dask.errors import InputError
from cascade_dask.image import checksums, stamp

STAGES = [cd.Stage(Intensity(), 1, 10), cd.Stage(Intensity(), 0, 10, block=8)]
CHANGED = "holds another run: the image's voxels have changed"


@pytest.fixture(autouse=True)
def files_settle_at_once(monkeypatch):
    monkeypatch.setattr(stamp, "_CLOCK_TICK_NS", 0)


def scene():
    voxels = np.zeros((200, 200), np.uint8)
    voxels[:8, :24] = voxels[150:156, 20:26] = 200
    return voxels


def written(kind, folder, voxels):
    path = folder / f"image.{kind}"
    if kind == "dask":
        return dask.array.from_array(voxels.copy(), chunks=50)
    if kind == "h5":
        with h5py.File(folder / "new.h5", "w") as file:
            file["raw"] = voxels
        (folder / "new.h5").replace(path)
    elif kind == "zarr":
        zarr.create_array(path, data=voxels, chunks=(50, 50), overwrite=True)
    elif kind == "tif":
        tifffile.imwrite(path, voxels, tile=(32, 32))
    else:
        np.save(path, voxels)
    return path


@pytest.mark.parametrize("until", [None, 0])
@pytest.mark.parametrize("kind", ["npy", "zarr", "h5", "tif", "dask"])
def test_one_changed_voxel_is_noticed_and_a_rewrite_is_not(run, tmp_path, kind, until):
    voxels = scene()
    first = run(STAGES, written(kind, tmp_path, voxels), until=until)
    run(STAGES, written(kind, tmp_path, voxels), first.path, until=until)
    voxels[100, 100] = 255
    with pytest.raises(InputError, match=CHANGED):
        run(STAGES, written(kind, tmp_path, voxels), first.path)
    assert run(STAGES, written(kind, tmp_path, scene()), first.path).count == 2


def test_a_change_on_a_server_is_noticed(run, tmp_path):
    voxels = scene()
    written("zarr", tmp_path, voxels)
    with serve(tmp_path) as (url, _):
        first = run(STAGES, f"{url}/image.zarr")
        assert run(STAGES, f"{url}/image.zarr", first.path).summary == first.summary
        voxels[100, 100] = 255
        written("zarr", tmp_path, voxels)
        with pytest.raises(InputError, match=CHANGED):
            run(STAGES, f"{url}/image.zarr", first.path)


@pytest.mark.parametrize("hidden_by", ["many files", "old times"])
def test_a_change_that_file_times_hide_is_noticed(run, tmp_path, monkeypatch, hidden_by):
    if hidden_by == "many files":
        monkeypatch.setattr(stamp, "_MOST_FILES", 2)
    path = tmp_path / "a.zarr"
    zarr.create_array(path, data=scene() + 1, chunks=(50, 50), compressors=None)
    first, chunk = run(STAGES, path), path / "c/2/2"
    before = chunk.stat()
    chunk.write_bytes(b"\xff" * before.st_size)
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match=CHANGED):
        run(STAGES, path, first.path)


def test_a_channel_that_is_only_measured_counts_too(run):
    voxels, stages = np.stack([scene(), scene()]), [cd.Stage(Intensity(), channel=0, block=8)]

    def image():
        return cd.open_image(dask.array.from_array(voxels.copy()), axes="cyx")

    first = run(stages, image())
    voxels[1, 152, 22] = 7
    with pytest.raises(InputError, match=CHANGED):
        run(stages, image(), first.path)


def test_a_touch_or_added_labels_cost_one_reading_and_nothing_else(run, tmp_path, capsys):
    path = write_ome(tmp_path / "a.zarr", [scene(), scene()[::2, ::2]])
    first = run(STAGES, path)
    run(STAGES, path, first.path, progress=True)
    assert "checking the image" not in capsys.readouterr().err
    (path / "0/c/0/0").touch()
    zarr.create_group(path / "labels")
    larger = run(STAGES, path, first.path, audit=1e9, progress=True)
    assert "checking the image" in capsys.readouterr().err
    assert (larger.count, larger.summary["audit"]["recall_low"]) == (2, 1)
    # Only the larger audit has read this block.
    zarr.open_array(path / "0")[100, 100] = 255
    with pytest.raises(InputError, match=CHANGED):
        run(STAGES, path, first.path)


def rewrites_the_image(block):
    if block.shape == (8, 8) and block[0, 0] == 99:
        np.load(state.path, mmap_mode="r+")[:4, :4] = 0
        os.utime(state.path)
    return block


def test_an_image_that_changes_under_a_run_fails_it(run, tmp_path):
    voxels = scene()
    voxels[192, 192] = 99
    state.path = written("npy", tmp_path, voxels)
    with pytest.raises(InputError, match=CHANGED):
        run([cd.Stage(rewrites_the_image, block=8, halo=0)], state.path, tmp_path / "out")
    assert not cd.open_result(tmp_path / "out", unfinished=True).finished


@pytest.mark.parametrize("lost", ["witnesses.json", "checksums", "checksums/part-*"])
def test_a_run_that_has_lost_its_records_is_refused_and_still_opens(run, tmp_path, lost):
    run(STAGES, scene(), tmp_path / "out")
    (path,) = (tmp_path / "out").glob(lost)
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(InputError, match="still opens"):
        run(STAGES, scene(), tmp_path / "out")
    assert cd.open_result(tmp_path / "out").count == 2


@pytest.mark.parametrize("kind", ["tif", "zarr", "dask", "image", "url"])
def test_a_changed_mask_is_noticed_and_a_rewritten_one_is_not(run, tmp_path, kind):
    mask = np.zeros((200, 200), np.uint8)
    mask[:100] = 1
    with serve(tmp_path) as (url, _):

        def stages():
            path = written(kind if kind in ("tif", "dask") else "zarr", tmp_path, mask)
            path = {"image": cd.open_image(path), "url": f"{url}/image.zarr"}.get(kind, path)
            return [cd.Stage(cd.detectors.Mask(path), block=8), STAGES[1]]

        first = run(stages(), scene())
        assert run(stages(), scene(), first.path).count == 1
        mask[152, 22] = 1
        with pytest.raises(InputError, match="stage 0 detector content differs"):
            run(stages(), scene(), first.path)


@pytest.mark.parametrize(("kind", "recall"), [("dask", None), ("image", 0.9), ("url", None)])
@pytest.mark.filterwarnings("ignore:No gate")
def test_a_mask_too_large_for_a_fingerprint_is_compared_where_it_is_used(run, tmp_path, monkeypatch, kind, recall):
    monkeypatch.setattr(checksums, "_MOST_DIGESTED_VOXELS", 1000)
    mask = np.zeros((200, 200), np.uint8)
    mask[:100] = 1
    with serve(tmp_path) as (url, _):

        def masked_run():
            path = written("dask" if kind == "dask" else "zarr", tmp_path, mask)
            path = {"image": cd.open_image(path), "url": f"{url}/image.zarr"}.get(kind, path)
            stages = [cd.Stage(cd.detectors.Mask(path), block=8), STAGES[1]]
            return run(stages, scene(), tmp_path / "out", region="y=0:120", recall=recall)

        masked_run()
        mask[199, 22] = 1
        assert masked_run().count == 1
        mask[110, 22] = 1
        with pytest.raises(InputError, match="the mask of stage 0 has changed"):
            masked_run()


def test_a_result_reopens_an_image_whose_axes_were_reordered(run, tmp_path):
    np.save(tmp_path / "a.npy", scene()[:, :100])
    result = run(STAGES, tmp_path / "a.npy", axes="xy", voxel_size={"y": 2, "x": 1})
    summary = result.summary
    summary["image"]["options"]["voxel_size"] = [2, 1]  # As format 1 may have it.
    result.folder.write_json("summary.json", summary)
    assert cd.open_result(result.path).open_image().levels[0].voxel_size == (2, 1)


def test_a_run_under_a_remote_mask_is_scored_within_it(run, tmp_path):
    written("zarr", tmp_path, (np.indices((200, 200))[0] < 100).astype(np.uint8))
    with serve(tmp_path) as (url, _):
        result = run([cd.Stage(cd.detectors.Mask(f"{url}/image.zarr")), STAGES[1]], scene())
        scores = cd.evaluate(result, scene() > 0).objects
    assert (scores.true, scores.recall) == (1, 1)


def test_a_run_with_another_journal_layout_opens_but_does_not_go_on(run, tmp_path):
    image, stages = np.eye(16, dtype=np.uint8), [cd.Stage(Intensity(), threshold=0)]
    run(stages, image, tmp_path, workers=0)
    stamp = tmp_path / "checksums/stamp.json"
    stamp.write_text(json.dumps(json.loads(stamp.read_text()) | {"journal": 1}))
    with pytest.raises(InputError, match="another release"):
        run(stages, image, tmp_path, workers=0)
    assert cd.open_result(tmp_path).count == 1


def test_a_report_is_not_drawn_on_another_image(run, tmp_path):
    result = run(STAGES, written("tif", tmp_path, scene()))
    written("tif", tmp_path, scene())
    cd.write_report(result.path)
    written("tif", tmp_path, scene().T.copy())
    with pytest.raises(InputError, match="are not those that the run read"):
        cd.write_report(result.path)
    cd.write_report(result.path, image=False)
