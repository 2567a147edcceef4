"""Runs the last stage on a sample of the skipped blocks, to bound what the gates missed."""
