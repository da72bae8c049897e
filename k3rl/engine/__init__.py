"""Generation: token ids in; token ids and the sampler's log-probabilities out."""

from k3rl.engine.builtin import BuiltinEngine
from k3rl.engine.config import EngineConfig
from k3rl.engine.interface import Completion, Engine, Finish, Request

__all__ = ["BuiltinEngine", "Completion", "Engine", "EngineConfig", "Finish", "Request"]
