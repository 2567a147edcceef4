"""What release 0.1.0 wrote still opens. `format-1.zip` is its output for `IMAGE`, without the reports."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import reference

import cascade_dask as cd
from cascade_dask.detectors import Forest, Intensity

IMAGE = np.zeros((64, 64), np.uint8)
IMAGE[4:9, 4:9], IMAGE[40:44, 30:36], IMAGE[20:23, 50:53] = 200, 200, 90
CASCADE = cd.Cascade([cd.Stage(Intensity(), 1, 100), cd.Stage(Intensity(), block=8)], audit=100)


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path / "stored")
    return tmp_path / "stored"


def test_a_result_and_a_cohort(stored, run):
    for result in (cd.open_result(stored / "result"), cd.open_cohort(stored / "cohort")["a"]):
        np.testing.assert_array_equal(result.labels, reference(IMAGE, 100))
        assert (result.objects["voxels"].tolist(), result.missed["voxels"].tolist()) == ([25, 24], [9])
        assert result.masks[1].sum().compute() == result.summary["stages"][1]["blocks_run"]
        assert "2 objects" in Path(cd.write_report(result, image=IMAGE)).read_text("utf-8")
        pd.testing.assert_frame_equal(run(CASCADE, IMAGE).objects, result.objects)
        # It has no checksums, so nothing shows that it answers the question of a new run.
        with pytest.raises(cd.CascadeError, match="Give a new folder"):
            run(CASCADE, IMAGE, result.path)


def test_a_model(stored, run):
    found = run([cd.Stage(Forest(stored / "forest.safetensors"), min_size=4)], IMAGE)
    assert cd.evaluate(found, IMAGE > 0, iou=0.7).objects.f1 == 1
