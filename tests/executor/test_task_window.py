"""One window of tasks for all streams, and checks of new hosts while several runs share an executor."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import state, wait_for

from cascade_dask.executor.base import Task
from cascade_dask.executor.launch import open_executor
from cascade_dask.executor.options import ExecutorOptions, Workload
from cascade_dask.executor.window import Place, Window


def test_room_goes_to_the_lowest_rank_that_has_a_task():
    woken = []
    early, middle, late = (Place(rank, lambda rank=rank: woken.append(rank)) for rank in range(3))
    window = Window(lambda: 2)
    for _ in range(2):
        assert window.reserve(late)
        window.fill(late)
    assert not any(window.reserve(place) for place in (late, middle, early))
    window.release()
    assert woken == [0]
    assert not window.reserve(middle)
    assert window.reserve(early)
    window.leave(early)
    assert woken == [0, 1]
    assert not window.has_room()
    window.leave(middle)
    window.leave(late)
    assert window.has_room()
    assert not window.is_empty()
    window.release()
    assert window.is_empty()


@pytest.fixture
def executor(client):
    with open_executor(ExecutorOptions(client), Workload(1)) as executor:
        yield executor


def held():
    assert state.go_on.wait(120)


def test_streams_share_one_bound_and_the_earlier_goes_first(executor):
    state.go_on = threading.Event()
    taken = []

    def stream(rank):
        def take():
            if taken.count(rank) == 10:
                return None
            taken.append(rank)
            return Task(held, ())

        return len(list(executor.with_rank(rank).stream(take)))

    with ThreadPoolExecutor(3) as threads:
        try:
            streams = [threads.submit(stream, 2)]
            wait_for(lambda: len(taken) == 4)
            streams += [threads.submit(stream, 1), threads.submit(stream, 0)]
            wait_for(lambda: len(executor._shared.window._queue) == 3)
            assert (len(taken), executor.has_room()) == (2 * executor.slots(), False)
        finally:
            state.go_on.set()
        assert [stream.result() for stream in streams] == [10, 10, 10]
    assert taken == [2] * 4 + [0] * 10 + [1] * 10 + [2] * 6
    assert executor.has_room()


def test_a_new_host_gets_the_check_of_a_run_that_is_still_going(executor, monkeypatch):
    monkeypatch.setattr("cascade_dask.executor.dask_executor._POLL_S", 0)
    checks = []
    going, ended = executor.with_rank(0), executor.with_rank(1)
    going.on_each_host(lambda run: checks.append(("going", list(run(abs, -1).values()))))
    ended.on_each_host(lambda run: checks.append(("ended", list(run(abs, -1).values()))))
    (address,) = executor.workers.hosts().values()
    monkeypatch.setattr(executor.workers, "hosts", lambda: {"a new host": address})
    going.map(abs, [(1,), (2,)])
    assert checks == [("going", [1]), ("going", [1])]
