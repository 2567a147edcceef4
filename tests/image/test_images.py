"""`open_image`'s options, levels, and lazy arrays, whatever the format."""

import json
import os
import pickle
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import tifffile
import writers as w
import zarr
from helpers import blobs, cli, pyramid, write_ome
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from skimage.measure import block_reduce

import cascade_dask as cd
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image.formats.assemble import on_disk

FIVE = np.random.default_rng(0).integers(0, 1000, (3, 4, 5, 12, 14)).astype(np.uint16)


@pytest.mark.parametrize("wrap", [np.asarray, lambda array: da.from_array(array, 4)])
@pytest.mark.parametrize("axes", ["tczyx", "xyzct", "zcytx"])
def test_any_axis_order_is_seen_as_c_t_z_y_x(axes, wrap):
    image = cd.open_image(wrap(FIVE.transpose(["tczyx".index(name) for name in axes])), axes=axes)
    assert (image.axes, image.channels) == (("t", "z", "y", "x"), 4)
    np.testing.assert_array_equal(image[0], FIVE.swapaxes(0, 1))


def test_channel_and_time_are_chosen_by_name_and_index(tmp_path):
    metadata = {"axes": "TCZYX", "Channel": {"Name": ["DAPI", "GFP", "RFP", "Cy5"]}}
    tifffile.imwrite(path := tmp_path / "a.ome.tif", FIVE, metadata=metadata, compression="zlib")
    image = cd.open_image(path, channel=["cy5", 1], time=2)
    assert (image.axes, image.channel_names) == (("z", "y", "x"), ("Cy5", "GFP"))
    np.testing.assert_array_equal(image[0], FIVE[2, [3, 1]])
    np.testing.assert_array_equal(cd.open_image(path, channel="RFP")[0], FIVE[:, 2])
    with pytest.raises(InputError, match=r"0 \(DAPI\), 1 \(GFP\)"):
        cd.open_image(path, channel="YFP")
    with pytest.raises(InputError, match="time is 3, but must be from 0 to 2"):
        cd.open_image(path, time=3)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (FIVE[0], {}, '"czyx", "zyxc" or "tzyx"'),
        (np.zeros((64, 64, 3), np.uint8), {}, '"yxc" or "zyx"'),
        (np.zeros((2,) * 6), {}, "five axes at most"),
        (FIVE, {"axes": "zyx"}, "5 different letters"),
        (FIVE[0, 0], {"axes": "zzx"}, "3 different letters"),
        (FIVE[0, 0].astype(complex), {}, "real numbers"),
        (FIVE[0, 0, :0], {}, "real numbers"),
        (FIVE[0, 0], {"voxel_size": (1, 2)}, "one for each of z, y, x"),
        (FIVE[0, 0], {"voxel_size": 0}, "at least"),
        (FIVE[0, 0], {"voxel_size": [(1, 1, 1), (2, 2, 2)]}, "for 2 levels, but the image has 1"),
        ([FIVE[0, 0, ::2], FIVE[0, 0]], {}, "fine to coarse"),
        ([FIVE[0, 0], FIVE[0, 0, ::2].astype(float)], {}, "needs the type"),
        ([FIVE[0, 0], FIVE[0, 1]], {}, "one file with a channel axis"),
        ([np.zeros((128, 9, 9)), np.zeros((127, 9, 9))], {}, "one file with a channel axis"),
        ([FIVE[0, 0], FIVE[0, 0, ::2], FIVE[0, 1, ::2]], {}, "fine to coarse"),
        ([np.zeros((1050, 9, 9)), np.zeros((11, 9, 9))], {}, "any factor from 88 to 104"),
        (np.zeros((64, 64, 3)), {}, '"yxc" or "zyx"'),
        (FIVE[0, 0], {"axes": "xyz", "voxel_size": (1, 1, 5)}, '"z=1,y=1,x=5" or "x=1,y=1,z=5"'),
        (FIVE[0, 0], {"voxel_size": {"x": 1, "y": 1}}, "must name each of z, y, x"),
        (FIVE[0, 0], {"voxel_size": (50, 4.6, "4.6nm")}, "unit on its last entry only"),
        (np.ma.masked_less(FIVE[0, 0], 500), {}, "masked array"),
        (zarr.zeros((2, 9, 9), dimension_names=("channel", "row", "column")), {}, r"axes are 'c\?\?'"),
        ("~no-such-user/x", {}, "there is no user"),
        pytest.param("x" * 300, {}, "a name of 300 bytes", id="long name"),
        ("a\0b", {}, "no usable path"),
        ([], {}, "empty"),
        (3, {}, "must be a path, a URL or an array"),
        ("no/such/file.tif", {}, "does not exist"),
    ],
)
def test_bad_input_is_told(source, options, message):
    with pytest.raises(InputError, match=message):
        cd.open_image(source, **options)


def test_z_is_the_first_axis_of_a_stack_not_the_shortest(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", shape=(266, 200, 200), dtype="u1")
    image = cd.open_image(tmp_path / "a.tif")
    assert (image.axes, image.levels[0].shape) == (("z", "y", "x"), (266, 200, 200))


@pytest.mark.parametrize(
    ("fine", "coarse", "factors"),
    [
        ((57768, 26230), (3610, 1639), (16, 16)),
        ((603, 393, 483), (302, 196, 242), (2, 2, 2)),
        ((11464, 3000, 2000), (115, 3000, 2000), (100, 1, 1)),
        ((90, 100), (30, 40), (3, 2.5)),
    ],
)
def test_factors_come_from_shapes_where_there_are_no_scales(fine, coarse, factors):
    assert cd.open_image([np.broadcast_to(np.uint8(0), shape) for shape in (fine, coarse)]).levels[1].factors == factors


def test_scales_give_the_factors_and_must_fit_the_shapes(tmp_path):
    path = write_ome(tmp_path / "a", [(5, 1050, 9), (5, 11, 3)], scales=[(3, 0.1, 0.2), (3, 10, 0.8)])
    assert cd.open_image(path).levels[1].factors == (1, 100, 4)
    assert cd.open_image(path, voxel_size=(1, "20 nm", 2)).levels[1].voxel_size == (1, 2, 8)
    with pytest.raises(InputError, match="has 50 voxels along y, but its scale of 4 times level 0's implies 25"):
        cd.open_image(write_ome(tmp_path / "b", [(100, 100), (50, 50)], scales=[(1, 1), (4, 2)]))


@pytest.mark.parametrize(
    ("first", "second", "outer", "offset"),
    [(0, None, 0, 0), (0, 1.5, 0, 0), (100, None, 0, 0), (100, None, 3, 0), (100, 100, 0, 0), (10, 13.5, 7, 2)],
)
def test_translations_place_a_level(tmp_path, first, second, outer, offset):
    image = cd.open_image(_translated(tmp_path, first, second, outer))
    assert (image.levels[1].offset, image.frame.translation) == ((0, offset), (0, first + outer))


def test_a_translation_that_the_shapes_contradict_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"298\.5 voxels aside"):
        cd.open_image(_translated(tmp_path, 100, 400, 0))


def _translated(folder, first, second, outer):
    group = zarr.open_group(write_ome(folder / "a", [(40, 40), (10, 10)]))
    ome = group.attrs["ome"]
    (multiscale,) = ome["multiscales"]
    multiscale["coordinateTransformations"] = [{"type": "scale", "scale": [1, 1]}]
    for item, x in zip([*multiscale["datasets"], multiscale], (first, second, outer), strict=True):
        if x is not None:
            item["coordinateTransformations"].append({"type": "translation", "translation": [0, x]})
    group.attrs["ome"] = ome
    return folder / "a"


@pytest.mark.parametrize("method", ["mean", "max"])
def test_computed_levels_halve_the_finer_axes(method):
    array = blobs((9, 37, 50)).astype(np.float32)
    image = cd.open_image(array, voxel_size=(4, 1, 1))
    assert [image.level(i).factors for i in range(4)] == [(1, 1, 1), (1, 2, 2), (1, 4, 4), (2, 8, 8)]
    expected = block_reduce(array, (2, 8, 8), getattr(np, f"nan{method}"), np.nan)
    np.testing.assert_allclose(image.source(3, method).read(Box.of(expected.shape), [0])[0], expected, rtol=1e-5)
    with pytest.raises(InputError, match="level 20 does not exist"):
        image[20]


@hypothesis_settings(max_examples=40)
@given(basic_indices((4, 5, 12, 14), allow_newaxis=True), st.sampled_from([(), (slice(1, None),)]))
def test_lazy_slices_equal_numpy(index, before):
    lazy = cd.open_image(FIVE[0], axes="czyx")[0]
    np.testing.assert_array_equal(lazy[index].compute(scheduler="sync"), FIVE[0][index])
    np.testing.assert_array_equal(lazy[before][..., 3].compute(scheduler="sync"), FIVE[0][before][..., 3])


def test_a_slice_of_a_huge_level_is_one_task(tmp_path):
    lazy = cd.open_image(write_ome(tmp_path / "a", [(4000, 40000, 40000)], 64))[0]
    part = lazy[100:110, 5000:5100, 7:9]
    assert part.npartitions == 1 and len(part.dask) < 5
    assert part.sum().compute() == 0
    with pytest.raises(TypeError, match="read-only"):
        lazy[0] = 1


@pytest.mark.parametrize("wrap", [np.asarray, np.ma.asarray])
def test_an_array_on_disk_is_the_same_image(tmp_path, wrap):
    array = np.arange(2**21, dtype=np.uint32).reshape(32, 256, 256)[:, ::-1]
    image = cd.open_image(wrap(array))
    np.testing.assert_array_equal(on_disk(image, str(tmp_path))[0], array)
    assert len(list(tmp_path.iterdir())) == 1
    assert image.sources[0].digest() != cd.open_image(array + 1).sources[0].digest()


def test_levels_in_sibling_folders_on_the_command_line(tmp_path):
    levels = pyramid(blobs((42, 16, 20)), [(20, 1, 1), (20, 4, 4)])
    for name, level in zip(("CH1", "CH1_0.35_20um", "CH1_1.4_20um"), levels, strict=True):
        w.planes(tmp_path / name, [level])
    sizes = "1,0.35,0.35 + 20,0.35,0.35 + 20,1.4,1.4"
    shown = cli("info", "CH1 + CH1_0.35_20um + CH1_1.4_20um", "--voxel-size", sizes, "--json", cwd=tmp_path)
    assert [level["factors"] for level in json.loads(shown.stdout)["levels"]] == [[1, 1, 1], [20, 1, 1], [20, 4, 4]]
    np.testing.assert_array_equal(cd.open_image(json.loads(shown.stdout)["location"])[2], levels[2])


def test_a_local_zarr_loads_no_other_format_s_library(tmp_path):
    path = write_ome(tmp_path / "a", [FIVE[0, 0]])
    code = f"import sys, cascade_dask as cd; cd.open_image({str(path)!r}); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "tensorstore" in loaded
    assert not {"zarr", "tifffile", "h5py", "imagecodecs", "urllib3", "botocore", "fsspec", "dask"} & set(loaded)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_tiff_that_was_written_plane_by_plane_is_a_stack(tmp_path, compression):
    voxels = blobs((5, 20, 30))
    for plane in voxels:
        tifffile.imwrite(tmp_path / "a.tif", plane, append=True, compression=compression)
    image = pickle.loads(pickle.dumps(cd.open_image(tmp_path / "a.tif")))
    np.testing.assert_array_equal(image[0], voxels)
    np.testing.assert_array_equal(cd.open_image(tmp_path / "a.tif", series=3)[0], voxels[3])


@pytest.mark.parametrize("voxel_size", [{"x": 1, "y": 2, "z": "5 um"}, "z=5,y=2,x=1", ["x=1000nm", "y=2", "z=5"]])
def test_voxel_size_may_name_its_axes(voxel_size):
    assert cd.open_image(FIVE[0, 0], axes="xyz", voxel_size=voxel_size).levels[0].voxel_size == (5, 2, 1)


def test_two_folders_of_one_shape_are_not_levels_but_can_be_stacked(tmp_path):
    paths = [tmp_path / "signal", tmp_path / "autofluorescence"]
    for path, channel in zip(paths, FIVE[0], strict=False):
        w.planes(path, [channel])
    with pytest.raises(InputError, match=r"dask\.array\.stack"):
        cd.open_image(" + ".join(map(str, paths)))
    image = cd.open_image(da.stack([cd.open_image(path)[0] for path in paths]), axes="czyx")
    np.testing.assert_array_equal(image[0], FIVE[0, :2])


def test_a_loop_of_links_and_a_pipe_are_refused(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    os.mkfifo(tmp_path / "pipe.tif")
    for name, message in (("loop", "levels of symbolic links"), ("pipe.tif", "must be a file or a folder")):
        with pytest.raises(InputError, match=message):
            cd.open_image(tmp_path / name)


def test_an_array_names_the_files_behind_it(tmp_path):
    np.save(tmp_path / "a.npy", FIVE[0, 0])
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    stored = zarr.create_group(tmp_path / "a.zarr").create_array("b", data=FIVE[0, 0])
    for array in (mapped, np.asarray(mapped)[1:]):
        assert cd.open_image(array).paths == (str(tmp_path / "a.npy"),)
    for array in (stored, da.from_zarr(stored)[1:] + 1):
        assert cd.open_image(array).paths == (str(tmp_path / "a.zarr/b"),)
    assert cd.open_image(FIVE[0, 0]).paths == ()


def test_levels_and_planes_outside_the_folder_are_among_its_paths(tmp_path):
    write_ome(tmp_path / "a", [FIVE[0, 0], FIVE[0, 0, ::2]])
    w.planes(tmp_path / "b", [FIVE[0, 0]])
    for inside, outside in ((tmp_path / "a/1", tmp_path / "1"), (tmp_path / "b/brain 7_z2.tif", tmp_path / "2.tif")):
        inside.rename(outside)
        inside.symlink_to(outside)
        assert cd.open_image(inside.parent).paths == (str(inside.parent), str(outside))
