"""However the chunks lie, each is decoded once a machine, in scratch that is bounded and goes with its image."""

import collections
import errno
import itertools
import os
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import dask
import dask.array as da
import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr
from helpers import blobs, reference, state
from hypothesis import given, settings
from hypothesis import strategies as st

import cascade_dask as cd
from cascade_dask.detectors.base import InputSpec
from cascade_dask.engine.groups import running_order
from cascade_dask.engine.layout import lay_out
from cascade_dask.engine.probe.result import ProbeResult
from cascade_dask.engine.shipping import on_workers
from cascade_dask.engine.stages import resolve_stages
from cascade_dask.executor.launch import open_executor
from cascade_dask.executor.options import ExecutorOptions, Workload
from cascade_dask.geometry import Box, Grid
from cascade_dask.geometry.blocks import Tiling
from cascade_dask.image.formats import stored
from cascade_dask.image.formats.arrays import DaskArray
from cascade_dask.image.formats.hdf5.arrays import Datasets
from cascade_dask.image.formats.tensorstored import TensorStored
from cascade_dask.image.scratch import chunks as scratch_chunks
from cascade_dask.image.scratch import levels
from cascade_dask.image.scratch.folder import scratch_folder
from cascade_dask.image.scratch.levels import decoded_once

SCENE = blobs((24, 64, 80), share=0.02)
WHOLE = Box.of(SCENE.shape)
PLANE = (1, *SCENE.shape[1:])
LAST = cd.Stage(cd.detectors.Intensity(), level=0, threshold=1000, block=(8, 16, 16), halo=2)
GATE = cd.Stage(cd.detectors.Intensity(), level=1, threshold=1200, downsample="max", block=(4, 8, 8))


@pytest.fixture
def small(monkeypatch):
    """Limits to the scale of the scene: its chunks are awkward, and no worker can keep more than one in memory."""
    monkeypatch.setattr(levels, "_AWKWARD_BYTES", 2**10)
    monkeypatch.setattr(scratch_chunks, "_PAGE_BYTES", 2**12)
    monkeypatch.setattr(scratch_chunks, "_OPEN_PAGES", 4)
    monkeypatch.setattr(stored.StoredArray, "cache_bytes", lambda array, _: 0 if array.keeps_chunks else 2**16)
    monkeypatch.setattr("cascade_dask.engine.groups._GROUP_BLOCKS", 4)


@pytest.fixture
def decodes(small, monkeypatch):
    """How often each chunk was asked of its library, without those for the report's pictures."""
    counts, lock = collections.Counter(), threading.Lock()

    def count(kind, name, indices):
        original = getattr(kind, name)

        def counted(array, wanted):
            with lock:
                counts.update((array.location.url, index) for index in indices(array, wanted))
            return original(array, wanted)

        monkeypatch.setattr(kind, name, counted)

    def under(array, boxes):
        return [index for box in boxes for index in box.cells(array.chunks).points()]

    count(TensorStored, "read", lambda array, box: under(array, [box]))
    count(TensorStored, "read_many", under)
    count(stored.ChunkedArray, "_fetched", lambda _, indices: indices)
    count(DaskArray, "read_many", under)
    count(Datasets, "read_many", under)
    monkeypatch.setattr("cascade_dask.report.write._write_own_report", lambda *_: None)
    monkeypatch.setattr("cascade_dask.pipeline.require_worker_access", lambda *_: None)
    return counts


def in_zarr(folder, chunks, voxels=SCENE):
    zarr.create_array(folder / "a.zarr", data=voxels, chunks=chunks, overwrite=True)
    return folder / "a.zarr"


def in_hdf5(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("a", data=np.tile(SCENE, (1, 1, 2)), chunks=(1, 64, 160), compression="gzip")
    return folder / "a.h5"


def in_tiffs(folder, rows):
    (folder / "planes").mkdir()
    for z, plane in enumerate(SCENE):
        tifffile.imwrite(folder / "planes" / f"{z}.tif", plane, compression="zlib", rowsperstrip=rows)
    return folder / "planes"


def interleaved(folder):
    path = in_zarr(folder, (*PLANE, 2), np.stack([SCENE[::-1], SCENE], axis=-1))
    return cd.open_image(path, axes="zyxc", channel=1)


LAYOUTS = {
    "planes": lambda folder: in_zarr(folder, PLANE),
    "one chunk": lambda folder: in_zarr(folder, SCENE.shape),
    "rows": lambda folder: in_zarr(folder, (2, 5, 80)),
    "columns": lambda folder: in_zarr(folder, (3, 64, 3)),
    "pencils": lambda folder: in_zarr(folder, (24, 5, 5)),
    "interleaved": interleaved,
    "hdf5": in_hdf5,
    "one strip": lambda folder: in_tiffs(folder, 64),
    "strips": lambda folder: in_tiffs(folder, 6),
    "dask planes": lambda _: da.from_array(SCENE, PLANE),
    "dask whole": lambda _: da.from_array(SCENE, SCENE.shape),
}


def scratch_folders(client):
    parents = {Path(worker.local_directory).parent for worker in client.cluster.workers.values()}
    return {folder for parent in parents for folder in parent.glob("cascade-dask-chunks-*")}


def kept_bytes(parent):
    return sum(file.stat().st_size for file in parent.glob("cascade-dask-chunks-*/[0-9]*"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_dense_run_decodes_each_chunk_once(layout, decodes, run, tmp_path):
    image = cd.open_image(LAYOUTS[layout](tmp_path))
    result = run([LAST], image)
    assert len(decodes) == Box.of(image.levels[0].shape).cells(image.levels[0].chunks).size
    assert set(decodes.values()) == {1}
    np.testing.assert_array_equal(result.labels, reference(np.asarray(image[0]), 1000))


def test_a_computed_gate_following_and_the_audit_decode_each_chunk_once(decodes, run, tmp_path):
    result = run([GATE, LAST], in_zarr(tmp_path, PLANE), audit=1e9)
    assert len(decodes) == len(SCENE) and set(decodes.values()) == {1}
    assert 0 < len(result.objects) < reference(SCENE, 1000).max()


def test_calibration_decodes_each_chunk_once(decodes, run, tmp_path):
    run([GATE, LAST], in_zarr(tmp_path, PLANE), recall=0.5)
    assert len(decodes) == len(SCENE) and set(decodes.values()) == {1}


@pytest.mark.parametrize("count", [1, 5])
def test_pictures_are_decoded_once(count, small, tmp_path, monkeypatch):
    (tmp_path / "planes").mkdir()
    for z in range(count):
        (tmp_path / "planes" / f"{z}.png").write_bytes(imagecodecs.png_encode(SCENE[z]))
    image = cd.open_image(tmp_path / "planes" if count > 1 else tmp_path / "planes" / "0.png")
    calls, decode = [], imagecodecs.png_decode
    monkeypatch.setattr(imagecodecs, "png_decode", lambda data: calls.append(data) or decode(data))
    whole = Box.of(image.levels[0].shape)
    with decoded_once(image, str(tmp_path)) as image:
        for block in whole.tiles((16,) * len(whole.lo)):
            np.testing.assert_array_equal(image.read(0, block)[0], SCENE[:count].squeeze()[block.slices])
    assert len(calls) == count


def test_a_rechunked_dask_array_computes_each_plane_once(small):
    computed = []

    def noted(plane, block_id=None):
        computed.append(block_id)
        return plane

    planes = da.from_array(SCENE, PLANE).map_blocks(noted, meta=SCENE[:0])
    image = cd.open_image(planes.rechunk(8, method="tasks"))
    with decoded_once(image) as image:
        for block in WHOLE.tiles((8, 16, 16)):
            np.testing.assert_array_equal(image.read(0, block)[0], SCENE[block.slices])
    assert sorted(computed) == [(z, 0, 0) for z in range(len(SCENE))]


def test_tiny_hdf5_chunks_are_read_many_at_once(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=SCENE, chunks=(2, 2, 2), compression="gzip")
    calls, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *args: calls.append(args) or read(*args))
    box = Box((1, 3, 5), SCENE.shape)
    with decoded_once(cd.open_image(tmp_path / "a.h5")) as image:
        np.testing.assert_array_equal(image.read(0, box)[0], SCENE[box.slices])
    assert len(calls) < 10


def test_a_mask_is_decoded_once_and_only_the_chunks_under_it(decodes, run, tmp_path):
    voxels = np.zeros_like(SCENE)
    voxels[10:13, 20:28, 20:28] = 2000
    mask = in_zarr(tmp_path / "mask", PLANE, (voxels > 0).astype(np.uint8))
    gate = cd.Stage(cd.detectors.Mask(mask), level=0, block=(4, 16, 16), margin=0)
    image = in_zarr(tmp_path, (1, 4, 80), voxels)
    result = run(cd.Cascade([gate, LAST], audit=0), image, region="z=8:16,y=16:32")
    assert len(result.objects) == 1
    read = [index for url, index in decodes if url == str(image)]
    assert set(read) == set(itertools.product(range(6, 18), range(3, 9), [0]))
    assert max(decodes.values()) <= 2


def test_good_chunks_use_no_scratch(tmp_path):
    for chunks in ((64, 64, 64), (128, 128, 128), (1, 256, 256), (8, 8, 8)):
        zarr.create_array(tmp_path / "a", shape=(999, 9999, 9999), chunks=chunks, dtype="u2", overwrite=True)
        image = cd.open_image(tmp_path / "a")
        with decoded_once(image) as same:
            assert same is image


@pytest.mark.parametrize("chunks", [(1, 4096, 4096), (1, 1, 4096), (4096, 2, 2), (1, 1024, 1024), (256, 256, 256)])
def test_awkward_chunks_use_scratch(chunks, tmp_path):
    zarr.create_array(tmp_path / "a", shape=(4096,) * 3, chunks=chunks, dtype="u2")
    with decoded_once(cd.open_image(tmp_path / "a"), str(tmp_path)) as image:
        assert not image.read(0, Box.of((1, 1, 1))).any()
        assert 0 < kept_bytes(tmp_path) <= max(2**20, 2 * np.prod(chunks)) + 2**12


@settings(max_examples=40)
@given(st.data())
def test_any_reads_in_any_room_are_right_and_decode_only_what_they_need(tmp_path_factory, data):
    random = np.random.default_rng(data.draw(st.integers(0, 999)))
    voxels = random.integers(0, 2**16, (9, 11, 13)).astype(data.draw(st.sampled_from(["<u2", ">f4", "?"])))
    chunks = tuple(data.draw(st.integers(2, n + 2)) for n in voxels.shape)
    room = data.draw(st.sampled_from([0, 500, 2000, 2**20]))
    asked, needed, parent = collections.Counter(), set(), tmp_path_factory.mktemp("scratch")

    class Counted:
        shape, dtype = voxels.shape, voxels.dtype

        def __getitem__(self, slices):
            box = Box.between(*zip(*((part.start, part.stop) for part in slices), strict=True))
            asked.update(box.cells(chunks).points())
            return voxels[slices]

    Counted.chunks = chunks
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(levels, "_AWKWARD_BYTES", 0)
        patch.setattr(scratch_chunks, "_PAGE_BYTES", 300)
        with decoded_once(cd.open_image(Counted(), axes="zyx"), str(parent), limit=room) as image:
            for _ in range(6):
                lo, last = np.sort(random.integers(0, voxels.shape, (2, 3)), axis=0)
                box = Box.between(lo, last + 1)
                needed.update(box.cells(chunks).points())
                np.testing.assert_array_equal(image.read(0, box)[0], voxels[box.slices])
                assert kept_bytes(parent) <= room
    assert set(asked) == needed
    assert room < 2**20 or set(asked.values()) == {1}


def test_room_for_a_few_planes_is_enough(decodes, run, tmp_path):
    deep = np.tile(SCENE, (5, 1, 1))
    with dask.config.set({"cascade-dask.scratch-limit": deep.nbytes // 3}):
        result = run([LAST], in_zarr(tmp_path, PLANE, deep))
    # Twenty blocks lie over each plane. A slow task may come back to planes that the others have left.
    assert decodes.total() < 3 * len(deep)
    np.testing.assert_array_equal(result.labels, reference(deep, 1000))


@pytest.mark.parametrize(("chunks", "axes"), [((1, 512, 512), [0]), ((512, 1, 1), [1, 2]), ((1, 1, 512), [0, 1])])
def test_groups_that_share_chunks_run_together(chunks, axes, tmp_path):
    zarr.create_array(tmp_path / "a", shape=(512,) * 3, chunks=chunks, dtype="u2")
    (bound,) = resolve_stages(cd.Cascade([LAST]), cd.open_image(tmp_path / "a"))
    tiling = Tiling(Grid((512,) * 3, (32,) * 3), (2, 2, 2), (1, 1, 1))
    groups = np.random.default_rng(0).permutation(tiling.groups.count)[:400]
    order = running_order(bound, tiling, groups)
    assert sorted(order) == sorted(groups)
    turns = [key for key, _ in itertools.groupby(map(tuple, tiling.groups.indices(order)[:, axes]))]
    assert len(turns) == len(set(turns))


@pytest.mark.parametrize(("chunks", "block"), [((1, 4096, 4096), (8, 128, 128)), ((64, 64, 64), (128, 128, 128))])
def test_a_computed_gate_s_block_lies_over_few_planes(chunks, block, tmp_path):
    zarr.create_array(tmp_path / "a", shape=(4096,) * 3, chunks=chunks, dtype="u2")
    image = cd.open_image(tmp_path / "a")
    cascade = cd.Cascade([cd.Stage(cd.detectors.Intensity(), level=3, threshold=1), LAST])
    probes = [ProbeResult(InputSpec.known([0, 0, 0]))] * 2
    assert lay_out(cascade, image, resolve_stages(cascade, image), probes, None)[0].tiling.blocks.cell == block


def test_scratch_leaves_half_of_the_free_disk(small, tmp_path, monkeypatch):
    image, free = cd.open_image(in_zarr(tmp_path, PLANE)), SCENE.nbytes
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free - kept_bytes(tmp_path)))
    with decoded_once(image, str(tmp_path)) as image:
        np.testing.assert_array_equal(image.read(0, WHOLE)[0], SCENE)
        assert free / 4 < kept_bytes(tmp_path) <= free / 2


@pytest.mark.parametrize("fault", ["full", "cut short", "deleted", "no folder"])
def test_a_failing_disk_costs_only_speed(fault, small, tmp_path, monkeypatch):
    image, parent, write = cd.open_image(in_zarr(tmp_path, (2, 5, 80))), tmp_path / "scratch", os.pwrite
    calls = itertools.count()

    def failing(file, data, offset):
        if fault == "cut short" and next(calls) < 40:
            return write(file, data[:999], offset)
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault != "no folder":
        parent.mkdir()
    with decoded_once(image, str(parent)) as image:
        image.read(0, Box.of((3, 7, 7)))
        if fault == "deleted":
            shutil.rmtree(parent)
        monkeypatch.setattr(os, "pwrite", failing)
        for box in [*WHOLE.tiles((7, 33, 80)), WHOLE]:
            np.testing.assert_array_equal(image.read(0, box)[0], SCENE[box.slices])


def test_a_damaged_chunk_is_an_error_each_time_and_is_not_kept(small, tmp_path):
    path = in_zarr(tmp_path, PLANE)
    whole = (chunk := path / "c/5/0/0").read_bytes()
    chunk.write_bytes(whole[:99])
    with decoded_once(cd.open_image(path), str(tmp_path)) as image:
        for _ in range(2):
            with pytest.raises(OSError, match="c/5/0/0"):
                image.read(0, WHOLE)
        chunk.write_bytes(whole)
        np.testing.assert_array_equal(image.read(0, WHOLE)[0], SCENE)


def test_scratch_goes_with_the_run_and_never_serves_the_next(small, run, client, tmp_path):
    image, state.seen = cd.open_image(in_zarr(tmp_path, PLANE)), set()
    state.look = lambda: state.seen.update(scratch_folders(client))

    def looking(voxels):
        import helpers

        helpers.state.look()
        return voxels

    stage = cd.Stage(cd.detectors.Function(looking), level=0, threshold=1000, halo=0)
    for voxels in (SCENE, SCENE[::-1]):
        zarr.open_array(image.location)[:] = voxels
        np.testing.assert_array_equal(run([stage], image).labels, reference(voxels, 1000))
    assert len(state.seen) >= 2 and not any(folder.exists() for folder in state.seen)


def first_pencil(image):
    return image.read(0, Box.of((3, 1, 1))).sum()


def test_local_workers_free_an_image_s_files_with_it(tmp_path):
    planes = cd.open_image(in_zarr(tmp_path, (1, 2048, 2048), np.ones((3, 2048, 2048), np.uint8)))
    with open_executor(ExecutorOptions(workers=1), Workload(0, keeps_gpus=True)) as executor:
        scratch = Path(executor.workers.shared_folder)
        for image in (planes, cd.open_image(np.ones((3, 2048, 2048), np.uint8))):
            with on_workers(executor, image):
                assert executor.call(first_pencil, image) == 3
                assert sum(file.stat().st_size for file in scratch.rglob("*")) >= 3 * 2**22
            assert sum(file.stat().st_size for file in scratch.rglob("*")) < 2**20


def test_the_last_user_deletes_a_folder_and_the_next_one_that_of_a_killed_process(tmp_path):
    script = "import os, sys; from cascade_dask.image.scratch.folder import scratch_folder as folder\n"
    script += "with folder(sys.argv[1], 'killed'): os._exit(0)"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    (left,) = tmp_path.iterdir()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(scratch_folder(str(tmp_path), "a")))
        with scratch_folder(str(tmp_path), "a") as same, scratch_folder(str(tmp_path), "b"):
            assert same == str(folder)
        assert list(tmp_path.iterdir()) == [folder] != [left]
    assert not list(tmp_path.iterdir())


def test_a_forecast_charges_each_plane_once(decodes, tmp_path, monkeypatch):
    """The clock moves by a second for each chunk that is decoded."""
    monkeypatch.setattr("time.perf_counter", lambda: float(decodes.total()))
    stages = cd.plan(cd.Cascade([GATE, LAST]), in_zarr(tmp_path, PLANE)).stages
    assert set(decodes.values()) == {1}
    assert sum(stage.hours for stage in stages) * 3600 == pytest.approx(len(SCENE))
