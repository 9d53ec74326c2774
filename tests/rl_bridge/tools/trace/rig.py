"""A job of real processes that leave dumps, and the verdict on it from every angle."""

import json
import random
import sys
import time

import psutil
from msgspec.structs import replace
from typer.testing import CliRunner

from resilience._membership import read_dump
from rl_bridge._tools.cli import app
from rl_bridge._tools.trace import evidence, verdict
from tests.procs import until
from tests.rl_bridge.actors import Cluster
from transport._runtime.recorder import format

LONG = 60  # a lease that no load on the machine runs out


def trace(*arguments):
    result = CliRunner().invoke(app, ["trace", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def refusal(*arguments):
    result = CliRunner().invoke(app, ["trace", *map(str, arguments)], catch_exceptions=False)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.output
    return result.stderr


def closed(directory, count):
    """Wait for so many last dumps. Leaving waits only a second for the disk."""

    def dumps():
        return [read_dump(path.read_bytes()) for path in directory.glob(f"*{format.SUFFIX}")]

    until(lambda: sum(dump.header.closed for dump in dumps()) == count)


def named(found):
    return sorted(((c["group"], c["rank"]) for c in found["culprits"]), key=str)


def judged(files):
    """The verdict on some dumps, without the wait for newer ones."""
    found = evidence.Evidence()
    for name, data in files.items():
        found.add(name, data)
    result = verdict.verdict(found, *verdict.cases(found))
    print("\n".join(verdict.lines(result)), file=sys.stderr)
    return sorted(((c.group, c.rank) for c in result.culprits), key=str)


def on_another_host(data, rng):
    """The same dump, had its host booted at another time and been hours off."""
    dump, boot = read_dump(data), rng.uniform(0, 1e7)
    header = dump.header
    header = replace(
        header, host=f"host-{rng.random()}", now=header.now + boot, wall=header.wall + rng.uniform(-1e4, 1e4)
    )
    events = [replace(e, start=e.start + boot, end=e.end and e.end + boot) for e in dump.events]
    return format.encode(header, events[::-1])


class Job(Cluster):
    def __init__(self, url, spawn, directory):
        self.directory, self.children = directory, []

        def start(function, *args):
            self.children.append(spawn(function, *args, env={"RL_BRIDGE_TRACE_DIR": str(directory)}))
            return self.children[-1]

        super().__init__(url, start)

    def files(self):
        return {path.name: path.read_bytes() for path in self.directory.glob(f"*{format.SUFFIX}")}

    def kill(self):
        """One after another, as a launcher does, so that each death has witnesses."""
        for child in self.children:
            child.kill()

    def settle(self):
        """On a busy machine a dump may be later than the command waits for."""
        now = time.monotonic()

        def current(header):
            try:
                still = psutil.Process(header.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
            except psutil.NoSuchProcess:
                return True
            return still or header.closed or header.now > now

        until(lambda: all(current(read_dump(data).header) for data in self.files().values()))

    def expect(self, culprits, *words, needed=()):
        """The same verdict from the URL, from the directory, and after the job was killed.

        Without the dumps that `needed` names there may be no verdict, or one with no rank, but never a wrong one.
        """
        for source in self.url, self.directory:
            if source is self.directory:
                self.settle()
            found = trace(source, "--json", "--timeout", 30)
            assert named(found) == culprits, found
            for culprit in found["culprits"]:
                assert all(word in culprit["reason"] for word in words), found
        self.kill()
        self.expect_afterwards(culprits, needed)
        return found

    def expect_afterwards(self, culprits, needed=()):
        files, rng = self.files(), random.Random(0)
        assert judged(files) == culprits
        assert judged({name: on_another_host(data, rng) for name, data in files.items()}) == culprits
        for name, data in files.items():
            middle = len(data) // 2
            for damaged in b"", data[:middle], data[:-40], data[:middle] + b"7" + data[middle:]:
                found = judged(files | {name: damaged})
                vague = found in ([], [(group, None) for group, _ in culprits])
                assert found == culprits or (name.startswith(needed) and vague), (name, damaged, found)
