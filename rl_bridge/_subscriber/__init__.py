"""`Subscriber`: a generator rank's weights, and its part in its group's choice of version."""

from .elastic_weights import GroupView
from .staged import Staged
from .subscriber import Subscriber

__all__ = ["GroupView", "Staged", "Subscriber"]
