"""`rl-bridge doctor`, run as a user runs it, with third-party backends that are installed as entry points."""

import json
import os
import re
import subprocess
import sys

import psutil

from tests import ROOT

PLUGINS = """
import os, signal, time
from transport import BackendUnavailable
from transport.backends import _tcp

class Tcp(_tcp.Tcp):
    rank = None

class Plain(Tcp):
    inline_bytes = 0  # so that every payload goes through recv

class Noisy(Tcp):
    def open(self, setup):
        os.write(1, b"a library's log line\\n")
        super().open(setup)

class Absent(Tcp):
    def open(self, setup):
        raise BackendUnavailable("libfast is missing: pip install libfast")

class Crashes(Plain):
    def recv(self, payload):
        os.kill(os.getpid(), signal.SIGSEGV)

class Hangs(Tcp):
    def open(self, setup):
        with open(os.environ["HUNG"], "a") as file:
            print(os.getpid(), file=file)
        time.sleep(600)

class Stale(Plain):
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


DOCTOR = [sys.executable, "-c", "from rl_bridge._tools.cli import main; main()", "doctor", "--megabytes=2"]


def install(folder, plugins):
    (folder / "plugins.py").write_text(PLUGINS)
    info = folder / "plugins-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1\n")
    points = [f"{name.lower()} = plugins:{name}" for name in plugins]
    (info / "entry_points.txt").write_text("\n".join(["[rl_bridge.backends]", *points]))


def options(folder):
    paths = os.pathsep.join([str(folder), str(ROOT)])
    return {
        "env": os.environ | {"PYTHONPATH": paths, "HUNG": str(folder / "hung"), "COLUMNS": "200"},
        "text": True,
    }


def doctor(folder, *arguments):
    return subprocess.run([*DOCTOR, *arguments], **options(folder), capture_output=True, timeout=120)


def test_it_gives_each_backend_a_rate_or_a_remedy(tmp_path):
    install(tmp_path, ["Absent"])
    result = doctor(tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    for name in ("nixl", "shm", "tcp", "ucx"):
        assert re.search(rf"^{name} +ok +\d+\.\d\d GB/s on (cpu|cuda)$", result.stdout, re.MULTILINE)
    assert re.search(
        r"^absent +unavailable +libfast is missing: pip install libfast$", result.stdout, re.MULTILINE
    )


def test_backends_that_crash_hang_or_corrupt_are_reported_and_the_rest_are_tried(tmp_path):
    plugins = ["Crashes", "Hangs", "Stale", "Noisy"]
    chosen = [f"--backend={name.lower()}" for name in plugins]
    install(tmp_path, plugins)
    result = doctor(tmp_path, "--json", "--timeout=3", *chosen)
    crashes, hangs, stale, noisy = json.loads(result.stdout)["backends"]
    assert [crashes["status"], hangs["status"], stale["status"]] == ["failed"] * 3
    assert re.search("the receiver .* SIGSEGV", crashes["reason"])
    assert "within 3 s" in hangs["reason"]
    assert "differ" in stale["reason"]
    assert (noisy["backend"], noisy["status"], noisy["reason"]) == ("noisy", "ok", None)
    assert noisy["gigabytes_per_second"] > 0
    assert result.returncode == 1
    assert [psutil.pid_exists(int(pid)) for pid in (tmp_path / "hung").read_text().split()] == [False] * 2


def test_it_tries_the_link_to_a_doctor_that_listens_and_outlives_a_crash_there(tmp_path):
    install(tmp_path, ["Crashes", "Stale"])
    with subprocess.Popen(
        [*DOCTOR, "--listen=127.0.0.1:0"], **options(tmp_path), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as far:
        try:
            address = far.stdout.readline().split()[-1]
            chosen = ["--backend=crashes", "--backend=stale", "--backend=auto"]
            near = doctor(tmp_path, f"--connect={address}", "--json", *chosen)
            errors = far.communicate(timeout=60)[1]
        finally:
            far.kill()
    crashes, stale, auto = json.loads(near.stdout)["backends"]
    assert [crashes["status"], stale["status"], auto["status"]] == ["failed", "failed", "ok"]
    assert auto["chosen"] == "shm"
    assert re.search("SIGSEGV.*differ", errors, re.DOTALL)
    assert (near.returncode, far.returncode) == (1, 1)
