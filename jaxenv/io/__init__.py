"""Host work that the environments share: pictures, dataset files, figures and atomic writes."""

__all__: list[str] = []
