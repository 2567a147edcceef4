from cascade_dask.engine.task_size import TaskSizer


def test_tasks_grow_from_one_block_to_the_time_wanted():
    sizer = TaskSizer(is_remote=False)
    sizes = []
    for _ in range(5):
        sizes.append(sizer.blocks(0.3, slots=2, waiting=10**6))
        sizer.record(sizes[-1], sizes[-1], sizes[-1] * 0.001)
    assert sizes == [1, 8, 64, 256, 256]


def test_the_last_blocks_are_shared_among_the_slots():
    sizer = TaskSizer(is_remote=False, seconds_per_block=0.001, most_blocks=4096)
    assert sizer.blocks(0.3, slots=4, waiting=600) == 64


def test_tasks_lengthen_with_the_cluster_and_the_stage_up_to_a_minute():
    sizer = TaskSizer(is_remote=False)
    assert [sizer.seconds(2, 0), sizer.seconds(1000, 0), sizer.seconds(2, 1000)] == [0.3, 10, 20]
    assert sizer.seconds(10**5, 10**5) == 60
    assert TaskSizer(is_remote=True).seconds(2, 0) == 2
