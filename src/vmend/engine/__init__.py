"""Find or install a vLLM, and rehearse in it."""

from vmend.engine.find import find_engine
from vmend.engine.interpreter import Engine

__all__ = ["Engine", "find_engine"]
