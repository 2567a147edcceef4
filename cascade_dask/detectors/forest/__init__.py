"""Random forests on ilastik's filter features, as compiled kernels. Importing this package loads no Numba."""
