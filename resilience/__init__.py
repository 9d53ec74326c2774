"""Who is alive, who holds which shard, and who sends what to whom."""

import logging

from ._errors import Dropped, GroupChanged, LayoutError, RunFinished
from ._layout import Box, split

__all__ = ["Box", "Dropped", "GroupChanged", "LayoutError", "RunFinished", "split"]

logging.getLogger(__name__).addHandler(logging.NullHandler())
