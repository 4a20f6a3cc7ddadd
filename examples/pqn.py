"""Parallel Q-learning (Gallici et al., 2024) on a named task, in one file to copy and change.

Usage: python examples/pqn.py [--task CodingBudget-v0] [--seed 1] [--total-steps 3000000]

It takes the tasks whose observation is a vector: Coding-v0, CodingBudget-v0 and CodingStream-v0.
Their episodes always terminate, so there is no time limit to bootstrap through.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import tyro
from flax.training.train_state import TrainState

import jaxenv
from jaxenv.core import AutoReset
from jaxenv.suite import Environment, Evaluation


@dataclass(frozen=True)
class Config:
    """Train PQN, and score it on the task's test episodes."""

    task: str = "Coding-v0"
    seed: int = 0
    total_steps: int = 3_000_000
    num_envs: int = 128
    rollout_steps: int = 27
    minibatches: int = 9
    learning_rate: float = 2e-3
    weight_decay: float = 0.1
    td_lambda: float = 0.7


class Transition(NamedTuple):
    """Arrays with leading axes (time, episodes). `best` is the highest action value."""

    features: jax.Array
    action: jax.Array
    best: jax.Array
    reward: jax.Array
    done: jax.Array


class QNetwork(nn.Module):
    """From features (..., n) to action values (..., actions)."""

    actions: int

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        hidden = features
        for _ in range(2):  # layer normalization stands in for DQN's target network
            hidden = nn.Dense(64, kernel_init=nn.initializers.orthogonal(2**0.5))(hidden)
            hidden = nn.relu(nn.LayerNorm()(hidden))
        # Neighboring QPs pay nearly the same, so the advantages are a parabola over them.
        head = functools.partial(nn.Dense, 1, kernel_init=nn.initializers.orthogonal(0.01))
        peak, sharpness = head()(features) + nn.tanh(head()(hidden)), nn.softplus(head()(hidden))
        advantages = -sharpness * (jnp.linspace(-2, 2, self.actions) - peak) ** 2
        return head()(hidden) + advantages - advantages.mean(-1, keepdims=True)


def lambda_returns(steps: Transition, last: jax.Array, discount: float, trace: float) -> jax.Array:
    """Peng's Q(lambda) targets, (time, episodes)."""

    def back(carry: tuple, step: Transition) -> tuple[tuple, jax.Array]:
        target, best = carry
        target = step.reward + discount * ~step.done * (best + trace * (target - best))
        return (target, step.best), target

    return jax.lax.scan(back, (last, last), steps, reverse=True)[1]


def train(config: Config, env: Environment, params: object, key: jax.Array) -> TrainState:
    """All of training, as a pure function. `params` is an argument, so it is not compiled in."""
    network, envs = QNetwork(env.action_space(params).n), AutoReset(env, config.num_envs)
    updates = -(-config.total_steps // (config.num_envs * config.rollout_steps))
    # Where an action changes later rewards, a random one can overspend, so few are played.
    discount, final, share = (1.0, 0.03, 0.1) if env.traits(params).linked else (0.0, 0.3, 0.3)
    epsilon = optax.linear_schedule(1, final, max(int(share * updates * config.minibatches), 1))
    rate = optax.linear_schedule(config.learning_rate, 0, updates * config.minibatches)
    adamw = optax.adamw(rate, eps=1e-6, weight_decay=config.weight_decay)
    optimizer = optax.chain(optax.clip_by_global_norm(10), adamw)

    def loss(weights: dict, steps: Transition, target: jax.Array) -> jax.Array:
        values = network.apply(weights, steps.features)
        taken = jnp.take_along_axis(values, steps.action[:, None], 1)[:, 0]
        return ((taken - target) ** 2).mean() / 2

    def learn(learner: TrainState, minibatch: tuple) -> tuple[TrainState, None]:
        return learner.apply_gradients(grads=jax.grad(loss)(learner.params, *minibatch)), None

    def update(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
        (learner, playing), (play_key, shuffle_key) = carry, jax.random.split(key)

        def play(playing: tuple, key: jax.Array) -> tuple[tuple, Transition]:
            state, features = playing
            values = network.apply(learner.params, features)
            coin, pick = jax.random.uniform(key, (2, config.num_envs))
            random = (pick * network.actions).astype(jnp.int32)
            action = jnp.where(coin < epsilon(learner.step), random, values.argmax(-1))
            state, timestep = envs.step(state, action, params)
            step = Transition(features, action, values.max(-1), timestep.reward, timestep.done)
            return (state, timestep.observation.features), step

        keys = jax.random.split(play_key, config.rollout_steps)
        playing, steps = jax.lax.scan(play, playing, keys)
        last = network.apply(learner.params, playing[1]).max(-1)
        samples = steps, lambda_returns(steps, last, discount, config.td_lambda)
        rows = jax.random.permutation(shuffle_key, steps.done.size).reshape(config.minibatches, -1)
        minibatches = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[rows], samples)
        return (jax.lax.scan(learn, learner, minibatches)[0], playing), None

    reset_key, network_key, key = jax.random.split(key, 3)
    state, first = envs.reset(reset_key, params)
    weights = network.init(network_key, first.observation.features)
    learner = TrainState.create(apply_fn=network.apply, params=weights, tx=optimizer)
    carry = learner, (state, first.observation.features)
    return jax.lax.scan(update, carry, jax.random.split(key, updates))[0][0]


def main(config: Config) -> Evaluation:
    """Train, and score the greedy actions."""
    env, params = jaxenv.make(config.task)
    learner = jax.jit(train, static_argnums=(0, 1))(
        config, env, params, jax.random.key(config.seed)
    )

    def policy(key: jax.Array, observation: jaxenv.coding.Cues) -> jax.Array:
        return learner.apply_fn(learner.params, observation.features).argmax()

    return jaxenv.evaluate(config.task, policy)


if __name__ == "__main__":
    print(main(tyro.cli(Config)))
