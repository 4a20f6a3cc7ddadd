"""Rejax's learners with the settings of ours, and on coding with our networks too."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import rejax
from rejax import networks

from agents.networks.policies import Network
from agents.ppo import PPO
from agents.pqn import PQN
from jaxenv import coding
from jaxenv.adapters.gymnax import to_gymnax, with_one_done_flag
from jaxenv.core import Box, TimeStep
from jaxenv.core.types import PyTree
from jaxenv.core.wrappers import Wrapper

Trainer = Callable[[jax.Array, PyTree], PyTree]


def on_cartpole(agent: PPO, params: object) -> tuple[Trainer, PyTree]:
    """A function that trains, and its second argument."""
    layers = {"hidden_layer_sizes": agent.hidden, "activation": "tanh"}
    peer = _like(agent, gymnax.make("CartPole-v1")[0], params, agent_kwargs=layers)
    return lambda key, _: peer.train(key)[0], None


def on_coding(agent: PPO | PQN, params: coding.Params) -> tuple[Trainer, PyTree]:
    """The same. Rejax takes one array as an observation, so it is given ours as bytes."""
    space, actions = coding.observation_space(params), coding.action_space(params).n
    pixels: PyTree = space.pixels

    def outputs(module: nn.Module, vector: jax.Array, count: int) -> jax.Array:
        is_q = isinstance(agent, PQN)
        network = Network(space, count, agent.hidden, "small", agent.dtype, None, is_q, is_q)
        tiles, features = jnp.split(vector.astype(jnp.uint8), [math.prod(pixels.shape)], axis=1)
        seen = coding.Observation(tiles.reshape(-1, *pixels.shape), features.view(jnp.float32))
        return network.apply(module.param("ours", network.init), seen)

    class Layers(nn.Module):
        count: int

        @nn.compact
        def __call__(self, vector: jax.Array) -> jax.Array:
            values = outputs(self, vector, self.count)
            return values[:, 0] if self.count == 1 else values

    class Actor(networks.DiscretePolicy):
        def setup(self) -> None:
            self.features, self.action_logits = Layers(actions), lambda logits: logits

    class Values(networks.DiscreteQNetwork):
        @nn.compact
        def __call__(self, vector: jax.Array) -> jax.Array:
            return outputs(self, vector, actions)

    env, wrapped = to_gymnax(_AsBytes(coding), params)
    peer = _like(agent, env, wrapped)
    if isinstance(agent, PQN):
        peer = peer.replace(agent=networks.EpsilonGreedyPolicy(Values)((), nn.relu, actions))
    else:
        peer = peer.replace(actor=Actor(actions, (), nn.tanh), critic=Layers(1))
    return lambda key, data: peer.replace(env_params=data).train(key)[0], wrapped


def _like(agent: PPO | PQN, env: PyTree, params: object, **options: object) -> PyTree:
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
        **options,
    )
    return peer.replace(eval_callback=lambda *_: ())


@dataclass(frozen=True)
class _AsBytes(Wrapper):
    def reset(self, key: jax.Array, params: object) -> tuple[object, TimeStep]:
        return self._joined(*self.env.reset(key, params))

    def step(self, state: object, action: jax.Array, params: object) -> tuple[object, TimeStep]:
        return self._joined(*self.env.step(state, action, params))

    def observation_space(self, params: object) -> Box:
        pixels, features = (
            math.prod(part.shape) for part in jax.tree.leaves(self.env.observation_space(params))
        )
        return Box(0, 255, (pixels + 4 * features,), np.uint8)

    @staticmethod
    def _joined(state: object, timestep: TimeStep) -> tuple[object, TimeStep]:
        pixels, features = timestep.observation
        vector = jnp.concatenate([pixels.ravel(), features.view(jnp.uint8)])
        return state, timestep._replace(observation=vector)
