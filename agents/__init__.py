"""Learners for jaxenv's environments. Import the one you need: `from agents.pqn import PQN`."""

__all__: list[str] = []
