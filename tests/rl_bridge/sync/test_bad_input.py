"""Each mistake gets an error that names it, before any weight is written, and others are still served."""

import errno
import os
import re
import socket

import pytest
import torch

import transport
from resilience import LayoutError
from rl_bridge import Shard, blocking
from rl_bridge.blocking import Coordinator, Publisher, Subscriber
from tests.procs import times_out_saying


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"layer.wieght": torch.zeros(4, 2)}, r"'layer.wieght'.*nearest names.*'layer.weight'"),
        ({"layer.weight": torch.zeros(2, 4)}, r"'layer.weight'.*shape \(4, 2\).*shape \(2, 4\)"),
        ({"layer.weight": torch.zeros(4, 2, dtype=torch.int32)}, r"'layer.weight'.*bfloat16.*int32"),
        (
            {"layer.weight": torch.zeros(4, 2)},
            r"'layer.weight' is narrowed from float32 to bfloat16.*wider float32",
        ),
        ({"layer.weight": torch.zeros(4, 2).half()}, r"'layer.weight' is narrowed.*wider float16"),
        ({"steps": torch.zeros(1, dtype=torch.int16)}, r"'steps'.*int64.*int16"),
        ({"half": torch.zeros(4).bfloat16()}, r"'half' leave a gap: nobody holds \[2:4\]"),
        ({"nothing": torch.zeros(0)}, "no trainer rank publishes 'nothing'"),
    ],
)
def test_a_destination_that_does_not_fit_fails_on_every_rank_and_spares_other_groups(url, wanted, message):
    source = {
        "layer.weight": torch.ones(4, 2),
        "steps": torch.tensor([1]),
        "half": Shard(torch.ones(2), (4,), (0,)),
    }
    first, second, healthy = ({"steps": torch.tensor([0])} for _ in range(3))
    second |= wanted
    with (
        Subscriber(url, first, group="bad", rank=0, world_size=2) as bad0,
        Subscriber(url, second, group="bad", rank=1, world_size=2) as bad1,
        Subscriber(url, healthy, group="good") as good,
        Publisher(url, dtype=torch.bfloat16) as publisher,
    ):
        update = publisher.publish(source, version=1)
        for subscriber in bad0, bad1:
            with pytest.raises(LayoutError, match=message):
                subscriber.sync(timeout=10)
            assert subscriber.version is None
        assert good.sync(timeout=10) == 1
        report = update.wait(10)
    assert not any(tensor.any() for tensor in [*first.values(), *second.values()])
    assert healthy["steps"] == 1
    assert report.delivered == ["good"]
    assert next(iter(wanted)) in report.dropped["bad"]


def test_trainer_ranks_that_disagree_on_a_shape_are_named_and_the_next_version_works(url):
    w = torch.zeros(4)
    with (
        Subscriber(url, {"w": w}) as subscriber,
        Publisher(url, rank=0, world_size=2) as first,
        Publisher(url, rank=1, world_size=2) as second,
    ):
        first.publish({"w": Shard(torch.ones(2), (4,), (0,))}, version=1)
        second.publish({"w": Shard(torch.ones(2), (5,), (2,))}, version=1)
        with pytest.raises(LayoutError, match=r"disagree on 'w'.*trainer rank \d.*trainer rank \d"):
            subscriber.sync(timeout=10)
        assert not w.any()
        first.publish({"w": Shard(torch.ones(2), (4,), (0,))}, version=2)
        second.publish({"w": Shard(torch.ones(2), (4,), (2,))}, version=2)
        assert subscriber.sync(timeout=10) == 2
    assert w.all()


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ({"rank": 0, "world_size": 2}, "rank 0.* is a duplicate"),
        ({"rank": 1, "world_size": 3}, "world_size=3.*world_size=2"),
    ],
)
@pytest.mark.parametrize("role", ["trainer", "generator"])
def test_a_clashing_rank_is_refused_and_the_right_one_still_joins(url, role, late, message):
    def member(**place):
        return (
            Publisher(url, **place)
            if role == "trainer"
            else Subscriber(url, {"w": torch.zeros(1)}, group="g", **place)
        )

    with member(rank=0, world_size=2), blocking.Job(url) as job:
        with pytest.raises(LayoutError, match=message), member(**late):
            pass
        with member(rank=1, world_size=2):
            assert [(m.rank, m.state) for m in job.members()] == [(0, "active"), (1, "active")]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda u, w: Publisher(u, rank=2, world_size=2), LayoutError, "rank=2"),
        (lambda u, w: Publisher(u, rank="0"), TypeError, "rank must be a whole number"),
        (lambda u, w: Publisher(u, dtype=torch.int8), TypeError, "floating-point"),
        (lambda u, w: Publisher(u, max_snapshots=1), ValueError, "max_snapshots"),
        (lambda u, w: Publisher(u, lease=0), ValueError, "lease"),
        (lambda u, w: Publisher(u, backend="pigeon"), transport.BackendUnavailable, "pigeon"),
        (lambda u, w: Publisher("localhost"), ValueError, "URL"),
        (lambda u, w: Subscriber(u, w, rank=0, world_size=2), LayoutError, "group="),
        (lambda u, w: Subscriber(u, w, group="g", rank=None), LayoutError, "function"),
        (lambda u, w: Subscriber(u, w, group=""), ValueError, "group"),
        (lambda u, w: Subscriber(u, {"w": w["w"].expand(2, 4)}), LayoutError, "'w' share memory"),
        (lambda u, w: Subscriber(u, {"a": w["w"][:3], "b": w["w"][2:]}), LayoutError, "'a' and 'b' overlap"),
        (
            lambda u, w: Subscriber(
                u, dict(zip("ab", torch.ones(4, 6).unfold(1, 4, 2).unbind(1), strict=True))
            ),
            LayoutError,
            "'a' and 'b' overlap",
        ),
        (lambda u, w: Shard(w["w"], (5,), (2,)), LayoutError, "does not lie inside"),
        (lambda u, w: Publisher(u).publish(w, version=1), RuntimeError, "enter the publisher first"),
    ],
)
def test_wrong_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make("tcp://127.0.0.1:1", {"w": torch.zeros(4)})


def test_a_refused_publish_loses_nothing(url):
    w, ones = torch.zeros(4), torch.ones(4)
    with Subscriber(url, {"w": w}) as subscriber, Publisher(url) as publisher:
        publisher.publish({"w": ones}, version=5)
        for version in 5, 4:
            with pytest.raises(ValueError, match=f"must rise.*{version} follows 5"):
                publisher.publish({"w": ones * 2}, version=version)
        with pytest.raises(LayoutError, match="shards of 'w' overlap"):
            publisher.publish({"w": [Shard(ones[:3], (4,), (0,)), Shard(ones[:2], (4,), (2,))]}, version=6)
        with pytest.raises(TypeError, match="version"):
            publisher.publish({"w": ones}, version=6.0)
        assert subscriber.sync(timeout=10) == 5
    assert w.tolist() == [1] * 4
    with pytest.raises(transport.Closed):
        publisher.publish({"w": ones}, version=7)


def test_a_destination_that_changed_shape_is_an_error_in_the_trainers_report_too(url):
    weights = {"w": torch.zeros(4)}
    with Subscriber(url, weights, group="g") as subscriber, Publisher(url) as publisher:
        weights["w"] = torch.zeros(5)
        update = publisher.publish({"w": torch.ones(4)}, version=1)
        with pytest.raises(LayoutError, match=r"has changed.*'w'"):
            subscriber.sync(timeout=10)
        assert "has changed" in update.wait(10).dropped["g"]


def test_backends_that_have_nothing_in_common_are_not_replaced(url):
    with (
        Subscriber(url, {"w": torch.zeros(1)}, backend="shm") as subscriber,
        Publisher(url, backend="tcp") as publisher,
    ):
        publisher.publish({"w": torch.ones(1)}, version=1)
        with pytest.raises(transport.BackendUnavailable, match="no backend in common"):
            subscriber.sync(timeout=10)


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOSPC])
def test_where_shared_memory_is_refused_auto_falls_back_and_says_why(url, monkeypatch, caplog, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "memfd_create", refuse)
    caplog.set_level("INFO", "transport")
    with Subscriber(url, {"w": torch.zeros(3)}) as subscriber, Publisher(url) as publisher:
        publisher.publish({"w": torch.ones(3)}, version=1)
        subscriber.sync(timeout=10)
        assert [peer.backend for peer in subscriber.statistics().peers] == ["tcp"]
    assert subscriber.weights["w"].all()
    assert re.search(f"passed over shm.*{os.strerror(code)}", caplog.text)


def test_a_wrong_token_and_garbage_are_refused_while_members_are_served():
    w = torch.zeros(2)
    with (
        Coordinator(token="right") as coordinator,
        Subscriber(coordinator.url, {"w": w}, token="right") as subscriber,
        Publisher(coordinator.url, token="right") as publisher,
        blocking.Job(coordinator.url, token="right") as job,
    ):
        for token in "wrong", None:
            with pytest.raises(transport.AuthError, match="token"), Publisher(coordinator.url, token=token):
                pass
        for address in [
            coordinator.url.removeprefix("tcp://"),
            *(member.address for member in job.members()),
        ]:
            host, port = address.split(":")
            with socket.create_connection((host, port), timeout=5) as sock:
                sock.sendall(b"\x80")  # how a pickle starts
                assert sock.recv(100) == b""
        publisher.publish({"w": torch.ones(2)}, version=1)
        assert subscriber.sync(timeout=10) == 1
    assert w.all()


def test_no_other_address_than_loopback_is_bound_without_a_token(url):
    with pytest.raises(transport.AuthError, match="token"), Coordinator("0.0.0.0:0"):
        pass
    with pytest.raises(transport.AuthError, match="token"), Publisher(url, address="0.0.0.0:0"):
        pass


def test_a_coordinator_that_is_not_there_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        times_out_saying(
            "coordinator at 127.*nothing listens",
            lambda timeout: Publisher(url, join_timeout=timeout).__enter__(),
        )
