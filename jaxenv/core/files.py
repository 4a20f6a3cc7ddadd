"""Another name for `jaxenv.io.files`, which programs may still import."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("jaxenv.io.files")
