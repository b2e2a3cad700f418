"""One model of a patch, and two ways to switch it on: baked into the tree, or at import time."""

from vmend.patching.baking import judge
from vmend.patching.core.model import Patch, Status
from vmend.patching.loading import catalogue, load_patches
from vmend.patching.overlay import overlay_environment

__all__ = ["Patch", "Status", "catalogue", "judge", "load_patches", "overlay_environment"]
