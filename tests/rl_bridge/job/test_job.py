"""`Job`, and the `coordinator` and `exclude` commands."""

import contextlib
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import torch
from typer.testing import CliRunner

import rl_bridge
from rl_bridge import Dropped, LayoutError, blocking
from rl_bridge._tools.cli import app, main
from tests.etcd import free_ports
from tests.procs import times_out_saying, until
from transport import AuthError, Closed


@pytest.fixture
def url(store_url):
    return store_url


def weights(view=None):
    return {"w": torch.zeros(4)}


def subscriber(url, group, rank=0, world_size=1, **options):
    options = {"group": group, "rank": rank, "world_size": world_size, "linger": 0} | options
    return blocking.Subscriber(url, weights, **options)


def seats(job):
    return [(m.group, m.rank, m.world_size, m.state) for m in job.members()]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_the_life_of_a_job_as_a_stream(url, anyio_backend):
    async with rl_bridge.Job(url) as job:
        assert await job.members() == []
        changes = job.watch()

        async def expect(*wanted):
            with anyio.fail_after(10):
                got = [await anext(changes) for _ in wanted]
            assert [(change.kind, change.group) for change in got] == list(wanted)
            return got

        async with rl_bridge.Publisher(url, linger=0, domain="rack") as publisher:
            await expect(("joined", None), ("regrouped", None))
            async with rl_bridge.Subscriber(url, weights(), group="g") as generator:
                joined, formed = await expect(("joined", "g"), ("regrouped", "g"))
                assert (joined.reason, formed.epoch) == ("rank 0 of group 'g' has joined", 0)
                update = await publisher.publish({"w": torch.ones(4)}, 7)
                await generator.sync(timeout=10)
                await update.wait(10)
                assert [(m.group, m.state, m.version, m.domain) for m in await job.members()] == [
                    (None, "active", 7, "rack"),
                    ("g", "active", 7, None),
                ]
                with anyio.move_on_after(0.01):
                    await anext(changes)  # a wait that is given up loses nothing
            (left,) = await expect(("left", "g"))
            assert left.member.id == joined.member.id
            await job.exclude(None, reason="bad loss")
            (dropped,) = await expect(("dropped", None))
            assert dropped.reason == "trainer rank 0 was excluded: bad loss"
    assert [change async for change in changes] == []
    with pytest.raises(Closed):
        await job.members()


def test_excluding_uses_the_present_numbering(url):
    with contextlib.ExitStack() as stack:
        job = stack.enter_context(blocking.Job(url))
        ranks = [stack.enter_context(subscriber(url, "g", rank, 3)) for rank in range(2)]
        assert seats(job) == [("g", 0, 3, "waiting"), ("g", 1, 3, "waiting")]
        ranks.append(stack.enter_context(subscriber(url, "g", 2, 3)))
        ids = [member.id for member in job.members()]
        for index in 0, 1:
            assert [member.id for member in job.exclude("g", 0, reason="slow")] == [ids[index]]
            with pytest.raises(Dropped, match="was excluded: slow"):
                ranks[index].sync(timeout=10)
            left = 2 - index
            until(lambda left=left: seats(job) == [("g", rank, left, "active") for rank in range(left)])
        with pytest.raises(LookupError, match=r"no rank 2; its ranks are \[0\]"):
            job.exclude("g", 2)
        with pytest.raises(LookupError, match=r"the groups are \['g'\]"):
            job.exclude("h")
        for arguments, error in (("",), ValueError), (("g", "0"), TypeError), (("g", -1), ValueError):
            with pytest.raises(error):
                job.exclude(*arguments)
        assert [member.id for member in job.members()] == ids[2:]


def test_a_refused_duplicate_is_no_change_and_closing_ends_a_watch(url):
    seen = []
    with subscriber(url, "g"), blocking.Job(url) as job:
        reader = threading.Thread(target=seen.extend, args=[job.watch()])
        reader.start()
        with pytest.raises(LayoutError, match="duplicate"), subscriber(url, "g"):
            pass
        with subscriber(url, "g", None):
            assert seats(job) == [("g", 0, 1, "active"), ("g", None, 1, "spare")]
            until(lambda: seen)
        until(lambda: len(seen) > 1)
    reader.join(10)
    assert not reader.is_alive()
    assert [(change.kind, change.member.rank) for change in seen] == [("joined", None), ("left", None)]


def member(parent, url, lease):
    with subscriber(url, "g", lease=lease):
        parent.send("ready")
        parent.recv()


def test_a_restarted_coordinator_that_is_still_empty_is_no_change(spawn):
    url, seen = f"tcp://127.0.0.1:{free_ports(1)[0]}", []
    with contextlib.ExitStack() as first:
        first.enter_context(blocking.Coordinator(url))
        (child := spawn(member, url, 5)).recv()
        with blocking.Job(url, timeout=30) as job, ThreadPoolExecutor() as pool:
            before = job.members()
            threading.Thread(target=seen.extend, args=[job.watch()], daemon=True).start()
            child.freeze()  # so that the job is back first
            first.close()
            with blocking.Coordinator(url):
                members = pool.submit(job.members)
                with pytest.raises(TimeoutError):
                    members.result(0.5)
                child.thaw()
                assert members.result() == before
                assert seen == []


def test_a_job_that_cannot_be_reached():
    url = f"tcp://127.0.0.1:{free_ports(1)[0]}"
    times_out_saying("nothing listens", lambda timeout: blocking.Job(url, timeout=timeout).__enter__())
    with blocking.Coordinator(token="one") as coordinator, pytest.raises(AuthError):
        blocking.Job(coordinator.url, token="other").__enter__()


def command(parent, output, *arguments):
    sys.argv = ["rl-bridge", *arguments]
    with open(output, "w") as sys.stdout:  # a file is block-buffered, like a pipe
        sys.stderr = sys.stdout
        main()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_coordinator_command(spawn, tmp_path, stop):
    (output := tmp_path / "output").touch()
    child = spawn(command, output, "coordinator")
    url = until(output.read_text).removesuffix("\n")
    with subscriber(url, "g"), blocking.Job(url) as job:
        assert seats(job) == [("g", 0, 1, "active")]
        os.kill(child.pid, stop)
        assert child.join(10) == 0
    assert output.read_text() == f"{url}\n"


def test_the_coordinator_command_fails_in_one_line(spawn, tmp_path):
    with blocking.Coordinator() as taken:
        for address, message in (taken.url, "cannot listen"), ("nonsense", "host:port"):
            assert spawn(command, tmp_path / "output", "coordinator", address).join(20) == 1
            (line,) = (tmp_path / "output").read_text().splitlines()
            assert line.startswith("error: ")
            assert message in line


def test_the_exclude_command(url):
    def exclude(*arguments):
        result = CliRunner().invoke(app, ["exclude", *arguments])
        return result.exit_code, result.output.splitlines()

    with subscriber(url, "g") as generator, blocking.Publisher(url, linger=0), blocking.Job(url) as job:
        for arguments, message in [
            ((url,), "either --group"),
            ((url, "--group", "g", "--trainer"), "either --group"),
            ((url, "--group", "h"), "no live member"),
            ((url, "--group", "g", "--rank", "4"), "no rank 4"),
            ((url, "--group", "g", "--rank", "-1"), "at least 0"),
            (("nonsense", "--trainer"), "tcp://host:port"),
            ((f"tcp://127.0.0.1:{free_ports(1)[0]}", "--trainer", "--timeout", "0.05"), "cannot reach"),
        ]:
            status, (line,) = exclude(*arguments)
            assert status != 0
            assert line.startswith("error: ")
            assert message in line
        trainer, rank = job.members()
        printed = [f"excluded rank 0 of group 'g' at {rank.address}"]
        assert exclude(url, "--group", "g", "--rank", "0", "--reason", "ECC errors") == (0, printed)
        with pytest.raises(Dropped, match="ECC errors"):
            generator.sync(timeout=10)
        assert exclude(url, "--trainer") == (0, [f"excluded rank 0 of the trainer at {trainer.address}"])
        assert job.members() == []


def test_a_job_whose_processes_are_all_dead_has_no_members(etcd, spawn):
    url = etcd.url("dead")
    (child := spawn(member, url, 1)).recv()
    child.kill()

    def members():
        with blocking.Job(url) as job:  # each look is too short to see a lease out by itself
            return job.members()

    until(lambda: members() == [], 15)
