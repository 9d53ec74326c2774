"""What the fork server imports once for the server and the trainers."""

import os

from .trl_ranks import ENVIRONMENT

os.environ.update(ENVIRONMENT)

import trl.trainer.grpo_trainer
import trl.trainer.rloo_trainer  # noqa: F401

import rl_bridge.blocking  # noqa: F401
