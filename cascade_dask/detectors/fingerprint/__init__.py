"""What a user's own detector consists of: code, values, modules and files. None of its code is run or imported.

Pickles do not serve, and so neither do `dask.tokenize` and `joblib.hash`: they hold an imported function by its name
alone, change with line numbers and the order of sets, and call the user's `__reduce__`.
"""

from cascade_dask.detectors.fingerprint.dependencies import Dependencies, dependencies_of, dependencies_of_class

__all__ = ["Dependencies", "dependencies_of", "dependencies_of_class"]
