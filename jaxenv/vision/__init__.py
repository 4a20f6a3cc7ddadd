"""Vision models and their scores: ResNets in JAX, and others in PyTorch. Knows no environment."""
