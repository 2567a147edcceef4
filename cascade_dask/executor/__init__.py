"""Runs tasks, on Dask or in this process. It knows no cascade, image or detector."""
