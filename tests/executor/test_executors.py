"""What every executor must do. The Dask one runs on workers in this process, which share `state` with the test."""

from dataclasses import dataclass

import pytest
from helpers import state

from cascade_dask.errors import ClusterError, InputError, RunError
from cascade_dask.executor.base import Packing, Task
from cascade_dask.executor.devices import torch_devices
from cascade_dask.executor.launch import open_executor
from cascade_dask.executor.options import ExecutorOptions, Workload


@pytest.fixture(params=["serial", "dask"])
def executor(request, client):
    where = {"workers": 0} if request.param == "serial" else {"client": client}
    state.events = []
    with open_executor(ExecutorOptions(device="cpu", **where), Workload(1)) as executor:
        yield executor


@dataclass
class Model:
    weight: int


class Noted(Packing):
    def pack(self, value, shared_folder, cleanup):
        state.events.append("packed")
        return value.weight

    def unpack(self, packed, arrival):
        state.events.append("unpacked")
        arrival.cleanup.callback(state.events.append, "dropped")
        return Model(packed)


def weigh(nested, factor=1):
    return nested["model"].weight * factor


def fail(error, times):
    state.events.append("tried")
    if len(state.events) <= times:
        raise error
    return "done"


def test_results_come_in_the_order_of_the_calls_and_progress_is_told(executor):
    notes = []
    squares = executor.reporting_to(notes.append).map(pow, [(n, 2) for n in range(20)], doing="squaring")
    assert squares == [n * n for n in range(20)]
    assert notes[-1] == "squaring, 20 of 20 parts"
    assert executor.map(pow, []) == []


def test_a_stream_goes_on_while_results_bring_more_tasks(executor):
    waiting = [Task(abs, (3,))]
    results = []
    for _, result in executor.stream(lambda: waiting.pop() if waiting else None):
        results.append(result)
        if result:
            waiting.extend(Task(abs, (result - 1,)) for _ in range(2))
    assert sorted(results) == [0] * 8 + [1] * 4 + [2] * 2 + [3]


def test_an_endless_stream_that_is_closed_holds_up_no_other(executor):
    stream = executor.stream(lambda: Task(abs, (1,)))
    assert next(stream)[1] == 1
    stream.close()
    assert executor.with_rank(1).call(abs, -1) == 1


def test_a_failing_task_is_tried_again_and_then_named(executor, monkeypatch):
    monkeypatch.setattr("cascade_dask.retry._PAUSES_S", (0, 0))
    assert executor.call(fail, OSError("busy"), 2) == "done"
    state.events.clear()
    with pytest.raises(RunError, match=r"the step 'fail' failed after 3 tries: OSError: https://host/a \("):
        executor.call(fail, OSError("https://me:secret@host/a"), 3)


def test_wrong_input_is_not_tried_again(executor):
    with pytest.raises(InputError, match="no such channel"):
        executor.call(fail, InputError("no such channel"), 1)
    assert state.events == ["tried"]


def test_a_broadcast_value_travels_once_and_is_dropped_with_its_last_context(executor):
    model = Model(3)
    with executor.broadcast(model, Noted()):
        with executor.broadcast(model, Noted()):
            assert executor.map(weigh, [({"model": model}, n) for n in range(12)]) == list(range(0, 36, 3))
        assert state.events.count("packed") == 1
        assert state.events.count("unpacked") <= executor.slots()
        assert "dropped" not in state.events
    assert state.events.count("dropped") == state.events.count("unpacked") > 0


def test_tasks_see_a_copy_until_it_is_sent_again(executor):
    model = Model(1)
    with executor.broadcast(model, Packing()):
        assert executor.call(weigh, {"model": model}) == 1
        model.weight = 2
        assert executor.call(weigh, {"model": model}) == 1
        executor.send_again(model)
        assert executor.call(weigh, {"model": model}) == 2
        executor.call(setattr, model, "weight", 9)
    assert model.weight == 2


def test_tasks_are_told_the_device(executor):
    assert executor.call(torch_devices, gpu=True) == ["cpu"]


def test_stop_ends_the_streams_of_all_executors_on_these_workers(executor):
    with pytest.raises(ClusterError, match="it was stopped"):
        for _ in executor.with_rank(3).stream(lambda: Task(abs, (1,))):
            executor.stop()
