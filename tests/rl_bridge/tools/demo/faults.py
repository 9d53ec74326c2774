"""For the demo's fork server to import. A rank has a fault while a file of its name is in DEMO_FAULTS."""

import os
from pathlib import Path

from tests.fault_points import arm

_first = {}


def forget(optimizer):
    """A rebuilt optimizer has the wrong decay for its first moment."""
    if Path(os.environ["DEMO_FAULTS"], "forgetful").exists() and optimizer.state:
        optimizer.param_groups[0]["betas"] = 0.8, 0.999


def keep_the_first_version(shards):
    if Path(os.environ["DEMO_FAULTS"], "stale").exists():
        for name, shard in shards.items():
            shard.tensor.copy_(_first.setdefault(name, shard.tensor.clone()))


arm("state.adopted", forget)
arm("demo.synced", keep_the_first_version)
