"""For code that builds a set-up by itself, such as a test: the device, and the processes that share the work."""

from .core.world import World, pick_device

__all__ = ["World", "pick_device"]
