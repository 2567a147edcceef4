"""HDF5 beside the user's own h5py, data that lies in other files, Imaris and BigDataViewer."""

import pickle
import subprocess
import sys

import h5py
import numpy as np
import pytest
import servers
import writers as w
from helpers import blobs, pyramid

import cascade_dask as cd
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box

VIEWS = np.random.default_rng(0).integers(0, 2**16, (2, 4, 4, 16, 20), dtype=np.uint16)
VOLUME = VIEWS[0, 0]
SCENE = blobs((20, 70, 90), share=0.01)
LEVELS = pyramid(SCENE, [(1, 2, 2)])


def voxels(image):
    return image.read(0, Box.of(image.levels[0].shape))[0]


@pytest.fixture
def joined(tmp_path):
    """A file whose datasets all equal `VOLUME`, and lie in it or in others."""
    w.hdf5(tmp_path / "part.h5", [VOLUME], chunks=(2, 8, 8))
    VOLUME.tofile(tmp_path / "part.raw")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("own", data=VOLUME, compression="gzip")
        file["group"], file["linked"] = h5py.ExternalLink("part.h5", "volumes"), h5py.SoftLink("/group/raw")
        layout = h5py.VirtualLayout(VOLUME.shape, VOLUME.dtype)
        layout[:] = h5py.VirtualSource("part.h5", "volumes/raw", VOLUME.shape)
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", VOLUME.shape, VOLUME.dtype, external=[(tmp_path / "part.raw", 0, VOLUME.nbytes)])
    return tmp_path / "a.h5"


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize(("series", "other"), [("own", None), ("linked", "h5"), ("virtual", "h5"), ("raw", "raw")])
def test_a_file_is_open_here_and_in_h5py_at_once(joined, series, other, ours_first):
    held = cd.open_image(joined, series=series) if ours_first else None
    assert held is None or voxels(held).any()
    with h5py.File(joined) as file, h5py.File(joined.parent / "part.h5"):
        image = cd.open_image(joined, series=series)
        np.testing.assert_array_equal(voxels(image), file[series])
    assert image.paths == (str(joined), *([str(joined.parent / f"part.{other}")] if other else []))
    np.testing.assert_array_equal(voxels(cd.open_image(image.location)), VOLUME)


def test_parts_that_hdf5_would_read_as_zeros_are_refused(joined):
    with h5py.File(joined.parent / "part.h5", "a") as file:
        del file["volumes/raw"]
    (joined.parent / "part.raw").write_bytes(bytes(100))
    for series, message in (("virtual", "volumes/raw in its part part.h5"), ("raw", "missing or truncated")):
        with pytest.raises(InputError, match=message):
            cd.open_image(joined, series=series)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}], ids=str)
def test_a_dataset_that_is_still_being_written_reaches_another_process(tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        image = cd.open_image(file.create_dataset("a/b", data=VOLUME, **options))
        assert image.paths == (str(tmp_path / "a.h5"),)
        code = "import pickle, sys; image, box = pickle.load(sys.stdin.buffer); print(image.read(0, box).sum())"
        sent = pickle.dumps((image, Box.of(VOLUME.shape)))
        assert int(subprocess.check_output([sys.executable, "-c", code], input=sent)) == VOLUME.sum()


def test_a_dataset_with_no_file_is_copied_and_a_closed_one_is_refused():
    with h5py.File("nowhere", "w", driver="core", backing_store=False) as file:
        dataset = file.create_dataset("a", data=VOLUME)
        image = cd.open_image(dataset)
    np.testing.assert_array_equal(voxels(pickle.loads(pickle.dumps(image))), VOLUME)
    with pytest.raises(InputError, match="is closed"):
        cd.open_image(dataset)


def test_big_data_viewer_s_tiles_channels_times_and_levels(tmp_path):
    w.big_data_viewer(tmp_path / "a.xml", VIEWS, tiles=[0, 1, 0, 1])
    with servers.running(servers.files(tmp_path)) as server:
        for path in (tmp_path / "a.xml", tmp_path / "a.h5", f"{server.url}/a.xml"):
            with pytest.raises(InputError, match="holds 2 images"):
                cd.open_image(path)
            image = cd.open_image(path, series=1, time=1)
            assert (image.channel_names, image.levels[1].voxel_size) == (("stain 0", "stain 1"), (2, 1, 0.5))
            np.testing.assert_array_equal(image[0], VIEWS[1, [1, 3]])
            np.testing.assert_array_equal(image[1], VIEWS[1, [1, 3], :, ::2, ::2])
    assert sorted(cd.open_image(tmp_path / "a.xml", series=0).paths) == sorted(map(str, tmp_path.iterdir()))
    np.testing.assert_array_equal(voxels(cd.open_image(tmp_path / "a.h5", series="t00001/s02/0/cells")), VIEWS[1, 2])


def test_big_data_viewer_without_some_of_its_files(tmp_path):
    w.big_data_viewer(tmp_path / "a.xml", VIEWS[:, :2])
    with h5py.File(tmp_path / "a.h5", "a") as file:
        del file["t00001/s00"]
    with pytest.raises(InputError, match="the first at t=1, c=0"):
        cd.open_image(tmp_path / "a.xml")
    (tmp_path / "a.xml").unlink()
    np.testing.assert_array_equal(voxels(cd.open_image(tmp_path / "a.h5", series="s01")), VIEWS[:, 1])
    (tmp_path / "part-1.h5").unlink()
    with pytest.raises(InputError, match=r"links to part-1\.h5"):
        cd.open_image(tmp_path / "a.h5", series="s01")


def test_imaris_channels_and_times(tmp_path):
    w.imaris(tmp_path / "a.ims", LEVELS, channels=2, times=3)
    image = cd.open_image(tmp_path / "a.ims", channel="stain 1")
    np.testing.assert_array_equal(image[1], [LEVELS[1] + 10 * t + 1 for t in range(3)])


def test_hdf5_datasets_are_chosen_and_a_broken_virtual_one_is_refused(tmp_path):
    w.hdf5(tmp_path / "part.h5", LEVELS)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["em/raw"], file["notes"], file["linked"] = SCENE + 1, "text", h5py.ExternalLink("part.h5", "volumes/raw")
        layout = h5py.VirtualLayout(SCENE.shape, SCENE.dtype)
        layout[:] = h5py.VirtualSource("part.h5", "volumes/raw", SCENE.shape)
        file.create_virtual_dataset("joined", layout)
    with pytest.raises(InputError, match=r"0 \(em/raw\), 1 \(joined\)"):
        cd.open_image(tmp_path / "a.h5")
    for series, expected in (("/em/raw", SCENE + 1), ("joined", SCENE), ("linked", SCENE)):
        np.testing.assert_array_equal(cd.open_image(tmp_path / "a.h5", series=series)[0], expected)
    (tmp_path / "part.h5").unlink()
    with pytest.raises(InputError, match=r"part\.h5 is not at hand"):
        cd.open_image(tmp_path / "a.h5", series="joined")
