"""What the vLLM plug-in does without vLLM. The rest is in tests/engines/vllm."""

import importlib
import socket
import subprocess
import sys
import tomllib

import pytest
import torch

from rl_bridge.blocking import Coordinator, Publisher
from rl_bridge.vllm import Replicas
from rl_bridge.vllm._plugin import check_version, register
from tests import ROOT


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Puts the record of an installed vLLM, and none of its code, on the path."""

    def install(version):
        (tmp_path / "vllm-0.dist-info").mkdir()
        (tmp_path / "vllm-0.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize("version", ["0.34.2", "0.36.0", "0.3.5", "0.350.0", "1.35.0"])
@pytest.mark.parametrize("side", ["_worker", "_trainer"])
def test_an_unsupported_version_is_named(installed, version, side):
    installed(version)
    with pytest.raises(ImportError, match=f"needs vLLM 0.35, but vLLM {version} is installed: pip install"):
        importlib.import_module(f"rl_bridge.vllm.{side}")


@pytest.mark.parametrize("version", ["0.35.0", "0.35.2+cu129", "0.35.1rc1.dev4+g1234"])
def test_every_build_of_the_supported_version_passes(installed, version):
    with pytest.raises(ImportError, match="vLLM is not installed"):
        check_version()
    installed(version)
    check_version()


def test_a_vllm_without_weight_transfer_still_starts(installed, caplog):
    installed("0.9.0")
    register()
    assert "vLLM 0.9.0 is installed" in caplog.text


def test_the_entry_point_loads_no_library():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    module, name = project["entry-points"]["vllm.general_plugins"]["rl_bridge"].split(":")
    code = f"import sys; from {module} import {name}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert module in loaded
    assert not {"torch", "anyio", "msgspec", "numpy", "transport", "resilience"} & set(loaded)


@pytest.mark.parametrize(
    ("servers", "options", "text"),
    [
        ([], {}, "at least one"),
        ("127.0.0.1:8000", {}, "a URL such as"),
        ("http://127.0.0.1:8000/v1", {}, "no /v1"),
        ("http://127.0.0.1:8000", {"pause": "never"}, "pause must be"),
        ("http://127.0.0.1:8000", {"subscriber": {"token": "x"}}, "RL_BRIDGE_TOKEN"),
        ("http://127.0.0.1:8000", {"subscriber": {"staging_device": torch.device("cpu")}}, "as JSON"),
    ],
)
def test_bad_arguments(servers, options, text):
    with pytest.raises((ValueError, TypeError), match=text):
        Replicas(servers, **options)


def test_servers_that_refuse_or_stay_silent_are_reported():
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{port.getsockname()[1]}" for port in (closed, silent)]
        with Coordinator("127.0.0.1:0") as coordinator, Publisher(coordinator.url, lease=1) as publisher:
            report = Replicas(urls).push(publisher.publish({"w": torch.ones(2)}, 1))
    assert report.delivered == []
    assert "refused" in report.dropped[urls[0]]
    assert "timed out" in report.dropped[urls[1]]
