"""The pyramid writer, against zarr-python, scikit-image and ome-zarr-models."""

import collections
import dataclasses
import json
import math
import time

import numpy as np
import pytest
import servers
import writers as w
import zarr
from helpers import blobs, cli, write_ome
from hypothesis import given
from hypothesis import strategies as st
from ome_zarr_models.v05.image import Image as OmeImage
from skimage.measure import block_reduce

import cascade_dask as cd
from cascade_dask.errors import InputError, RunError
from cascade_dask.image.stamp import ImageStamp
from cascade_dask.pyramid import plan as planning
from cascade_dask.pyramid.folder import PyramidFolder
from cascade_dask.storage.claim import claim_folder
from cascade_dask.storage.contents import NOTHING
from cascade_dask.storage.folder import Folder

SCENE = blobs((21, 75, 130), share=0.01)


@pytest.fixture
def write(client, tmp_path, monkeypatch):
    """`cd.write_pyramid` with tiles so small that the scene has many."""
    for name, size in {"_TILE_BYTES": 2**16, "_WIDE_TILE_BYTES": 2**17, "_CHUNK_VOXELS": 2**12}.items():
        monkeypatch.setattr(planning, name, size)

    def write(image, out=tmp_path / "out.ome.zarr", **options):
        return cd.write_pyramid(image, out, client=client, progress=False, **options)

    return write


def halved(array, step, method):
    reduced = block_reduce(array.astype(float), step, getattr(np, f"nan{method}"), np.nan)
    return np.rint(reduced) if array.dtype.kind != "f" else reduced


@pytest.mark.parametrize("method", ["mean", "max"])
def test_levels_translations_and_shards(write, method):
    image = write(cd.open_image(SCENE, voxel_size=(2, 0.5, 0.5)), method=method, levels=6)
    group = zarr.open_group(image.location, mode="r")
    (multiscale,) = OmeImage.from_zarr(group).ome_attributes.multiscales
    expected, scale = SCENE, np.array([2, 0.5, 0.5])
    for dataset, step in zip(multiscale.datasets, [(1, 1, 1), (1, 2, 2), (1, 2, 2), *[(2, 2, 2)] * 3], strict=True):
        expected, scale = halved(expected, step, method).astype(SCENE.dtype), scale * step
        np.testing.assert_array_equal(group[dataset.path][...], expected)
        assert group[dataset.path].shards is not None
        assert dataset.coordinateTransformations[0].scale == scale.tolist()
        assert dataset.coordinateTransformations[1].translation == ((scale - (2, 0.5, 0.5)) / 2).tolist()
    assert not np.any([level.offset for level in image.levels])
    assert group["0"].nchunks_initialized > 8


@pytest.mark.parametrize("dtype", ["bool", "int8", "float32"])
def test_channels_times_and_types(write, dtype):
    data = np.random.default_rng(0).integers(0, 2, (30, 2, 40, 3)).astype(dtype)
    image = write(cd.open_image(data, axes="ytxc"), levels=2, method="max")
    OmeImage.from_zarr(zarr.open_group(image.location, mode="r"))
    assert (image.axes, image.channels, image.dtype) == (("t", "y", "x"), 3, dtype)
    np.testing.assert_array_equal(image[1], halved(data.transpose(3, 1, 0, 2), (1, 1, 2, 2), "max"))


def test_names_offsets_and_positions_are_kept(write, run, tmp_path):
    w.imaris(tmp_path / "a.ims", [SCENE[:8, :32]], channels=2)
    image = write(tmp_path / "a.ims", tmp_path / "a.zarr")
    OmeImage.from_zarr(zarr.open_group(image.location, mode="r"))
    assert image.channel_names == ("stain 0", "stain 1")
    w.cloud_volume(tmp_path / "v", [SCENE], offset=(7, -30, 900))
    cascade = [cd.Stage(cd.detectors.Intensity(), level=0, threshold=1000)]
    before, after = run(cascade, tmp_path / "v"), run(cascade, write(tmp_path / "v"))
    assert len(before.objects) and before.objects.equals(after.objects)
    OmeImage.from_zarr(zarr.open_group(f"{before.path}/labels.ome.zarr", mode="r"))


@pytest.mark.parametrize("chunks", [(5, 25, 30), (1, 75, 130)])
def test_the_source_is_read_once(write, tmp_path, chunks, monkeypatch):
    monkeypatch.setattr("cascade_dask.image.formats.stored.StoredArray.cache_bytes", lambda *_: 0)
    source = zarr.open(write_ome(tmp_path / "a", [SCENE], chunks))["0"]
    with servers.running(servers.files(tmp_path)) as server:
        np.testing.assert_array_equal(write(f"{server.url}/a", levels=4)[0], SCENE)
    asked = collections.Counter(request.path for request in server.asked if "/c/" in request.path)
    assert len(asked) == source.nchunks and set(asked.values()) == {1}


@given(st.lists(st.tuples(st.integers(1, 10**5), st.integers(1, 1100)), min_size=2, max_size=3), st.integers(1, 9))
def test_tiles_are_whole_chunks_and_whole_shards_of_bounded_size(sides, depth):
    shape, chunks = zip(*((n, min(n, c)) for n, c in sides), strict=True)
    ndim = len(shape)
    image = cd.open_image(np.broadcast_to(np.uint16(0), shape), axes="zyx"[-ndim:], voxel_size=(depth, 1, 1)[-ndim:])
    level = dataclasses.replace(image.levels[0], chunks=chunks)
    passes = planning.plan_pyramid(dataclasses.replace(image, levels=(level,)), None)
    assert not np.mod(passes[0].tiles.cell, chunks).any()
    assert passes[0].tiles.box(0).size <= max(2**27, math.prod(chunks))
    outputs = [output for one in passes for output in one.outputs]
    assert [output.number for output in outputs] == list(range(len(outputs))) and max(outputs[-1].level.shape) <= 256
    for one in passes:
        for output in one.outputs:
            assert not np.mod(output.shard, output.level.chunks).any()
            assert tuple(-(-np.array(output.level.shape) // output.shard)) == one.tiles.shape


def test_an_interrupted_pyramid_is_no_image_and_resumes(write, tmp_path, monkeypatch):
    monkeypatch.setattr("cascade_dask.retry._PAUSES_S", ())
    write_ome(tmp_path / "a", [SCENE], 16)
    with servers.running(servers.files(tmp_path)) as server:
        server.before = lambda request: (403, b"", {}) if request.path.endswith("c/1/4/8") else None
        with pytest.raises(RunError, match=r"reading z=.*c/1/4/8"):
            write(f"{server.url}/a", levels=4)
        with pytest.raises(InputError, match=r"unfinished\.json"):
            cd.open_image(tmp_path / "out.ome.zarr")
        first = tmp_path / "out.ome.zarr/0/c/0/0/0"
        written, server.before = first.stat().st_mtime_ns, lambda request: None
        source = zarr.open(tmp_path / "a")["0"]
        array = json.loads((tmp_path / "out.ome.zarr/0/zarr.json").read_text())
        shard = array["chunk_grid"]["configuration"]["chunk_shape"]
        for tile in [(0, 0, 0), (0, 1, 1)]:
            voxel = tuple(np.multiply(tile, shard).tolist())
            source[voxel] += 1
            with pytest.raises(InputError, match="has changed"):
                write(f"{server.url}/a", levels=4)
            source[voxel] -= 1
        np.testing.assert_array_equal(write(f"{server.url}/a", levels=4)[0], SCENE)
    assert first.stat().st_mtime_ns == written


def test_after_a_restart_the_tiles_of_an_unfinished_pyramid_are_compared(write, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageStamp, "of", lambda image: ImageStamp("unchanged", is_proof=True))
    with monkeypatch.context() as patch:
        patch.setattr(PyramidFolder, "finish", lambda self: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            write(SCENE[:8], levels=3)
    (tmp_path / "out.ome.zarr/1/c/0/0/0").unlink()
    monkeypatch.setattr("psutil.boot_time", time.time)
    with pytest.raises(InputError, match="power cut"):
        write(SCENE[:8], levels=3)


def test_a_folder_that_is_being_written_is_refused(write, tmp_path):
    with (
        claim_folder(Folder.of(tmp_path / "out.ome.zarr"), NOTHING, (), list),
        pytest.raises(InputError, match="in use"),
    ):
        write(SCENE)


def test_a_finished_pyramid_that_lost_a_shard_is_refused(write, tmp_path):
    write(SCENE, levels=2)
    (tmp_path / "out.ome.zarr/1/c/0/0/0").unlink()
    with pytest.raises(InputError, match="has lost 1 of its shards"):
        write(SCENE, levels=2)


def test_nothing_is_overwritten_unasked(write, tmp_path):
    source = write_ome(tmp_path / "a", [SCENE[:4]])
    write(source, levels=3)
    for out, options, message in (
        (tmp_path / "out.ome.zarr", {"method": "max"}, "another pyramid"),
        (source / "inside", {}, "inside the input"),
        (tmp_path, {"overwrite": True}, "no pyramid written by this command"),
        (write_ome(tmp_path / "b", [SCENE[0]]), {"overwrite": True}, "no pyramid written by this command"),
        (tmp_path / "c", {"method": "median"}, "unknown"),
        (tmp_path / "c", {"levels": 30}, "from 1 to 9"),
    ):
        with pytest.raises(InputError, match=message):
            write(source, out, **options)
    (tmp_path / "out.ome.zarr/notes.txt").write_text("mine")
    assert not np.asarray(write(np.zeros_like(SCENE), levels=2, overwrite=True)[0]).any()
    assert sorted(path.name for path in (tmp_path / "out.ome.zarr").iterdir()) == ["0", "1", "notes.txt", "zarr.json"]


def test_the_command_writes_to_s3(tmp_path, s3):
    w.planes(tmp_path / "planes", [SCENE])
    storage = [part for key in ("endpoint_url", "key", "secret") for part in ("--storage", f"{key}={s3[key]}")]
    done = cli(
        "pyramid", tmp_path / "planes", "-o", "s3://test/p.ome.zarr", "--levels", 4, "--workers", 1, "--json", *storage
    )
    assert len(json.loads(done.stdout)["levels"]) == 4 and s3["secret"] not in done.stdout + done.stderr
    np.testing.assert_array_equal(cd.open_image("s3://test/p.ome.zarr", storage_options=s3)[0], SCENE)


def test_a_source_that_is_written_again_is_compared(client, tmp_path):
    voxels, source = np.ones((600, 600), np.uint8), tmp_path / "source.npy"
    for _ in range(2):
        np.save(source, voxels)
        assert cd.write_pyramid(source, tmp_path / "out.zarr", client=client)[0].sum().compute() == voxels.size
    voxels[-1, -1] = 2
    np.save(source, voxels)
    with pytest.raises(InputError, match="has changed"):
        cd.write_pyramid(source, tmp_path / "out.zarr", client=client)
    with pytest.raises(InputError, match="OME-Zarr folder"):
        cd.write_pyramid(source, tmp_path / "out.ome.tif", client=client)
