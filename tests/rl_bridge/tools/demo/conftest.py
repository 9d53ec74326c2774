import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from rl_bridge._tools.procs import Supervisor


@pytest.fixture
def demo(folder):
    started = []

    def start(*arguments):
        command = [Path(sys.executable).with_name("rl-bridge"), "demo", "--model", folder, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, text=True, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture(scope="package")
def shared(tmp_path_factory):
    faults = tmp_path_factory.mktemp("faults")
    ranks = ["rl_bridge._tools.demo.generator", "rl_bridge._tools.demo.ntp.rank"]
    preload = [*ranks, "transformers.models.llama.modeling_llama", f"{__package__}.faults"]
    env = {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1", "DEMO_FAULTS": str(faults)}
    with Supervisor(preload, env) as supervisor:
        yield supervisor, faults


@pytest.fixture
def tell(shared):
    """Runs a story without the command around it, which saves importing torch for each run."""
    supervisor, faults = shared

    def run(story, model, tp, steps, fault=None):
        if fault:
            (faults / fault).touch()
        story.run(supervisor, Console(markup=False), str(model), tp, steps)

    yield run
    supervisor.kill_all()
    for file in faults.iterdir():
        file.unlink()
