"""What the engines' plug-ins do without their engines. The rest is in tests/engines."""

import subprocess
import sys
import tomllib

import pytest
import torch

from rl_bridge import sglang, vllm
from rl_bridge.vllm._plugin import register
from tests import ROOT

URL = "http://127.0.0.1:8000"


def test_a_vllm_that_lacks_what_is_needed_still_starts(caplog):
    register()
    assert "cannot update this version of vLLM" in caplog.text


def test_the_entry_points_load_no_library():
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    names = [points[group]["rl_bridge"] for group in ("vllm.general_plugins", "sglang.srt.plugins")]
    code = f"import pkgutil, sys; list(map(pkgutil.resolve_name, {names})); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split())
    assert {name.partition(":")[0] for name in names} <= loaded
    assert not {"torch", "anyio", "msgspec", "numpy", "transport", "resilience"} & loaded


@pytest.mark.parametrize(
    ("engine", "servers", "options", "text"),
    [
        (vllm, [], {}, "at least one"),
        (vllm, "127.0.0.1:8000", {}, "a URL such as"),
        (sglang, f"{URL}/v1", {}, "no /v1"),
        (vllm, URL, {"pause": "never"}, "pause must be"),
        (sglang, URL, {"pause": "wait"}, "no pause that waits"),
        (sglang, URL, {"api_key": "a\nb"}, "one line"),
        (vllm, URL, {"keep": [1]}, "takes patterns"),
        (vllm, URL, {"watch": 0}, "watch must be"),
        (vllm, URL, {"subscriber": {"token": "x"}}, "RL_BRIDGE_TOKEN"),
        (vllm, URL, {"subscriber": {"staging_device": torch.device("cpu")}}, "as JSON"),
    ],
)
def test_bad_arguments(engine, servers, options, text):
    with pytest.raises((ValueError, TypeError), match=text):
        engine.Replicas(servers, **options)
