"""Reinforcement-learning environments for image tasks, as pure JAX functions.

Import the one you need: `from jaxenv import coding`. The public interface of each package is its
`__all__`.
"""

__all__ = ["__version__"]
__version__ = "0.1.0"
