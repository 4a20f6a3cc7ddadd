"""Ways in and out of other libraries: `jaxenv.adapters.gymnasium` and `jaxenv.adapters.gymnax`."""

__all__: list[str] = []
