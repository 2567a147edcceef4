"""Neuroglancer precomputed volumes: their encodings, compressions, shards and coordinates."""

import gzip

import numpy as np
import pandas as pd
import pytest
import writers as w
from helpers import blobs, pyramid, reference

import cascade_dask as cd
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box

SCENE = blobs((20, 70, 90), share=0.01)
LEVELS = pyramid(SCENE, [(1, 2, 2)])


def bright(level=0, **options):
    return cd.Stage(cd.detectors.Intensity(), level=level, threshold=1000, **options)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(("encoding", "channels"), [("jpeg", 1), ("jpeg", 3), ("png", 1), ("png", 3), ("raw", 2)])
def test_precomputed_channels_and_pictures_match_cloudvolume(tmp_path, encoding, channels, sharded):
    data = np.stack([SCENE // (8 + c) for c in range(channels)], axis=-1).astype(np.uint8)
    volume = w.cloud_volume(tmp_path, [data], encoding, sharded=sharded)
    ours = cd.open_image(f"precomputed://file://{tmp_path}").read(0, Box.of(SCENE.shape))
    assert np.abs(ours - np.moveaxis(data, -1, 0).astype(int)).mean() <= 3 * (encoding == "jpeg")
    if channels < 3:  # CloudVolume writes colour pictures correctly, but scrambles them as it reads.
        np.testing.assert_array_equal(ours, np.asarray(volume[:, :, :]).T)


def test_positions_and_regions_are_in_the_volume_s_own_coordinates(tmp_path, run):
    from cloudvolume import Bbox

    offset = (100, -33, 2001)
    volume = w.cloud_volume(tmp_path / "v", LEVELS, offset=offset)
    assert cd.open_image(tmp_path / "v").levels[1].offset == (0, -1, -1)
    result = run([bright()], tmp_path / "v", region="y=-20:5,x=0:2040")
    labels = reference(SCENE, 1000)
    assert len(result.objects) == len(set(labels[:, 13:38, :39].flat) - {0}) > 1
    assert result.summary["region"] == "z=100:120,y=-20:5,x=2001:2040"
    for row in result.objects.itertuples():
        cutout = volume[Bbox((row.x_min, row.y_min, row.z_min), (row.x_max, row.y_max, row.z_max))] > 1000
        assert cutout.sum() >= row.voxels and all(side.any() for side in (cutout[0], cutout[-1], cutout[:, 0]))
        assert (row.z_um, row.y_um, row.x_um) == pytest.approx((np.array([row.z, row.y, row.x]) + 0.5) * w.VOXEL_UM)
    corners = np.array([np.argwhere(labels == n)[0] for n in range(1, labels.max() + 1)]) + offset
    scored = cd.evaluate(
        run([bright()], tmp_path / "v"), pd.DataFrame(corners, columns=list("zyx")), region="x=2001:2080"
    )
    assert scored.objects.recall == 1 and scored.objects.precision > 0.8 and scored.region.endswith("x=2001:2080")
    with pytest.raises(InputError, match="holds no voxel of z=100:120,y=-33:37,x=2001:2091"):
        run([bright()], tmp_path / "v", region="x=0:64")


def test_gzip_is_known_without_its_suffix_and_raw_voxels_that_look_like_it_are_kept(tmp_path):
    data = (SCENE // 8).astype(np.uint8)
    data[0, 0, :3] = list(gzip.compress(b"")[:3])
    w.cloud_volume(tmp_path / "raw", [data])
    w.cloud_volume(tmp_path / "copy", [data], compress="gzip")
    for file in list(tmp_path.rglob("*.gz")):
        file.rename(file.with_suffix(""))
    for name in ("raw", "copy"):
        np.testing.assert_array_equal(cd.open_image(tmp_path / name)[0], data)


@pytest.mark.parametrize("compress", ["zstd", "xz", "bz2"])
def test_cloudvolume_s_other_compressions(tmp_path, compress):
    from cloudfiles import CloudFiles

    w.cloud_volume(tmp_path, [SCENE[:8]])
    (folder,) = filter(type(tmp_path).is_dir, tmp_path.iterdir())
    for file in list(folder.iterdir()):
        content = file.read_bytes()
        file.unlink()
        CloudFiles(f"file://{folder}").put(file.name, content, compress=compress)
    assert {file.suffix for file in folder.iterdir()} == {f".{compress}"}
    np.testing.assert_array_equal(cd.open_image(tmp_path)[0], SCENE[:8])


def test_absent_chunks_are_found_inside_precomputed_shards(tmp_path):
    import tensorstore

    w.cloud_volume(tmp_path, [SCENE + 1], sharded=True, chunk=(8, 8, 64), offset=(1, 2, 3))
    tensorstore.open({"driver": "neuroglancer_precomputed", "kvstore": f"file://{tmp_path}"}).result()[
        67:, 42:50, 9:17
    ] = 0
    image = cd.open_image(tmp_path)
    boxes = list(Box.of(SCENE.shape).tiles((8, 8, 64)))
    absent = [box for box, there in zip(boxes, image.sources[0].stored(boxes, 0), strict=True) if not there]
    assert absent == [Box((8, 40, 64), (16, 48, 90))]
