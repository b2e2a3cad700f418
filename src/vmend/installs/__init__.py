"""Find a vLLM on this machine, or install a release into the cache."""

from vmend.installs.find import find_install
from vmend.installs.interpreter import Install

__all__ = ["Install", "find_install"]
