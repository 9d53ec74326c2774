"""The ranks of a `resilience.ntp` trainer are members that neither publish nor apply."""

import torch

from resilience import ntp
from tests.rl_bridge.actors import everyone
from tests.rl_bridge.tools.trace.rig import LONG, named, trace


class Training:
    def __init__(self, parent, url, rank, lease, replica, timeout=10):
        def build(place):
            model = torch.nn.Linear(2, 1, bias=False)
            return model, torch.optim.SGD(model.parameters(), lr=0.1)

        options = {"degrees": [1, 1], "batch": 2, "lease": lease, "timeout": timeout}
        self.trainer = ntp.Trainer(url, {"weight": None}, build, replica=replica, rank=rank, **options)

    def enter(self):
        self.trainer.__enter__()

    def step(self):
        self.trainer.step(lambda step: step.backward(step.model(torch.ones(2)).sum()))
        return self.trainer.degrees


def test_they_are_blamed_for_dying_and_not_for_stalls(job):
    ranks = [job.enter(Training, [0], replica=replica, lease=LONG)[0] for replica in range(2)]
    everyone(ranks, "enter")
    assert everyone(ranks, "step") == [(1, 1)] * 2
    (trainer,), (generator,) = job.trainers(lease=LONG), job.group("g", lease=LONG)
    trainer.publish(1)
    trainer.start("wait", 0.5)
    trainer.child.recv()
    found = trace(job.url, "--json", "--timeout", 30)
    assert named(found) == [("g", 0)]
    assert "4 members" in found["summary"]
    generator.sync()
    for source in job.url, job.directory:
        assert named(trace(source, "--json", "--timeout", 30)) == []
    ranks[1].kill()
    assert ranks[0].step() == (1, 0)
    job.expect([("replica 1", 0)], "died while training")
