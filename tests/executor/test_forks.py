"""A forked process has none of its parent's threads."""

import multiprocessing

import numpy as np
import pytest

import cascade_dask as cd
from cascade_dask.detectors import Intensity
from cascade_dask.errors import InputError

IMAGE = np.eye(16, dtype=np.uint8)
STAGES = [cd.Stage(Intensity())]


def call(name, out):
    cascade = cd.Cascade(STAGES)
    arguments = {
        "run": (cascade, IMAGE, out),
        "calibrate": (cascade, IMAGE, 0.9),
        "run_cohort": (cascade, [IMAGE], out),
        "write_pyramid": (IMAGE, out),
    }
    if name == "open_image":
        cd.open_image(out.parent / "out-0/labels.ome.zarr")
    else:
        getattr(cd, name)(*arguments[name], progress=False)


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("name", ["run", "calibrate", "run_cohort", "write_pyramid", "open_image"])
def test_a_fork_after_a_run_is_refused_with_the_remedy(run, tmp_path, name):
    run(STAGES, IMAGE)
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(InputError, match="spawn"):
        pool.apply_async(call, (name, tmp_path / "forked")).get(30)
