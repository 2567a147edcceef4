"""torch's settings and random generator, which belong to the whole process: changed for a while, then put back."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.backends import cudnn

_generator_lock = threading.RLock()


class _Setting(NamedTuple):
    owner: Any
    name: str
    value: Any


class _Override:
    """A context that changes some settings when the first thread enters, and restores them when the last leaves."""

    def __init__(self, wanted: Callable[[], list[_Setting]]) -> None:
        self._wanted = wanted
        self._lock = threading.Lock()
        self._users = 0
        self._before: list[_Setting] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                wanted = self._wanted()
                self._before = [_Setting(owner, name, getattr(owner, name)) for owner, name, _ in wanted]
                _apply(wanted)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                _apply(self._before)


def _apply(settings: list[_Setting]) -> None:
    for owner, name, value in settings:
        setattr(owner, name, value)


def _without_tf32() -> list[_Setting]:
    try:
        is_allowed = cudnn.allow_tf32
    except RuntimeError:  # Since torch 2.9, once the program has set a precision for each kind of operation.
        return [_Setting(cudnn.conv, "fp32_precision", "ieee")]  # type: ignore[attr-defined]
    return [_Setting(cudnn, "allow_tf32", False)] if is_allowed else []


def _deterministic() -> list[_Setting]:
    return [_Setting(cudnn, "deterministic", True), _Setting(cudnn, "benchmark", False)]


FULL_FLOAT32 = _Override(_without_tf32)
"""Turns off TensorFloat-32, which rounds raw intensities as half precision does. Its noise would look like seams."""

DETERMINISTIC = _Override(_deterministic)
"""Has cuDNN choose the same algorithms every time."""


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A context in which the CPU's random numbers start from `seed`. Threads take turns, since they share them."""
    with _generator_lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def with_gradients() -> Iterator[None]:
    """A context for training, even if the caller's thread is under `torch.no_grad` or `torch.inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield
