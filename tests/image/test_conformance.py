"""One scene in every format and on every kind of storage: the same voxels and objects, and the same failures."""

import functools
import pickle
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import servers
import tifffile
import writers as w
import zarr
from helpers import blobs, pyramid, reference, write_ome

import cascade_dask as cd
from cascade_dask.geometry import Box
from cascade_dask.image.scratch.levels import decoded_once

SCENE = blobs((20, 70, 90), share=0.01)
FACTORS = [(1, 1, 1), (1, 2, 2), (2, 4, 4)]
LEVELS = pyramid(SCENE, FACTORS[1:])
OFFSET = (6, -40, 1000)


class Case(NamedTuple):
    write: Callable
    suffix: str = ""
    levels: int = 3
    sized: bool = True
    origin: tuple = (0, 0, 0)
    own_levels: bool = False


def case(write, *about, **options):
    known = {key: options.pop(key) for key in Case._fields if key in options}
    return Case(functools.partial(write, **options), *about, **known)


def _xyz(path, levels):
    scales = [np.multiply(f, w.VOXEL_UM)[::-1] for f in FACTORS]
    write_ome(path, [level.T for level in levels], 32, scales, "xyz")


def _gzip_level_minus_one(path, levels):
    """As Java writes it; tensorstore refuses this."""
    from numcodecs import GZip

    w.old_ome_zarr(path, levels, "0.3", compressors=GZip(-1))


def _lz4(path, levels):
    import hdf5plugin

    w.imaris(path, levels, **hdf5plugin.LZ4())


CASES = {
    "ome-zarr 0.1": case(w.old_ome_zarr, version="0.1", sized=False),
    "ome-zarr 0.2 big-endian": Case(
        lambda path, levels: w.old_ome_zarr(path, [a.astype(">u2") for a in levels], "0.2"), sized=False
    ),
    "ome-zarr 0.3 from Java": Case(_gzip_level_minus_one, sized=False),
    "ome-zarr 0.4": case(w.ome_zarr_py, version="0.4"),
    "ome-zarr 0.5": case(w.ome_zarr_py, version="0.5"),
    "ome-zarr 0.5 sharded": case(w.ngff_zarr, chunks_per_shard=2, own_levels=True),
    "ome-zarr 0.6": case(w.ngff_zarr, version="0.6", chunks=32, own_levels=True),
    "ome-zarr xyz": Case(_xyz),
    "zarr": Case(lambda path, levels: zarr.create_array(path, data=levels[0], chunks=(9, 33, 47)), "", 1, False),
    "n5 cosem": case(w.n5),
    "n5 viewer": case(w.n5, style="viewer"),
    "n5 viewer scales": case(w.n5, style="scales"),
    "precomputed": case(w.cloud_volume, offset=OFFSET, origin=OFFSET),
    "precomputed gzip": case(w.cloud_volume, compress="gzip"),
    "precomputed brotli": case(w.cloud_volume, compress="br"),
    "precomputed segmentation": Case(
        lambda path, levels: w.cloud_volume(path, [a.astype("u4") for a in levels], "compressed_segmentation", "gzip")
    ),
    "precomputed sharded": case(w.cloud_volume, sharded=True, offset=OFFSET, origin=OFFSET),
    "imaris": case(w.imaris, ".ims"),
    "imaris lz4": Case(_lz4, ".ims"),
    "hdf5": case(w.hdf5, ".h5", 1),
    "hdf5 chunked": case(w.hdf5, ".h5", 1, chunks=(7, 30, 40), compression="gzip", shuffle=True, dtype=">u2"),
    "tiff strips": Case(
        lambda path, levels: tifffile.imwrite(path, levels[0], compression="lzw", rowsperstrip=16), ".tif", 1, False
    ),
    "ome-tiff": case(w.ome_tiff, ".ome.tif", 2, tile=(32, 32), compression="zlib"),
    "imagej big-endian": case(w.imagej, ".tif", 1, byteorder=">"),
    "tiff planes": case(w.planes, "", 1, False),
    "tiff planes compressed": case(w.planes, "", 1, False, compression="zstd", rowsperstrip=32),
    "png planes": Case(lambda path, levels: w.planes(path, levels, "png"), "", 1, False),
    "npy": Case(lambda path, levels: np.save(path, levels[0]), ".npy", 1, False),
    "npy fortran": Case(lambda path, levels: np.save(path, np.asfortranarray(levels[0])), ".npy", 1, False),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


@pytest.fixture(scope="module", params=CASES)
def written(request, root):
    """A case and its path, which has a space in it."""
    chosen = CASES[request.param]
    path = root / f"the {request.param.replace('.', '')}{chosen.suffix}"
    chosen.write(path, LEVELS)
    return chosen, path


def check(image, chosen):
    assert (image.axes, len(image), image.origin) == (("z", "y", "x"), chosen.levels, chosen.origin)
    assert image.dtype.isnative
    # As a worker gets it.
    image = pickle.loads(pickle.dumps(image))
    random = np.random.default_rng(0)
    for index, level in enumerate(image.levels):
        assert (level.factors, level.offset) == (FACTORS[index], (0, 0, 0))
        size = pytest.approx(np.multiply(FACTORS[index], w.VOXEL_UM)) if chosen.sized else None
        assert level.voxel_size == size
        assert image.sources[index].stored([Box.of((1, 1, 1)), Box.of(level.shape)], 0) == [True, True]
        if index and chosen.own_levels:
            continue
        corners = [np.sort(random.integers(0, np.add(level.shape, 1), (2, 3)), axis=0) for _ in range(2)]
        for box in [*(Box.between(*pair) for pair in corners), Box.of(level.shape)]:
            if box.size:
                np.testing.assert_array_equal(image.read(index, box)[0], LEVELS[index][box.slices])


def test_reads_the_scene(written):
    chosen, path = written
    check(cd.open_image(path), chosen)


def test_gives_the_same_objects(written, run):
    chosen, path = written
    gate = cd.Stage(cd.detectors.Intensity(), level=1, threshold=800 if chosen.own_levels else 1000, downsample="max")
    # `check` reads every format as a worker does, so the run itself needs no cluster.
    last = cd.Stage(cd.detectors.Intensity(), level=0, threshold=1000, block=(10, 24, 24))
    result = run([gate, last], path, workers=0)
    expected = reference(SCENE, 1000)
    assert expected.max() > 10
    np.testing.assert_array_equal(result.labels, expected)
    centres = np.array([np.argwhere(expected == i).mean(axis=0) for i in range(1, expected.max() + 1)])
    np.testing.assert_allclose(result.objects[["z", "y", "x"]], centres + chosen.origin)


def test_reads_over_http_alone_and_through_shared_files(written, root, tmp_path):
    chosen, path = written
    with servers.running(servers.files(root)) as server:
        image = cd.open_image(f"{server.url}/{path.name}")
        check(image, chosen)
        with decoded_once(image, str(tmp_path)) as shared:
            check(shared, chosen)


def test_reads_from_s3(written, s3):
    import s3fs

    chosen, path = written
    s3fs.S3FileSystem(**s3).put(str(path), f"test/conformance/{path.name}", recursive=True)
    check(cd.open_image(f"s3://test/conformance/{path.name}", storage_options=s3), chosen)


def copied(path, folder):
    return (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)


@pytest.mark.parametrize("kept", [0.6, 0])
def test_a_truncated_file_is_an_error(written, tmp_path, kept):
    path = copied(written[1], tmp_path)
    file = max(filter(type(path).is_file, path.rglob("*")), key=lambda f: f.stat().st_size, default=path)
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises((cd.CascadeError, OSError, RuntimeError, ValueError, EOFError)):
        image = cd.open_image(path)
        for index, level in enumerate(image.levels):
            image.read(index, Box.of(level.shape))


def test_a_worker_that_cannot_see_the_image_fails(written, tmp_path):
    path = copied(written[1], tmp_path)
    sent = pickle.dumps(cd.open_image(path))
    path.rename(tmp_path / "elsewhere")
    with pytest.raises(OSError):
        pickle.loads(sent).read(0, Box.of(SCENE.shape))


def test_a_refused_read_is_an_error(written, root):
    with servers.running(servers.files(root)) as server:
        image = cd.open_image(f"{server.url}/{written[1].name}")
        image.read(0, Box.of((1, 1, 1)))
        server.before = lambda request: (403, b"", {})
        with pytest.raises(OSError, match=r"403|PERMISSION_DENIED"):
            image.read(0, Box.of(SCENE.shape))
