"""Follows examples/trainer.py until its run is over.

python examples/generator.py
"""

import torch

import rl_bridge
from rl_bridge.blocking import Subscriber

model = torch.nn.Sequential(torch.nn.Linear(16, 33), torch.nn.ReLU(), torch.nn.Linear(33, 1))

with rl_bridge.launched() as place, Subscriber(weights=model, group="gen-0", **place) as subscriber:
    for version in subscriber:  # each new version, until the trainer has called finish()
        print(f"version {version} gives {model(torch.ones(16)).item():.6f}", flush=True)
