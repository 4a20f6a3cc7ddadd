"""PPO's training speed on CartPole beside Rejax's, with the same settings.

Usage: pip install distrax && pip install --no-deps rejax && python benchmarks/ppo.py
(--no-deps keeps the installed gymnax and jax.)
"""

from __future__ import annotations

import importlib.util
from pathlib import Path

import jax
import timing
import tyro

from agents.cli.common import Output
from agents.ppo import PPO
from jaxenv.adapters.gymnax import from_gymnax, with_one_done_flag
from jaxenv.core.types import Json


def main(total_steps: int = 262_144, output: Output = Path("results")) -> None:
    """Train each learner as one compiled program.

    Args:
        total_steps: Environment steps to train for.
        output: The folder to write to.
    """
    env, params = from_gymnax("CartPole-v1")
    agent, key = PPO(env, total_steps=total_steps, anneal=False), jax.random.PRNGKey(0)
    trainers: Json = {"jaxenv": lambda key: agent.train(key, params)[0]}
    if importlib.util.find_spec("rejax"):
        import gymnax
        import rejax

        peer = rejax.PPO.create(
            env=with_one_done_flag(gymnax.make("CartPole-v1")[0]),
            env_params=params,
            agent_kwargs={"hidden_layer_sizes": agent.hidden, "activation": "tanh"},
            num_envs=agent.num_envs,
            num_steps=agent.rollout_steps,
            num_epochs=agent.epochs,
            num_minibatches=agent.minibatches,
            learning_rate=agent.learning_rate,
            max_grad_norm=agent.max_gradient_norm,
            total_timesteps=total_steps,
            eval_freq=total_steps,
            skip_initial_evaluation=True,
        ).replace(eval_callback=lambda *_: ())
        trainers["Rejax"] = lambda key: peer.train(key)[0]
    rows = {}
    for name, train in trainers.items():
        program, compile_seconds = timing.compiled(train, key)
        rate = total_steps / timing.seconds(lambda program=program: program(key))  # type: ignore[misc]
        rows[name] = {"steps/s": round(rate), "compile s": compile_seconds}
    timing.report("ppo", rows, output)


if __name__ == "__main__":
    tyro.cli(main)
