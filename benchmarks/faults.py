"""A hundred runs, each with one fault that is known to have landed in the phase that it was aimed at."""

import collections
import contextlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import faults
import services

from benchmarks.common import report, scratch, warm_client

RUNS = int(os.environ.get("RUNS", 100))
UNHARMED = ("finished", "resumed")


class Trial(NamedTuple):
    kind: str
    phase: str
    ending: str


def trials(kind, seeds, client):
    """One trial for each seed, taking the kind's phases in turn."""
    done = []
    with scratch() as folder, faults.bench(folder, client) as bench:
        for seed, phase in zip(seeds, itertools.cycle(faults.phases_of(kind))):
            try:
                ending = bench.trial(kind, phase, seed)
            except Exception as error:
                ending = "NEVER CAME" if isinstance(error, faults.FaultNeverCame) else "WRONG"
                print(f"{kind} in {phase}, seed {seed}: {error!r}", flush=True)
            done.append(Trial(kind, phase, ending))
    return done


def shares(kinds):
    """The seeds of each kind: one for each of its phases first, and the rest evenly."""
    once = [kind for kind in kinds for _ in faults.phases_of(kind)]
    order = list(itertools.islice(itertools.chain(once, itertools.cycle(kinds)), RUNS))
    return [[seed for seed, other in enumerate(order) if other == kind] for kind in kinds]


def tally(title, chosen):
    endings = collections.Counter(trial.ending for trial in chosen)
    report(title, ", ".join(f"{count} {ending}" for ending, count in sorted(endings.items())) or "none")


def main():
    """The kinds run side by side, since a run that meets a fault mostly waits."""
    for kind in filter(faults.why_not, faults.KINDS):
        print(f"skipped: {kind}, as {faults.why_not(kind)}")
    kinds = [kind for kind in faults.KINDS if not faults.why_not(kind)]
    slurm = services.slurm() if "slurm" in kinds else contextlib.nullcontext()
    with slurm, warm_client() as client, ThreadPoolExecutor(len(kinds)) as lanes:
        done = list(itertools.chain(*lanes.map(trials, kinds, shares(kinds), itertools.repeat(client))))
    for kind in kinds:
        tally(f"fault: {kind}", [trial for trial in done if trial.kind == kind])
    for phase in faults.PHASES:
        tally(f"phase: {phase}", [trial for trial in done if trial.phase == phase])
    unharmed = sum(trial.ending in UNHARMED for trial in done)
    figure = f"{unharmed} of {len(done)}"
    report("runs that met their fault and came to the undisturbed result", figure, "all", unharmed == len(done))
