"""The Python package, as installed from its wheel. `tools/test python-package` runs these."""
