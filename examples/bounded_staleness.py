"""Asynchronous RL on a bandit: two generator processes sample all the time, and the trainer refuses stale rollouts.

python examples/bounded_staleness.py
"""

import contextlib
import multiprocessing
import time

import torch

import rl_bridge
from rl_bridge.blocking import Coordinator, Inbox, Outbox, Publisher, Subscriber

STEPS, MAX_LAG, BEST_ARM = 40, 2, 3


def generate(url, name):
    policy = {"logits": torch.zeros(5)}
    with (
        Subscriber(url, policy, group=name) as subscriber,
        Outbox(url, "rollouts", group=name) as outbox,
        contextlib.suppress(rl_bridge.RunFinished),
    ):
        subscriber.sync()
        while True:
            if staged := subscriber.poll():  # never waits for a transfer
                staged.apply()
            arms = torch.multinomial(policy["logits"].softmax(0), 32, replacement=True)
            outbox.put({"arms": arms, "rewards": (arms == BEST_ARM).float()}, version=subscriber.version)
            time.sleep(0.005)


def train(url):
    logits = torch.zeros(5, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.1)
    with Inbox(url, "rollouts") as inbox, Publisher(url) as publisher:
        for step in range(STEPS):
            publisher.publish({"logits": logits}, version=step)
            publisher.wait_for(groups=2, max_lag=MAX_LAG, timeout=120)  # keeps the generators close
            item = inbox.get(min_version=step - MAX_LAG, timeout=60)
            arms, rewards = item.tensors["arms"], item.tensors["rewards"]
            (-(rewards - rewards.mean()) * logits.log_softmax(0)[arms]).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"step {step}: from {item.group}, lag {step - item.version}, reward {rewards.mean():.2f}")
        publisher.finish()
    print(f"{inbox.statistics().refused} rollouts were too old")


if __name__ == "__main__":
    with Coordinator() as coordinator:
        process = multiprocessing.get_context("spawn").Process
        generators = [process(target=generate, args=(coordinator.url, name), daemon=True) for name in "ab"]
        for generator in generators:
            generator.start()
        train(coordinator.url)
        for generator in generators:
            generator.join()
    raise SystemExit(any(generator.exitcode for generator in generators))
