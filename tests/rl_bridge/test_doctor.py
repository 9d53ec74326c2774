"""`rl-bridge doctor`, run as a user runs it, with third-party backends that are installed as entry points."""

import json
import os
import re
import subprocess
import sys

import psutil

PLUGINS = """
import os, signal, time
from transport import BackendUnavailable
from transport.backends._tcp import Tcp

class Noisy(Tcp):
    def open(self, setup):
        os.write(1, b"a library's log line\\n")
        super().open(setup)

class Absent(Tcp):
    def open(self, setup):
        raise BackendUnavailable("libfast is missing: pip install libfast")

class Crashes(Tcp):
    def recv(self, payload):
        os.kill(os.getpid(), signal.SIGSEGV)

class Hangs(Tcp):
    def open(self, setup):
        with open(os.environ["HUNG"], "a") as file:
            print(os.getpid(), file=file)
        time.sleep(600)

class Stale(Tcp):
    '''Right the first time. Later, one byte keeps its old value.'''
    first = True

    def recv(self, payload):
        view = payload.chunks(1 << 20)[-1].host_views()[-1]
        old = view[-1]
        super().recv(payload)
        if not self.first:
            view[-1] = old
        self.first = False
"""


def doctor(folder, plugins, *arguments):
    (folder / "plugins.py").write_text(PLUGINS)
    info = folder / "plugins-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1\n")
    points = [f"{name.lower()} = plugins:{name}" for name in plugins]
    (info / "entry_points.txt").write_text("\n".join(["[rl_bridge.backends]", *points]))
    return subprocess.run(
        [
            sys.executable,
            "-c",
            "from rl_bridge._tools.cli import main; main()",
            "doctor",
            "--megabytes=2",
            *arguments,
        ],
        env=os.environ | {"PYTHONPATH": str(folder), "HUNG": str(folder / "hung"), "COLUMNS": "200"},
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_it_gives_each_backend_a_rate_or_a_remedy(tmp_path):
    result = doctor(tmp_path, ["Absent"])
    assert result.returncode == 0, result.stdout + result.stderr
    for name in ("shm", "tcp", "ucx"):
        assert re.search(rf"^{name} +ok +\d+\.\d\d GB/s on (cpu|cuda)$", result.stdout, re.MULTILINE)
    assert re.search(
        r"^absent +unavailable +libfast is missing: pip install libfast$", result.stdout, re.MULTILINE
    )


def test_backends_that_crash_hang_or_corrupt_are_reported_and_the_rest_are_tried(tmp_path):
    plugins = ["Crashes", "Hangs", "Stale", "Noisy"]
    chosen = [f"--backend={name.lower()}" for name in plugins]
    result = doctor(tmp_path, plugins, "--json", "--timeout=3", *chosen)
    crashes, hangs, stale, noisy = json.loads(result.stdout)["backends"]
    assert [crashes["status"], hangs["status"], stale["status"]] == ["failed"] * 3
    assert re.search("the receiver .* SIGSEGV", crashes["reason"])
    assert "within 3 s" in hangs["reason"]
    assert "differ" in stale["reason"]
    assert (noisy["backend"], noisy["status"], noisy["reason"]) == ("noisy", "ok", None)
    assert noisy["gigabytes_per_second"] > 0
    assert result.returncode == 1
    assert [psutil.pid_exists(int(pid)) for pid in (tmp_path / "hung").read_text().split()] == [False] * 2
