"""The image that the tests of remote storage serve, and how they read it."""

import traceback

from helpers import blobs

import cascade_dask as cd
from cascade_dask.geometry import Box

SCENE = blobs((20, 70, 90), share=0.01)
WHOLE = Box.of(SCENE.shape)
NAMES = ["a.zarr", "a.tif", "planes"]
"""The scene in a form for each way of fetching: by tensorstore, by ranges, and by a listing."""


def read(url, **options):
    return cd.open_image(url, storage_options=options).read(0, WHOLE)[0]


def all_text(caught):
    """All that is shown of an error that `pytest.raises` has caught."""
    return "".join(traceback.format_exception(caught.value, limit=0))
