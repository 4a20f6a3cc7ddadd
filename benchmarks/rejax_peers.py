"""Rejax's learners with the settings and the networks of ours."""

from __future__ import annotations

from collections.abc import Callable

import flax.linen as nn
import gymnax
import jax
import rejax
from rejax import networks

from agents.ppo import PPO
from agents.pqn import PQN
from jaxenv import coding
from jaxenv.adapters.gymnax import to_gymnax, with_one_done_flag
from jaxenv.core import Discrete
from jaxenv.core.types import PyTree

Trainer = Callable[[jax.Array, PyTree], PyTree]


def peer_of(agent: PPO | PQN, params: PyTree) -> tuple[Trainer, PyTree]:
    """A function that trains, and its second argument. The task is CartPole or CodingBudget-v0."""
    space, actions = agent.env.observation_space(params), agent.env.action_space(params)
    assert isinstance(actions, Discrete)
    is_coding, count = isinstance(space, coding.Cues), actions.n

    def outputs(module: nn.Module, vector: jax.Array, count: int) -> jax.Array:
        network = agent.network_for(params, count)
        seen = coding.Cues(None, vector) if is_coding else vector
        return network.apply(module.param("ours", network.init), seen)

    class Layers(nn.Module):
        count: int

        @nn.compact
        def __call__(self, vector: jax.Array) -> jax.Array:
            values = outputs(self, vector, self.count)
            return values[:, 0] if self.count == 1 else values

    class Actor(networks.DiscretePolicy):
        def setup(self) -> None:
            self.features, self.action_logits = Layers(count), lambda logits: logits

    class Values(networks.DiscreteQNetwork):
        @nn.compact
        def __call__(self, vector: jax.Array) -> jax.Array:
            return outputs(self, vector, count)

    env, own = gymnax.make("CartPole-v1")
    if is_coding:
        env, own = to_gymnax(agent.env, params)
    peer = _like(agent, env, own)
    if isinstance(agent, PQN):
        peer = peer.replace(agent=networks.EpsilonGreedyPolicy(Values)((), nn.relu, count))
    else:
        peer = peer.replace(actor=Actor(count, (), nn.tanh), critic=Layers(1))

    def train(keys: jax.Array, data: object) -> PyTree:
        given = peer.replace(env_params=data)
        if keys.ndim == 1:
            return given.train(keys)[0]
        # Seeds start in turn, as two batches of orthogonal weights can deadlock on a CPU.
        states = jax.lax.map(given.init_state, keys)
        return jax.vmap(lambda state: given.train(train_state=state)[0])(states)

    return train, own


def _like(agent: PPO | PQN, env: PyTree, params: object) -> PyTree:
    peer = (rejax.PPO if isinstance(agent, PPO) else rejax.PQN).create(
        env=with_one_done_flag(env),
        env_params=params,
        num_envs=agent.num_envs,
        num_steps=agent.rollout_steps,
        num_epochs=agent.epochs,
        num_minibatches=agent.minibatches,
        learning_rate=agent.learning_rate,
        max_grad_norm=agent.max_gradient_norm,
        gamma=agent.discount,
        total_timesteps=agent.total_steps,
        eval_freq=agent.total_steps,
        skip_initial_evaluation=True,
    )
    return peer.replace(eval_callback=lambda *_: ())
