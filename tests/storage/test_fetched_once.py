"""A remote chunk is fetched once, however many blocks and workers need it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import servers
import writers as w
from helpers import write_ome
from remote_images import SCENE, WHOLE

import cascade_dask as cd
from cascade_dask.geometry import Box
from cascade_dask.image.scratch.levels import decoded_once

pytestmark = pytest.mark.usefixtures("isolated")


@pytest.mark.parametrize("write", [write_ome, w.cloud_volume, w.n5])
def test_halos_fetch_no_chunk_twice_and_none_that_is_not_needed(tmp_path, write):
    write(tmp_path / "v", [SCENE])
    with servers.running(servers.files(tmp_path)) as server:
        image = cd.open_image(f"{server.url}/v")
        image.read(0, Box((19, 69, 89), SCENE.shape))
        server.asked.clear()
        area = Box((0, 0, 0), (8, 48, 48))
        for block in area.tiles((4, 16, 16)):
            image.read(0, block.grow((2, 2, 2)).intersect(WHOLE))
    assert len(server.asked) == area.grow((2, 2, 2)).intersect(WHOLE).cells(image.levels[0].chunks).size


@pytest.mark.parametrize("room", [2**29, 2**17])
def test_workers_of_one_machine_fetch_a_chunk_once_between_them(tmp_path, monkeypatch, room):
    """With little room, chunks are dropped and fetched again, but are never mixed up."""
    monkeypatch.setattr("cascade_dask.image.scratch.chunks._PAGE_BYTES", 2**14)
    write_ome(tmp_path / "a", [SCENE], 16)
    (scratch := tmp_path / "scratch").mkdir()
    with servers.running(servers.files(tmp_path)) as server, ThreadPoolExecutor(4) as workers, ExitStack() as stack:
        images = [decoded_once(cd.open_image(f"{server.url}/a"), str(scratch), "a", room) for _ in range(4)]
        for voxels in workers.map(lambda image: image.read(0, WHOLE), list(map(stack.enter_context, images))):
            np.testing.assert_array_equal(voxels[0], SCENE)
        assert 0 < sum(file.stat().st_size for file in scratch.glob("*/0-*")) <= room
    fetched = [request.path for request in server.asked if "/c/" in request.path]
    assert len(set(fetched)) == 60 and (len(fetched) == 60 or room == 2**17)
    assert not list(scratch.iterdir())
