"""Writes an image as an OME-Zarr pyramid."""
