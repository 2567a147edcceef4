"""Zarr and N5: choosing an image from a container, and the codecs that tensorstore lacks."""

import numpy as np
import pytest
import servers
import writers as w
import zarr
from helpers import blobs, pyramid, write_ome

import cascade_dask as cd
from cascade_dask.errors import InputError

SCENE = blobs((20, 70, 90), share=0.01)
LEVELS = pyramid(SCENE, [(1, 2, 2)])


def test_n5_arrays_are_found_from_the_container(tmp_path):
    for name in ("em/fibsem-uint16", "labels/nucleus_seg"):
        w.n5(tmp_path / "cell.n5" / name, LEVELS)
    with pytest.raises(InputError, match=r"0 \(em\), 1 \(labels\)"):
        cd.open_image(tmp_path / "cell.n5")
    for series in ("em", "labels/nucleus_seg"):
        assert len(cd.open_image(tmp_path / "cell.n5", series=series)) == 2
    level = cd.open_image(tmp_path / "cell.n5/em/fibsem-uint16/s1")
    assert (level.levels[0].voxel_size, level.frame.units) == ((2, 1, 0.5), ("nanometer",) * 3)


def test_plates_and_series_are_chosen_without_a_listing(tmp_path):
    from ome_zarr import writer

    plate = zarr.create_group(tmp_path / "plate")
    writer.write_plate_metadata(plate, ["A", "B"], ["1"], ["A/1", "B/1"])
    zarr.create_group(tmp_path / "slide", attributes={"ome": {"version": "0.5", "bioformats2raw.layout": 3}})
    for well, fields in (("A/1", "0"), ("B/1", "01")):
        writer.write_well_metadata(plate.require_group(well), list(fields))
    for z, path in enumerate(("plate/A/1/0", "plate/B/1/0", "plate/B/1/1", "slide/0", "slide/1")):
        write_ome(tmp_path / path, [SCENE[z]], 64)
    # A bucket that cannot be listed refuses the keys that it lacks.
    with servers.running(servers.files(tmp_path, listing=False, missing=403)) as server:
        for path, series, z in (("plate", "A/1", 0), ("plate", "B/1/1", 2), ("plate/B/1", 0, 1), ("slide", 1, 4)):
            np.testing.assert_array_equal(cd.open_image(f"{server.url}/{path}", series=series)[0], SCENE[z])
        for path, series, message in (
            ("plate", None, r"0 \(A/1\), 1 \(B/1\)"),
            ("plate", "B/1", "2 fields.*B/1/0"),
            ("slide", None, "2 images.*0, 1"),
            ("slide", 2, "no series 2"),
        ):
            with pytest.raises(InputError, match=message):
                cd.open_image(f"{server.url}/{path}", series=series)


def test_a_sharded_codec_that_only_zarr_python_has(tmp_path):
    with pytest.warns(UserWarning):
        zarr.create_array(
            tmp_path / "a",
            data=SCENE,
            chunks=(10, 35, 45),
            shards=(20, 70, 45),
            compressors=zarr.codecs.numcodecs.LZ4(),
        )
    with servers.running(servers.files(tmp_path)) as server:
        np.testing.assert_array_equal(cd.open_image(f"{server.url}/a")[0], SCENE)
