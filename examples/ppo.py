"""PPO (Schulman et al., 2017) on a named task, in one file to copy and change.

Usage: python examples/ppo.py [--task CodingBudget-v0] [--seed 1] [--total-steps 3000000]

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
    """Train PPO, and score it on the task's test episodes."""

    task: str = "Coding-v0"
    seed: int = 0
    total_steps: int = 3_000_000
    num_envs: int = 128
    rollout_steps: int = 27
    minibatches: int = 9
    learning_rate: float = 2e-3
    gae_lambda: float = 0.9
    clip: float = 0.2
    entropy_weight: float = 0.003
    reward_scale: float = 0.05


class Transition(NamedTuple):
    """Arrays with leading axes (time, episodes)."""

    features: jax.Array
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    reward: jax.Array
    done: jax.Array


class ActorCritic(nn.Module):
    """From features (..., n) to log-probabilities (..., actions) and a value (...)."""

    actions: int

    @nn.compact
    def __call__(self, features: jax.Array) -> tuple[jax.Array, jax.Array]:
        def layers(hidden: jax.Array) -> jax.Array:
            for _ in range(2):
                hidden = nn.Dense(64, kernel_init=nn.initializers.orthogonal(2**0.5))(hidden)
                hidden = nn.tanh(hidden)
            return hidden

        # Neighboring QPs pay nearly the same, so the logits are a parabola over them.
        head = functools.partial(nn.Dense, 1, kernel_init=nn.initializers.orthogonal(0.01))
        hidden = layers(features)
        peak, sharpness = head()(features) + nn.tanh(head()(hidden)), nn.softplus(head()(hidden))
        logits = -sharpness * (jnp.linspace(-2, 2, self.actions) - peak) ** 2
        return nn.log_softmax(logits), nn.Dense(1)(layers(features))[..., 0]


def advantages(steps: Transition, last: jax.Array, discount: float, trace: float) -> jax.Array:
    """Generalized advantage estimates, (time, episodes)."""

    def back(carry: tuple, step: Transition) -> tuple[tuple, jax.Array]:
        advantage, value = carry
        future = discount * ~step.done * (value + trace * advantage)
        advantage = step.reward + future - step.value
        return (advantage, step.value), advantage

    return jax.lax.scan(back, (jnp.zeros_like(last), last), steps, reverse=True)[1]


def train(config: Config, env: Environment, params: object, key: jax.Array) -> TrainState:
    """All of training, as a pure function. `params` is an argument, so it is not compiled in."""
    network, envs = ActorCritic(env.action_space(params).n), AutoReset(env, config.num_envs)
    discount = float(env.traits(params).linked)  # 0 where no action changes a later reward
    updates = -(-config.total_steps // (config.num_envs * config.rollout_steps))
    rate = optax.linear_schedule(config.learning_rate, 0, updates * config.minibatches)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-6))

    def loss(weights: dict, steps: Transition, advantage: jax.Array) -> jax.Array:
        log_probs, value = network.apply(weights, steps.features)
        log_prob = jnp.take_along_axis(log_probs, steps.action[:, None], 1)[:, 0]
        ratio, target = jnp.exp(log_prob - steps.log_prob), steps.value + advantage
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        clipped = jnp.clip(ratio, 1 - config.clip, 1 + config.clip)
        gain = jnp.minimum(ratio * advantage, clipped * advantage)
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
        return ((value - target) ** 2 / 4 - gain - config.entropy_weight * entropy).mean()

    def learn(learner: TrainState, minibatch: tuple) -> tuple[TrainState, None]:
        return learner.apply_gradients(grads=jax.grad(loss)(learner.params, *minibatch)), None

    def update(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
        (learner, playing), (play_key, shuffle_key) = carry, jax.random.split(key)

        def play(playing: tuple, key: jax.Array) -> tuple[tuple, Transition]:
            state, features = playing
            log_probs, value = network.apply(learner.params, features)
            action = jax.random.categorical(key, log_probs)
            state, timestep = envs.step(state, action, params)
            log_prob = jnp.take_along_axis(log_probs, action[:, None], 1)[:, 0]
            reward = config.reward_scale * timestep.reward
            step = Transition(features, action, log_prob, value, reward, timestep.done)
            return (state, timestep.observation.features), step

        keys = jax.random.split(play_key, config.rollout_steps)
        playing, steps = jax.lax.scan(play, playing, keys)
        last = network.apply(learner.params, playing[1])[1]
        samples = steps, advantages(steps, last, discount, config.gae_lambda)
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
    """Train, and score the likeliest actions."""
    env, params = jaxenv.make(config.task)
    learner = jax.jit(train, static_argnums=(0, 1))(
        config, env, params, jax.random.key(config.seed)
    )

    def policy(key: jax.Array, observation: jaxenv.coding.Cues) -> jax.Array:
        return learner.apply_fn(learner.params, observation.features)[0].argmax()

    return jaxenv.evaluate(config.task, policy)


if __name__ == "__main__":
    print(main(tyro.cli(Config)))
