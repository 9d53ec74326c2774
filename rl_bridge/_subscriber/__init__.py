"""`Subscriber`: a generator rank's weights, and its part in its group's choice of version."""

from .elastic import GroupView
from .subscriber import Staged, Subscriber

__all__ = ["GroupView", "Staged", "Subscriber"]
