"""A recurrent predictor of frames and rewards, and the environment that it makes."""

from agents.world_model.env import LearnedEnv, LearnedParams
from agents.world_model.learner import WorldModel
from agents.world_model.scores import f1_by_horizon

__all__ = ["LearnedEnv", "LearnedParams", "WorldModel", "f1_by_horizon"]
