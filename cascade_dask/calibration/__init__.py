"""Tunes the gates of a cascade, or learns one, from the answers of its last stage.

`calibrate.calibrate` is the method, from a plan to a `Decision`. `in_run` calls it as a run's first step, and `tune`
on its own. `budget` says what it may spend, and `distil` trains a network as the gate.

A constant that is called a guess here was tuned, and follows from no theory. `benchmarks/recall.py` measures the
effect of them all together, on the recall reached and on the blocks run.
"""
