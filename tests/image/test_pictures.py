"""PNG, JPEG and JPEG 2000 pictures, and the previews of formats that cannot be read."""

import numpy as np
import pytest
from helpers import blobs
from PIL import Image

import cascade_dask as cd
from cascade_dask.errors import InputError

COLOUR = np.stack([blobs((600, 700), seed, 6) // 8 for seed in range(3)], axis=-1).astype(np.uint8)


@pytest.mark.parametrize("suffix", ["jpg", "jp2", "png"])
def test_a_truncated_picture_is_an_error(tmp_path, suffix):
    Image.fromarray(COLOUR[:100, :100]).save(path := tmp_path / f"a.{suffix}")
    assert cd.open_image(path)[0].shape == (3, 100, 100)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(InputError, match="cannot be decoded"):
        cd.open_image(path)


def test_an_animated_png_is_refused(tmp_path):
    first, *others = map(Image.fromarray, COLOUR[:40, :40].T)
    first.save(tmp_path / "a.png", save_all=True, append_images=others)
    with pytest.raises(InputError, match="animated"):
        cd.open_image(tmp_path / "a.png")


def test_the_previews_of_formats_that_cannot_be_read_are_refused(tmp_path):
    for name in ("a.mrxs", "b.vsi", "_b_/stack1/frame_t.tif", "c/c.czi", "c/c.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(COLOUR[:40, :40]).save(tmp_path / name, "TIFF" if "b" in name else "JPEG")
    (tmp_path / "IM0001").write_bytes(bytes(128) + b"DICM")
    formats = {"a.mrxs": "MRXS", "_b_/stack1": "VSI", "_b_/stack1/frame_t.tif": "VSI", "c": "CZI", "IM0001": "DICOM"}
    for name, found in formats.items():
        with pytest.raises(InputError, match=f"{found}.*Convert it"):
            cd.open_image(tmp_path / name)
