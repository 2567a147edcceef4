"""Folders of planes: their order, their series, and the planes that are missing or unlike."""

import numpy as np
import pytest
import tifffile
from helpers import blobs
from PIL import Image

import cascade_dask as cd
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box
from cascade_dask.image.scratch.levels import decoded_once

SCENE = blobs((20, 70, 90), share=0.01)
ROWS = np.arange(70, dtype=np.uint16)[:, None]


def _planes(folder, names):
    for z, name in enumerate(names):
        Image.fromarray(SCENE[z]).save(folder / name)


@pytest.mark.parametrize(
    "names",
    [
        ["9.png", "10.png", "11.png"],
        ["a_120_0010_CH1.tif", "a_120_0020_CH1.tif", "a_120_0030_CH1.tif"],
        ["z9.75um.tif", "z10.0um.tif", "z10.25um.tif", "z10.5um.tif", "z10.75um.tif"],
        ["1.jp2", "2.jp2"],
        [f"z{z}.tif" for z in range(-10, 10)],
        ["z-1.tif", "z0.tif", "z+1.tif"],
        ["z-0.5um.tif", "z-0.25um.tif", "z0um.tif", "z0.25um.tif", "z0.5um.tif", "z0.75um.tif", "z1um.tif"],
        ["a-1.tif", "a-2.tif", "a-3.tif"],
        ["s1.8.tif", "s1.9.tif", "s1.10.tif", "s1.11.tif"],
        ["z0.tif", "z2.tif", "z5.tif", "z7.tif"],
        ["t1001_z1.tif", "t1003_z2.tif", "t1019_z3.tif"],
    ],
)
def test_planes_are_in_natural_order(tmp_path, names):
    _planes(tmp_path, names)
    for other in ("notes.txt", "._1.tif"):
        (tmp_path / other).write_text("not a plane")
    np.testing.assert_array_equal(cd.open_image(tmp_path)[0], SCENE[: len(names)])


def test_channels_in_one_folder_are_not_stacked_as_planes(tmp_path):
    _planes(tmp_path, [f"z{z}_c{c}.tif" for c in (1, 2) for z in range(4)] + ["overview.png"])
    with pytest.raises(InputError, match=r"overview.png\), 1 \(z\*_c1.tif\), 2 \(z\*_c2.tif"):
        cd.open_image(tmp_path)
    np.testing.assert_array_equal(cd.open_image(tmp_path, series="z*_c2.tif")[0], SCENE[4:8])
    np.testing.assert_array_equal(cd.open_image(tmp_path, series="z[01]_c1*")[0], SCENE[:2])


@pytest.mark.parametrize("depths", [range(-2, 2), (0.0, 0.5, 1.0, 1.5), (1, 2, 3, 4)], ids=str)
def test_channels_are_told_from_signed_and_decimal_depths(tmp_path, depths):
    _planes(tmp_path, [f"z{z}_c{c}.tif" for c in (1, 2) for z in depths])
    np.testing.assert_array_equal(cd.open_image(tmp_path, series=1)[0], SCENE[4:8])


@pytest.mark.parametrize(
    ("depths", "message"),
    [
        ([z for z in range(21) if z % 3 != 1], "lacks planes in 7 place"),
        ([0, 2, 4, 5, 7, 9], "between z0.tif and z2.tif"),
        ([-2, -1, 1, 2], "between z-1.tif and z1.tif"),
        ([0.0, 0.5, 1.0, 2.0], r"between z1\.0.tif and z2\.0.tif"),
        ([10, 20, 40], "between z20.tif and z40.tif"),
        (["01", 1, 2], "the same number"),
    ],
)
def test_missing_planes_are_refused_unless_they_are_meant(tmp_path, depths, message):
    _planes(tmp_path, [f"z{z}.tif" for z in depths])
    for series in (None, "z*.tif", "*"):
        with pytest.raises(InputError, match=f'{message}.*" ?.*with gaps"'):
            cd.open_image(tmp_path, series=series)
    np.testing.assert_array_equal(cd.open_image(tmp_path, series="z*.tif with gaps")[0], SCENE[: len(depths)])


@pytest.mark.parametrize(
    ("name", "message"),
    [("a_ch{}", 'channels.*"cyx"'), ("T{}", 'times.*"tyx"'), ("img_channel000_position00{}_z000", "positions.*cohort")],
)
def test_files_that_count_something_else_are_not_stacked_as_depth(tmp_path, name, message):
    _planes(tmp_path, [f"{name.format(number)}.tif" for number in range(3)])
    with pytest.raises(InputError, match=message):
        cd.open_image(tmp_path)
    np.testing.assert_array_equal(cd.open_image(tmp_path, axes="zyx")[0], SCENE[:3])


def test_an_unlike_plane_is_an_error(tmp_path):
    _planes(tmp_path, ["1.tif", "2.tif", "3.tif", "4.tif"])
    tifffile.imwrite(tmp_path / "3.tif", SCENE[2, 1:])
    image = cd.open_image(tmp_path)
    with pytest.raises(InputError, match=r"3.tif is uint16 of shape \(69, 90\)"):
        np.asarray(image[0])


def test_planes_whose_strips_differ_are_read_right_through_scratch(tmp_path, monkeypatch):
    monkeypatch.setattr("cascade_dask.image.scratch.levels._AWKWARD_BYTES", 0)
    (tmp_path / "planes").mkdir()
    for z, rows in enumerate((8, 70, 20)):
        tifffile.imwrite(tmp_path / f"planes/{z}.tif", SCENE[z] + ROWS, compression="zlib", rowsperstrip=rows)
    with decoded_once(cd.open_image(tmp_path / "planes"), str(tmp_path)) as image:
        for box in Box.of((3, 70, 90)).tiles((1, 8, 90)):
            np.testing.assert_array_equal(image.read(0, box)[0], (SCENE + ROWS)[box.slices])
