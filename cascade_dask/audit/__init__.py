"""Runs the last stage on a sample of the skipped blocks, to bound what the gates missed.

`sample` draws the blocks, `estimate` gives the recall and its interval, and `run` does the rest. Only `run` does I/O.
"""
