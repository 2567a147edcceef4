"""Computes only the part of a network's output that is kept.

A block's halo is there for the first layers. Each later layer needs less of it, and the last needs none. So the
network's calls are recorded (`record`) as `layers` that know which part of their input an output depends on (`parse`).
Some are replaced by cheaper ones (`rewrite`), and each runs on just the box that is needed (`graph`). `cropped` checks
the result against the plain module, and falls back to that. `analysis` reads cost and reach from the layers.
"""
