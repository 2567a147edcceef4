"""The bound on the tasks that all streams together have in flight."""

import threading
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Place:
    """A stream's place in the queue for a window. `wake` tells it that there is room, and must not block."""

    rank: int
    wake: Callable[[], None]


class Window:
    """Lets up to `size()` tasks be in flight. Room goes to the streams of the lowest rank that have a task to give.

    A stream is in the queue from `reserve` until it has no task to give and calls `leave`. So it keeps its turn
    while it takes in its results.
    """

    def __init__(self, size: Callable[[], int]) -> None:
        self._size = size
        self._in_flight = 0
        self._queue: set[Place] = set()
        self._reserved: set[Place] = set()
        self._lock = threading.Lock()

    def has_room(self) -> bool:
        """Whether there is room that no stream is waiting for."""
        with self._lock:
            return not self._is_full() and not self._queue

    def is_empty(self) -> bool:
        """Whether no task is in flight or waiting."""
        with self._lock:
            return not self._in_flight and not self._queue

    def reserve(self, place: Place) -> bool:
        """Hold the room for one task, if it is this stream's turn. If not, the stream is woken when it is."""
        with self._lock:
            self._queue.add(place)
            if self._is_full() or any(other.rank < place.rank for other in self._queue):
                return False
            self._reserved.add(place)
            return True

    def fill(self, place: Place) -> None:
        """Count a task as in flight, in the room that its stream has reserved."""
        with self._lock:
            self._reserved.remove(place)
            self._in_flight += 1

    def release(self) -> None:
        """Give back the room of a task that has ended."""
        with self._lock:
            self._in_flight -= 1
            self._wake_first()

    def leave(self, place: Place) -> None:
        """Take a stream out of the queue, and give back any room that it has reserved."""
        with self._lock:
            self._queue.discard(place)
            self._reserved.discard(place)
            self._wake_first()

    def _is_full(self) -> bool:
        return self._in_flight + len(self._reserved) >= self._size()

    def _wake_first(self) -> None:
        if self._queue and not self._is_full():
            first = min(place.rank for place in self._queue)
            for place in self._queue:
                if place.rank == first:
                    place.wake()
