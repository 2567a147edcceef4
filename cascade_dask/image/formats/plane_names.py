"""The order of a folder's planes, from the numbers in their names."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_NUMBER = re.compile(r"([-+]?[0-9]+(?:\.[0-9]+)?)")
# Depths that were rounded for the names, such as 0, 2, 5, 7, have steps that differ by this much. A gap doubles one.
_UNEVEN_STEPS = 1.5 + 1e-6
_NOT_DEPTHS = {
    "channels": "c|ch|chan|channel",
    "times": "t|time",
    "stage positions": "pos|position|site|tile|field|fov|well",
}


@dataclass(frozen=True)
class PlaneSeries:
    """Files in the order of their planes. `numbers` has a row for each: those in its name that count the planes."""

    names: list[str]
    numbers: list[tuple[float, ...]]

    def gaps(self) -> list[tuple[str, str]]:
        """The neighbours between which planes are missing. There are none if any of the numbers is evenly spaced."""
        steps_by_number = np.abs(np.diff(np.array(self.numbers), axis=0)).T
        wide = [np.flatnonzero(steps > _UNEVEN_STEPS * steps.min()) for steps in steps_by_number if len(steps)]
        return [(self.names[at], self.names[at + 1]) for at in min(wide, key=len, default=())]

    def repeats(self) -> list[tuple[str, str]]:
        """The neighbours that have the same number, such as `z1` and `z01`."""
        pairs = itertools.pairwise(zip(self.names, self.numbers, strict=True))
        return [(first, second) for (first, before), (second, after) in pairs if before == after]


def find_series(names: Iterable[str]) -> dict[str, PlaneSeries]:
    """The series of planes among `names`, each under its pattern, which has a star for the plane's number.

    Names in a series differ only in numbers that change with every plane. One that repeats is a channel or a tile.
    """
    alike: dict[tuple[tuple[str, ...], str], list[str]] = defaultdict(list)
    for name in names:
        stem, suffix = os.path.splitext(name)
        texts = tuple(_NUMBER.split(stem)[::2])
        alike[texts, suffix.lower()].append(name)
    planes: dict[str, list[tuple[tuple[float, ...], str]]] = defaultdict(list)
    for (_, suffix), members in alike.items():
        for name, pattern, numbers in _patterns(members, suffix):
            planes[pattern].append((numbers, name))
    series = {}
    for pattern, found in planes.items():
        found.sort()
        series[pattern] = PlaneSeries([name for _, name in found], [numbers for numbers, _ in found])
    return series


def _patterns(names: list[str], suffix: str) -> Iterator[tuple[str, str, tuple[float, ...]]]:
    """Each of `names`, which differ only in numbers, with its pattern and the numbers that the stars stand for."""
    texts, columns = _split([os.path.splitext(name)[0] for name in names])
    counts = [len(set(column)) for column in columns]
    # The number with the most values counts the planes; among equals, the last.
    main = max(range(len(counts)), key=lambda at: (counts[at], at), default=0)
    # Others that never repeat, such as a time, go with it.
    is_star = [at == main or count == len(names) > 1 for at, count in enumerate(counts)]
    for name, *numbers in zip(names, *columns, strict=True):
        shown = ["*" if star else number for star, number in zip(is_star, numbers, strict=True)]
        pattern = "".join(text + after for text, after in zip(texts, [*shown, suffix], strict=True))
        yield name, pattern, tuple(map(float, itertools.compress(numbers, is_star)))


def what_is_counted(pattern: str) -> str | None:
    """What the stars of a pattern count, if the words before them all say that it is not depth."""
    for what, words in _NOT_DEPTHS.items():
        named_stars = re.findall(rf"(?<![a-z])(?:{words})[-_ ]?\*", pattern.lower())
        if named_stars and len(named_stars) == pattern.count("*"):
            return what
    return None


def _split(stems: list[str]) -> tuple[list[str], list[Sequence[str]]]:
    """The texts that like names share, and a column for each number between those texts."""
    rows = [_NUMBER.split(stem) for stem in stems]
    texts = [rows[0][0]]
    columns: list[Sequence[str]] = []
    for at in range(1, len(rows[0]), 2):
        column = [row[at] for row in rows]
        # A dash that every name has is a hyphen, and no minus sign.
        if all(number.startswith("-") for number in column):
            texts[-1] += "-"
            column = [number[1:] for number in column]
        if all("." in number for number in column) and not _are_depths(column):
            columns += zip(*(number.split(".") for number in column), strict=True)
            texts.append(".")
        else:
            columns.append(column)
        texts.append(rows[0][at + 1])
    return texts, columns


def _are_depths(numbers: list[str]) -> bool:
    """Whether these are decimals, as 9.75, 10.0 and 10.25 are, and not pairs, such as a plane and its channel."""
    values = np.unique(np.array(numbers, float))
    if len(values) < 3 or len(values) < len(set(numbers)):
        return False
    # Read as decimals, pairs would leave most places empty.
    places = np.ptp(values) / np.diff(values).min() + 1
    return bool(len(values) > places / 2)
