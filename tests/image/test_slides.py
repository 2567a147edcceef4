"""Whole-slide TIFFs, compared with OpenSlide."""

import numpy as np
import pytest
import servers
import writers as w
from helpers import blobs

import cascade_dask as cd

COLOUR = np.stack([blobs((600, 700), seed, 6) // 8 for seed in range(3)], axis=-1).astype(np.uint8)


def through_openslide(path, level):
    import openslide

    slide = openslide.OpenSlide(path)
    return slide, np.asarray(slide.read_region((0, 0), level, slide.level_dimensions[level]))


@pytest.mark.parametrize("mpp", [0.5, None])
def test_svs_levels_leave_out_thumbnail_label_and_macro(tmp_path, mpp):
    w.svs(tmp_path / "a.svs", [COLOUR, COLOUR[::4, ::4]], mpp, compression="jpeg")
    image = cd.open_image(tmp_path / "a.svs")
    assert [level.factors for level in image.levels] == [(1, 1), (4, 4)]
    assert image.levels[0].voxel_size == (mpp and (mpp, mpp))
    slide, theirs = through_openslide(tmp_path / "a.svs", 0)
    assert slide.properties["openslide.vendor"] == "aperio"
    np.testing.assert_array_equal(np.moveaxis(np.asarray(image[0]), 0, -1), theirs[..., :3])


def test_philips_unscanned_tiles_are_glass_on_every_storage(tmp_path, s3):
    import s3fs

    path = tmp_path / "test_001.tif"
    w.philips(path, [COLOUR[::f, ::f] for f in (1, 2, 4, 8)], unscanned={(0, 1), (2, 3)})
    slide, theirs = through_openslide(path, 0)
    assert slide.properties["openslide.vendor"] == "philips" and not theirs[:128, 128:256, 3].any()
    s3fs.S3FileSystem(**s3).put(str(path), "test/slides/test_001.tif")
    with servers.running(servers.files(tmp_path)) as server:
        for source in (path, f"{server.url}/{path.name}", "s3://test/slides/test_001.tif"):
            image = cd.open_image(source, storage_options=s3)
            assert [level.factors[0] for level in image.levels] == list(slide.level_downsamples) == [1, 2, 4, 8]
            assert image.levels[0].voxel_size == (float(slide.properties["openslide.mpp-x"]),) * 2 == (0.25, 0.25)
            for index in (0, 3):
                theirs = through_openslide(path, index)[1]
                expected = np.where(theirs[..., 3:], theirs[..., :3], 255)
                np.testing.assert_array_equal(np.moveaxis(np.asarray(image[index]), 0, -1), expected)
