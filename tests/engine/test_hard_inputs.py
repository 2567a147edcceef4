"""Inputs on which other tools give wrong results, and costs that must follow the work."""

import numpy as np
import pytest
import zarr
from helpers import blobs, pyramid, reference, serve, write_ome
from scenes import planted
from scipy import ndimage

import cascade_dask as cd
from cascade_dask.detectors import Intensity


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize("as_gate", [False, True])
def test_an_object_across_a_block_corner_is_judged_whole(run, ndim, as_gate):
    image = np.zeros((16,) * ndim, np.uint8)
    image[(slice(7, 9),) * ndim] = 1
    image[(1,) * ndim] = 1
    stages = [cd.Stage(Intensity(), min_size=2**ndim, block=8), *[cd.Stage(Intensity(), min_size=2, block=4)] * as_gate]
    result = run(stages, image)
    assert result.objects["voxels"].tolist() == [2**ndim]
    assert result.summary["stages"][0]["objects"] == 1


def test_a_gate_keeps_a_small_object_that_touches_a_skipped_block(run):
    fine, coarse = np.zeros((2, 32, 32), np.uint8)
    fine[3, 7:20] = fine[6, 2] = coarse[3, 3] = 1
    stages = [cd.Stage(Intensity(), channel=1, margin=0), cd.Stage(Intensity(), channel=0, min_size=10, block=8)]
    result = run(
        [*stages, cd.Stage(Intensity(), channel=0, block=2)], cd.open_image(np.stack([fine, coarse]), axes="cyx")
    )
    assert result.summary["stages"][1]["blocks_run"] == 1
    assert result.objects["voxels"].tolist() == [13]


def test_many_objects_and_many_blocks(run):
    image = np.zeros((920, 920), np.uint8)
    image[::3, ::3] = 1
    assert run([cd.Stage(Intensity())], image).labels.max().compute() == 307**2 > 65_535
    image[4:] = 0
    result = run([cd.Stage(Intensity(), block=4)], image)
    assert result.summary["stages"][0]["blocks_run"] == 230**2 > 50_000
    np.testing.assert_array_equal(result.labels.compute(), reference(image))


def test_an_image_with_no_object_gives_the_usual_columns(run):
    stages = [cd.Stage(Intensity(), 1, 1000), cd.Stage(Intensity(), 0, 1000, block=8)]
    empty, full = run(stages, np.zeros((20, 30), np.uint16)), run(stages, blobs((20, 30)))
    assert len(empty.objects) == 0 < len(full.objects)
    assert empty.objects.dtypes.to_dict() == full.objects.dtypes.to_dict()
    assert not empty.labels.any().compute()
    assert not empty.masks[1].any().compute()


def test_a_halo_larger_than_the_image(run):
    image = np.array([[0, 0, 0, 0, 0], [0, 0, 0, 0, 9]], np.uint8)
    result = run([cd.Stage(lambda block: ndimage.maximum_filter(block, 7), block=2, halo=3)], image)
    np.testing.assert_array_equal(result.labels.compute(), [[0, 1, 1, 1, 1]] * 2)


def test_the_first_axis_is_z_even_when_it_is_the_longest(run):
    image = np.zeros((266, 200, 200), np.uint8)
    image[260, 10, 20] = 1
    assert run([cd.Stage(Intensity())], image).objects[["z", "y", "x"]].values.tolist() == [[260, 10, 20]]


def test_trailing_pixels_with_no_parent_can_be_flagged(run, tmp_path):
    path = tmp_path / "slide.zarr"
    fine = zarr.create_array(path, name="0", shape=(57768, 26230), chunks=(256, 256), dtype="uint8")
    coarse = zarr.create_array(path, name="1", shape=(3610, 1639), chunks=(1024, 1024), dtype="uint8")
    fine[-2, -2] = coarse[-1, -1] = 1
    assert cd.open_image(path).levels[1].factors == (16, 16)
    result = run([cd.Stage(Intensity(), 1, margin=0), cd.Stage(Intensity(), block=4)], path)
    assert result.objects[["y", "x"]].values.tolist() == [[57766, 26228]]


def test_skipped_chunks_are_never_read(run, tmp_path):
    image = np.random.default_rng(0).integers(1, 50, (64, 128, 128), np.uint8)
    image[20:24, 36:40, 100:104] = image[52:56, 68:90, 4:8] = 200
    write_ome(tmp_path / "a.zarr", pyramid(image, [4]), chunks=16)
    with serve(tmp_path) as (url, asked):
        result = run([cd.Stage(Intensity(), 1, 100, margin=0), cd.Stage(lambda b: b > 100, block=16)], f"{url}/a.zarr")
    assert result.summary["objects"] == 2
    audited = {"/".join(map(str, block)) for block in np.argwhere(result.reasons[1].compute() == 5)}
    assert len(audited) == result.summary["audit"]["blocks"] == 3
    assert {path.split("/c/")[1] for path in asked if "/0/c/" in path} == {"1/2/6", "3/4/0", "3/5/0", *audited}


def test_a_petavoxel_costs_only_its_objects(run, tmp_path):
    centres = planted(tmp_path / "huge.zarr", count=5)
    assert np.prod(cd.open_image(tmp_path / "huge.zarr")[0].shape, dtype=float) == 1e15
    result = run([cd.Stage(Intensity(), level) for level in (2, 1, 0)], tmp_path / "huge.zarr")
    assert result.objects[["z", "y", "x"]].values.tolist() == sorted(centres.tolist())
    assert result.objects["voxels"].tolist() == [27] * 5
    z, y, x = max(centres.tolist())
    assert result.labels[z - 8 : z + 8, y - 8 : y + 8, x - 8 : x + 8].sum().compute() == 27 * 5
    assert result.masks[2][z // 64, y // 64, x // 64].compute()
    assert sum(path.is_file() for path in (tmp_path / "out-0").rglob("*")) < 50
    with pytest.raises(cd.CascadeError, match="past the limit"):
        run([cd.Stage(Intensity())], tmp_path / "huge.zarr")


def test_a_long_neurite_is_followed_to_its_end(run):
    image = np.zeros((2, 240, 240), np.uint8)
    image[0, ::8] = image[0, :, -1] = image[1, 0, 0] = 1
    stages = [cd.Stage(Intensity(), channel=1), cd.Stage(Intensity(), channel=0, block=4)]
    result = run(stages, cd.open_image(image, axes="cyx"))
    assert result.objects["voxels"].tolist() == [image[0].sum()]
    assert result.summary["stages"][1]["blocks_followed"] > 3000


def test_outputs_are_valid_ome_zarr_that_lies_over_the_input(run, tmp_path):
    from ome_zarr_models.v05.image_label import ImageLabel

    levels = pyramid(blobs((16, 70, 70)), [(1, 2, 2)])
    path = write_ome(tmp_path / "a.zarr", levels, scales=[[40, 4, 4], [40, 8, 8]], unit="nanometer")
    result = run([cd.Stage(Intensity(), 1, 1000, block=(5, 7, 9))], path)
    group = zarr.open_group(f"{result.path}/labels.ome.zarr", mode="r")
    scale, shift = ImageLabel.from_zarr(group).ome_attributes.multiscales[0].datasets[0].coordinateTransformations
    assert (scale.scale, shift.translation) == ([40, 8, 8], [0, 2, 2])
    assert group["0"].shards is not None
    np.testing.assert_array_equal(group["0"][...], reference(levels[1], 1000))
    ImageLabel.from_zarr(zarr.open_group(f"{result.path}/masks/stage-0.ome.zarr", mode="r"))
