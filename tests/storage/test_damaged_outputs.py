"""A result that has lost a file, or whose files are damaged, is refused."""

import numpy as np
import pytest
from user_project import IMAGE, LABELS, STAGES, VOXELS

import cascade_dask as cd
from cascade_dask.errors import InputError
from cascade_dask.geometry import Box, Grid
from cascade_dask.results.sparse_reading import stored_chunks
from cascade_dask.results.sparse_zarr import SparseZarr
from cascade_dask.storage.folder import Folder


@pytest.mark.parametrize(
    ("lost", "read"),
    [
        ("labels.ome.zarr", "labels"),
        ("labels.ome.zarr/0/c/0/0", "labels"),
        ("masks/stage-1.ome.zarr/0/c", "masks"),
        ("masks/stage-1.ome.zarr", "masks"),
        ("objects.parquet/part-000000.parquet", "lazy_objects"),
        ("audit.parquet", "missed"),
    ],
)
def test_a_result_that_lost_a_file_is_refused(project, run, copied, tmp_path, lost, read):
    out = copied("other")
    cd.open_result(out).require_whole()
    (out / lost).rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"has lost.*--overwrite"):
        getattr(cd.open_result(out), read)
    with pytest.raises(InputError, match=r"has lost.*--overwrite"):
        run(cd.Cascade(STAGES, audit=1), IMAGE, out)


@pytest.mark.parametrize("name", ["summary.json", "run.json"])
@pytest.mark.parametrize("content", ["{}", "[]", "", "null", '{"format_version": 1, "obj', '{"format_version": 1}'])
def test_a_damaged_record_is_told(project, run, copied, name, content):
    out, cohort = copied("other"), copied("cohort")
    for folder in (out, cohort):
        (folder / name).write_text(content)
        for read in (cd.status, cd.write_report, cd.open_result if folder == out else cd.open_cohort):
            with pytest.raises(InputError, match=r"damaged|holds no run"):
                read(folder)
    with pytest.raises(InputError, match=r"damaged|no run"):
        run(cd.Cascade(STAGES, audit=1), IMAGE, out)


def test_overwrite_repairs_a_damaged_summary(run, copied):
    out = copied("other")
    (out / "summary.json").write_text("{}")
    assert run(STAGES, VOXELS, out, overwrite=True).count == LABELS.max()


@pytest.mark.parametrize("lost_bytes", [1, 16, 40])
def test_a_shard_that_was_cut_short_is_not_read_as_background(tmp_path, lost_bytes):
    array = SparseZarr(Folder.of(tmp_path), "labels", Grid((8, 8), (8, 8)), (4, 4), "uint32")
    array.write_shard(0, [(1, np.arange(16))])
    assert [box for box, _ in stored_chunks(array, [0])] == [Box((0, 4), (4, 8))]
    file = tmp_path / array.shard_file(0)
    file.write_bytes(file.read_bytes()[:-lost_bytes])
    with pytest.raises(InputError, match="is damaged"):
        list(stored_chunks(array, [0]))
