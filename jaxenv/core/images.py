"""Another name for `jaxenv.io.images`, which programs may still import."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("jaxenv.io.images")
