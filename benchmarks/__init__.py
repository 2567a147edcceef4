import sys
from pathlib import Path

# The benchmarks share the tests' scenes.
sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
