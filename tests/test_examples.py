"""The examples, and the README's own code, run as a user would run them."""

import contextlib
import os
import re
import subprocess
import sys

from bench.hosts import Network, enter
from rl_bridge._tools.bench.transport.rollouts import ray_environment
from tests import ROOT
from tests.etcd import free_ports


def free_port():
    return free_ports(1)[0]


@contextlib.contextmanager
def running(*arguments, **env):
    command, env = [sys.executable, *map(str, arguments)], {**os.environ, "OMP_NUM_THREADS": "1", **env}
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def output(process):
    text = process.communicate(timeout=150)[0]
    assert process.returncode == 0
    return text


def test_torchrun_with_fsdp2_and_a_generator_that_gives_the_same_outputs():
    env = {"RL_BRIDGE_URL": f"tcp://127.0.0.1:{free_port()}", "GLOO_SOCKET_IFNAME": "lo"}
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    with (
        running(*torchrun, f"--master-port={free_port()}", "examples/trainer.py", **env) as trainer,
        running("examples/generator.py", **env) as generator,
    ):
        trained, generated = (re.findall(r"version \d gives \S+", output(p)) for p in (trainer, generator))
    assert trained == generated
    assert len({line.split()[-1] for line in trained}) == 3


def test_the_asynchronous_loop_learns_within_its_bound():
    with running("examples/bounded_staleness.py") as process:
        steps = re.findall(r"lag (-?\d+), reward (\S+)", output(process))
    assert len(steps) == 40
    assert {int(lag) for lag, _ in steps} <= {0, 1, 2}
    assert float(steps[-1][1]) > 0.7


def run_ray(parent, namespace, home):
    enter(namespace)
    with running("examples/ray_actors.py", RAY_ADDRESS="local", **ray_environment(home)) as process:
        return output(process)


def test_ray_restarts_the_generator_and_it_catches_up(spawn, tmp_path):
    with Network() as network:  # Ray listens on every interface
        text = spawn(run_ray, network.add().path, str(tmp_path)).recv(170)
    assert "version 1: weight 1.0, restarted False" in text
    assert "version 3: weight 3.0, restarted True" in text


def test_the_readmes_trainer_and_generator(tmp_path):
    trainer, generator = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[:2]
    model = "import torch\nmodel = torch.nn.Linear(3, 3)\n"
    step = "def train_step():\n    torch.nn.init.constant_(model.weight, step)\nsteps = 3\n"
    generate = "def generate():\n    print(subscriber.version, model.weight.mean().item(), flush=True)\n"
    env = {"RL_BRIDGE_URL": f"tcp://127.0.0.1:{free_port()}"}
    with (
        running("-c", model + step + trainer, **env) as training,
        running("-c", model + generate + generator, **env) as generating,
    ):
        output(training)
        assert [generating.stdout.readline() for _ in range(3)] == ["0 0.0\n", "1 1.0\n", "2 2.0\n"]
