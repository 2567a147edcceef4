"""How many blocks go into one task: enough to hide Dask's cost and keep records few, and few enough to lose little."""

from dataclasses import dataclass

_SHORTEST_S = 0.3
_SHORTEST_REMOTE_S = 2.0
"""A task waits for its first read, which from a server takes tens of milliseconds."""
_LONGEST_S = 60.0
_DRIVER_S_PER_TASK = 0.01
"""A few times what the driver spends on a task, so that it keeps up with all slots."""
_SHARE_AT_RISK = 0.02
"""A killed worker loses its task: at most this share of the stage's time so far."""
_GROWTH = 8
"""A task is at most this many times the largest that has finished, since the first blocks may be unusually quick."""
_TAIL_SHORTENING = 8
"""The last tasks may be this many times shorter than the others."""


@dataclass
class TaskSizer:
    """Learns the time of a block from finished tasks. Until one has finished, each task is one block."""

    is_remote: bool
    seconds_per_block: float | None = None
    most_blocks: int = 1

    def record(self, blocks_given: int, blocks_run: int, seconds: float) -> None:
        """Take in a finished task, which may have followed objects into more blocks than it was given."""
        each = seconds / max(blocks_run, blocks_given)
        self.seconds_per_block = each if self.seconds_per_block is None else (self.seconds_per_block + each) / 2
        self.most_blocks = max(self.most_blocks, _GROWTH * blocks_given)

    def seconds(self, slots: int, stage_seconds: float) -> float:
        """How long a task should take, after the stage has run for `stage_seconds`."""
        shortest = _SHORTEST_REMOTE_S if self.is_remote else _SHORTEST_S
        return min(max(shortest, _DRIVER_S_PER_TASK * slots, _SHARE_AT_RISK * stage_seconds), _LONGEST_S)

    def blocks(self, seconds: float, slots: int, waiting: int) -> int:
        """How many of the `waiting` blocks a task of about `seconds` should get."""
        if self.seconds_per_block is None:
            return 1
        # Tasks shrink toward the end, so that all slots finish together.
        tail_seconds = max(waiting * self.seconds_per_block / (2 * slots), seconds / _TAIL_SHORTENING)
        fitting = int(min(seconds, tail_seconds) / max(self.seconds_per_block, 1e-7))
        count = min(max(fitting, 1), self.most_blocks)
        # A power of two cuts a group into boxes, which read together.
        return 1 << (count.bit_length() - 1)
