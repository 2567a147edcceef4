"""An absent chunk is background only if the image's other levels agree."""

import numpy as np
import pytest
from helpers import pyramid, reference, serve, write_ome
from scipy import ndimage
from skimage.transform import pyramid_gaussian, resize

import cascade_dask as cd
from cascade_dask.detectors import Intensity
from cascade_dask.errors import RunError

GATED = [cd.Stage(Intensity(), 2, 300), cd.Stage(Intensity(), 0, 500, block=32)]


def specimen(background=0):
    """Squares in a specimen that fills the first corner. All other chunks are absent."""
    image = np.zeros((512, 512), np.uint16)
    image[:192, :192] = background
    for y in range(12, 192, 32):
        for x in range(12, 192, 32):
            image[y : y + 8, x : x + 8] = 9000
    return image


@pytest.mark.parametrize("stages", [GATED, GATED[1:]], ids=["gated", "dense"])
@pytest.mark.parametrize("background", [0, 100])
@pytest.mark.parametrize("missing", [[0], [0, 1]])
def test_one_missing_chunk_of_level_0_fails_the_run_and_it_resumes(run, tmp_path, stages, background, missing):
    image = specimen(background)
    path = write_ome(tmp_path / "a.zarr", pyramid(image, [2, 4], np.mean), chunks=32)
    chunks = {chunk: chunk.read_bytes() for chunk in (path / ["0/c/3/2", "1/c/1/1"][level] for level in missing)}
    for chunk in chunks:
        chunk.unlink()
    with pytest.raises(RunError, match="incomplete: the chunk y=96:128,x=64:96 of level 0 is absent"):
        run(stages, path, tmp_path / "out")
    for chunk, content in chunks.items():
        chunk.write_bytes(content)
    np.testing.assert_array_equal(run(stages, path, tmp_path / "out").labels, reference(image, 500))


@pytest.mark.parametrize("chunk", ["0/0", "2/3", "5/5"])
@pytest.mark.parametrize("remote", [False, True])
def test_one_missing_coarse_chunk_among_many_that_are_empty_is_noticed(run, tmp_path, chunk, remote):
    path = write_ome(tmp_path / "a.zarr", pyramid(specimen()[:320, :320], [4], np.mean), chunks=8)
    (path / f"1/c/{chunk}").unlink()
    stages = [cd.Stage(Intensity(), 1, 300), GATED[1]]
    with serve(tmp_path) as (url, _), pytest.raises(RunError, match="of level 1 is absent, but level 0 has data"):
        run(stages, f"{url}/a.zarr" if remote else path)


def test_a_chunk_that_only_the_second_channel_lacks_is_noticed(run, tmp_path):
    levels = pyramid(np.stack([specimen(100), specimen()]), [(1, 2, 2)], np.mean)
    path = write_ome(tmp_path / "a.zarr", levels, chunks=(1, 32, 32), axes="cyx")
    (path / "0/c/1/2/2").unlink()
    with pytest.raises(RunError, match="incomplete"):
        run([cd.Stage(lambda block: block[1], 0, 500, halo=0)], path)


@pytest.mark.parametrize("made_by", ["mean", "nearest", "gaussian", "cubic", "odd shape"])
def test_a_sparse_pyramid_passes_however_it_was_made(run, tmp_path, made_by):
    image = np.zeros((256, 256), np.uint16)
    image[64:96, 64:96] = image[127, 128:160] = image[191:193, 31] = image[224, 224] = 60000  # All at chunks' edges.
    image[64:96, 64:96] -= np.random.default_rng(0).integers(0, 999, (32, 32), np.uint16)
    levels = {
        "mean": lambda: pyramid(image, [2, 4], np.mean),
        "nearest": lambda: [image, image[::2, ::2], image[::4, ::4]],
        "gaussian": lambda: list(pyramid_gaussian(image, 2, preserve_range=True)),
        "cubic": lambda: [image, *(np.abs(ndimage.zoom(image / 1, 1 / n)) for n in (2, 4))],
        "odd shape": lambda: [image, *(resize(image, (n, n), preserve_range=True) for n in (127, 63))],
    }[made_by]()
    path = write_ome(tmp_path / "a.zarr", [level.clip(0, 65535).astype(np.uint16) for level in levels], chunks=32)
    np.testing.assert_array_equal(run(GATED[1:], path).labels, reference(image, 500))
    assert run(GATED, path).finished
