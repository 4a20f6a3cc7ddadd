"""`jaxenv record`."""

from __future__ import annotations

from pathlib import Path

from tyro.conf import Positional

from agents import recording, runs
from agents.cli.common import Output, command


@command("record")
def record(
    env: Positional[str],
    output: Output,
    episodes: int = 100,
    steps: int = 256,
    run: Path | None = None,
    epsilon: float = 0.1,
    gray: bool = False,
    seed: int = 0,
    network: str | None = None,
    agent: str | None = None,
) -> None:
    """Record episodes of a Gymnasium environment with picture observations.

    Example: jaxenv record ALE/Pong-v5 --episodes 200 --gray -o pong/

    Args:
        env: The environment's id.
        output: The folder to make.
        episodes: How many games to record.
        steps: The steps to keep of each.
        run: Play with this run's agent, trained on gym:ENV or on model:RUN; by default at random.
        epsilon: With --run, the chance of a random action.
        gray: Store gray pictures, in a third of the space.
        seed: The seed of the games and the random actions.
        network: module:Name of your own network, if the run used one.
        agent: The same for your own agent.
    """
    trained = runs.load(run, network=network, agent=agent, env=env) if run else None
    recording.record(
        env, output, episodes, steps, run=trained, epsilon=epsilon, gray=gray, seed=seed
    )
    print(f"Wrote {episodes} episodes of up to {steps} steps to {output}")
