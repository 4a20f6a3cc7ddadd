"""The settings of model-based training, and the programs that they make."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NoReturn

import jax
import numpy as np

from agents.model_based.engine import RoundEngine
from agents.model_based.imagination import Imagination, ImaginationSettings
from agents.model_based.moments import Moment
from agents.model_based.real import Follower, Played, make_game, picture_of
from agents.model_based.report import report
from agents.store.config import Member
from agents.training.engine import Engine
from agents.training.host import Player
from agents.training.learner import FEWEST_UPDATES, Agent
from jaxenv.adapters.host import first_value
from jaxenv.core import InputError
from jaxenv.core.types import Json, PyTree, Weights
from jaxenv.sequences.sprites import Scene
from jaxenv.suite import Evaluation
from jaxenv.suite.episodes import Entry
from jaxenv.suite.scoring import EVALUATION_SEED

if TYPE_CHECKING:
    import gymnasium

_ROUNDS = (200, 2000)  # the fewest and the most steps


@dataclass(frozen=True, kw_only=True)
class ModelBased(Agent, ImaginationSettings):
    """Plays a real game, trains a model on all of that play, trains PPO inside it, and repeats.

    Its environment is a Gymnasium id, with pictures and discrete actions:
    `fit(ModelBased("ALE/Pong-v5"), None)`.
    """

    total_steps: int = 100_000
    """Steps of the real game."""

    agent_name: ClassVar[str] = "model-based"
    families = ("gym:",)

    def __post_init__(self) -> None:
        Agent.__post_init__(self)
        ImaginationSettings.__post_init__(self)
        if not isinstance(self.env, str):
            raise InputError(f"ModelBased takes a Gymnasium id, such as ALE/Pong-v5: {self.env!r}")

    def defaults(self, params: object) -> Json:
        """A short run has shorter rounds."""
        steps = max(self.total_steps // FEWEST_UPDATES, min(self.total_steps, _ROUNDS[0]))
        return {"round_steps": min(steps, _ROUNDS[1])}

    def engine(self, members: Sequence[Member]) -> Engine:
        """The real game steps on the host, and the rest on one device."""
        if len(members) > 1 or members[0].settings:
            raise InputError("model-based trains one seed, with no sweep")
        return RoundEngine(self, str(self.env), members[0].seed, self.num_updates(None))

    def player(self, policy: Weights, seed: int) -> tuple[gymnasium.Env, Player]:
        """The game and the agent's moves. It is told of no reward, as it reads none."""
        game = make_game(str(self.env), None, self.atari_protocol)
        choose, scene = (
            Imagination.of(self, policy).player(policy["agent"]),
            Scene(**policy["scene"]),
        )
        follower, action = Follower(scene, scene.backdrop), 0

        def move(picture: np.ndarray, first: bool) -> int:
            nonlocal action
            follower.follow(Played(picture, action, 0.0, False, first), picture_of(game, picture))
            return (action := int(choose(follower.moment))) + first_value(game.action_space)

        return game, move

    def report(self, entry: Entry, episodes: int | None, limit: int) -> Evaluation:
        """The scores of new real games, by default 20, and how well the model predicts them."""
        with contextlib.closing(self.game(str(self.env), EVALUATION_SEED, limit)) as game:
            return report(self, game, entry.weights[0], episodes or 20, entry.folder)

    def steps_per_update(self, params: object) -> int:
        """Real steps in a round."""
        self = self.resolved(params)
        return self.round_steps

    def act(self, policy: Weights, observation: Moment, params: object = None) -> jax.Array:
        """int32 (): the likeliest action for a moment."""
        return Imagination.of(self, policy).act(policy["agent"], observation)

    def init(self, key: jax.Array, params: object) -> NoReturn:
        """It has no pure functions, as the real game is on the host."""
        raise InputError("ModelBased plays a real game on the host, so train it with fit")

    def update(self, state: PyTree, params: object) -> NoReturn:
        """See `init`."""
        self.init(state, params)
