"""What several formats must refuse: levels that were never built, pickles, and malformed metadata."""

import json
import pickle

import numpy as np
import pytest
import servers
import writers as w
import zarr
from helpers import blobs, pyramid, write_ome

import cascade_dask as cd
from cascade_dask.errors import InputError, RunError

SCENE = blobs((20, 70, 90), share=0.01)
LEVELS = pyramid(SCENE, [(1, 2, 2)])


def bright(level=0, **options):
    return cd.Stage(cd.detectors.Intensity(), level=level, threshold=1000, **options)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("write", "coarse"),
    [
        (lambda path: w.cloud_volume(path, LEVELS, compress="gzip"), "500_1000_2000/*"),
        (lambda path: w.cloud_volume(path, LEVELS, sharded=True), "500_1000_2000/*"),
        (lambda path: w.n5(path, LEVELS), "s1/*/*/*"),
        (lambda path: write_ome(path, LEVELS, shards=(32, 32, 32)), "1/c/*/*/*"),
    ],
    ids=["precomputed", "precomputed sharded", "n5", "sharded zarr"],
)
def test_a_level_that_was_never_built_fails_the_run(tmp_path, run, write, coarse, remote):
    write(tmp_path / "v")
    assert [file.unlink() for file in list((tmp_path / "v").glob(coarse))]
    with servers.running(servers.files(tmp_path)) as server, pytest.raises(RunError, match="pyramid is incomplete"):
        run([bright(1), bright()], f"{server.url}/v" if remote else tmp_path / "v")


class _Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([_Trap(tmp_path / "sprung")]))
    zarr.create_array(tmp_path / "a.zarr", shape=(4,), dtype="u1", zarr_format=2, compressors={"id": "pickle"})
    (tmp_path / "a.zarr/0").write_bytes(pickle.dumps(_Trap(tmp_path / "sprung")))
    for name, message in (("a.npy", "real numbers"), ("a.zarr", "pickles")):
        with pytest.raises(InputError, match=message):
            np.asarray(cd.open_image(tmp_path / name)[0])
    assert not (tmp_path / "sprung").exists()


def _mutations(document):
    """Copies of a JSON document in which one entry is left out, or is of another kind."""
    yield from ([], {}, None, "x", -1)
    if isinstance(document, dict | list):
        for key in document if isinstance(document, dict) else range(len(document)):
            shorter = document.copy()
            del shorter[key]
            yield shorter
            for value in _mutations(document[key]):
                changed = document.copy()
                changed[key] = value
                yield changed


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (lambda path: write_ome(path, [SCENE[0], SCENE[0, ::2, ::2]], 64), "zarr.json"),
        (lambda path: w.cloud_volume(path, [SCENE[:1]]), "info"),
        (lambda path: w.n5(path, [SCENE[:1]], "viewer"), "attributes.json"),
        (lambda path: w.n5(path, [SCENE[:1]]), "s0/attributes.json"),
    ],
    ids=["zarr", "precomputed", "n5 group", "n5 array"],
)
def test_malformed_metadata_is_refused_by_name(tmp_path, write, name):
    write(tmp_path / "v")
    file = tmp_path / "v" / name
    refusals = []
    for document in _mutations(json.loads(file.read_text())):
        file.write_text(json.dumps(document))
        try:
            cd.open_image(tmp_path / "v").describe()
        except InputError as error:
            refusals.append(str(error))
    assert f"{file} holds [], but must hold a JSON object" in refusals[0]
    assert all(str(tmp_path / "v") in refusal for refusal in refusals)
