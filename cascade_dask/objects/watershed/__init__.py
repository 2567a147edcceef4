"""The watershed that `split` runs on a component. Importing any file here loads Numba."""
