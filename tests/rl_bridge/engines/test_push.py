"""The push that both engines share, against toy servers. The real engines are in tests/engines."""

import contextlib
import json
import socket
import threading

import pytest
import torch

from rl_bridge._engines import LOOK
from rl_bridge.blocking import Publisher
from rl_bridge.vllm import PushFailed, Replicas
from tests.etcd import free_ports
from tests.procs import times_out_saying, until
from tests.rl_bridge.engines.toy_engine import Toy, ToyModel, ToyServer, checkpoint
from tests.rl_bridge.tools.inspect.commands import verify_briefly
from transport import BackendUnavailable
from transport._runtime import inject

A, B = checkpoint(1), checkpoint(2)


@pytest.fixture
def serve(url):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(ToyServer(*args, **options))


@pytest.fixture
def publisher(url, serve):
    with Publisher(url, linger=0, delta=False) as publisher:
        yield publisher


def fetched(server):
    return [json.loads(answer)["bytes_fetched"] for answer in server.ask(LOOK)]


@pytest.mark.parametrize("in_place", [True, False])
def test_each_rank_fetches_its_slices_before_the_pause(serve, publisher, in_place):
    server, at_pause = serve(lambda rank: [ToyModel(Toy(rank), in_place)]), []
    replicas = Replicas(server.url)
    for version, weights in enumerate([A, B, A], 1):
        with inject("replica.pausing", lambda _: at_pause.append(fetched(server))):
            update = publisher.publish(weights, version)
            assert replicas.push(update).delivered == [server.url]
        assert server.holds(weights)
        assert at_pause[-1] == fetched(server) == [version * 4 * (2 * rows * 4 + 44) for rows in (6, 4)]
        assert (server.version, server.paused) == (version, False)
    assert update.wait(30).delivered == [server.url]
    assert server.engines[0].all[0].loaded == (["norm.weight"] if in_place else list(A))

    replicas.push(update)
    assert server.pauses == 3
    server.paused = True
    replicas.push(publisher.publish(B, 4))
    assert server.holds(B)
    assert server.paused


@pytest.mark.parametrize(
    ("tied", "weights", "culprit"),
    [
        (False, checkpoint(1, o=None), "engine's 'o'"),
        (False, checkpoint(1, k=None), "part of 'qk'"),
        (False, checkpoint(1, q=torch.ones(8, 5)), "stops at 'q.weight'"),
        (True, A, "ties 'lm_head.weight'"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_write(serve, publisher, tied, weights, culprit):
    server = serve(lambda rank: [ToyModel(Toy(rank, tied))])
    replicas = Replicas(server.url)
    with pytest.raises(PushFailed, match=f"no server has taken version 1.*{culprit}") as caught:
        replicas.push(publisher.publish(weights, 1))
    assert (caught.value.serving, caught.value.paused) == ([], [server.url])
    assert server.paused
    assert server.holds({})

    mended = checkpoint(2, lm_head=B["embed_tokens.weight"].clone())
    assert replicas.push(publisher.publish(mended, 2)).dropped == {}
    assert server.holds(mended)
    assert not server.paused


def test_a_tied_trainer_a_frozen_parameter_and_a_skipped_one(serve, publisher):
    server, weights = serve(), checkpoint(1, o=None)
    weights["lm_head.weight"] = weights["embed_tokens.weight"]
    replicas = Replicas(server.url, keep="o", skip="q")
    replicas.push(publisher.publish(weights | {"q": torch.ones(3)}, 1))
    assert server.holds(weights)

    server.sleep(2)
    server.wake()
    with pytest.raises(PushFailed, match="keep= leaves out 'o', but the server has no value"):
        replicas.push(publisher.publish(weights, 2))


@pytest.mark.parametrize(
    ("engine", "refusal"),
    [
        ("in place", None),
        ("layer by layer", "reloads its layer as a whole"),
        ("zeroing", "zeroes it before a reload"),
        ("discarded", "has no value for it"),
    ],
)
def test_part_of_a_fused_parameter_is_kept_only_where_it_survives(serve, publisher, engine, refusal):
    server, weights = (
        serve(lambda rank: [ToyModel(Toy(rank), engine != "layer by layer")]),
        checkpoint(1, k=None),
    )
    for worker in server.engines:
        worker.discarded = engine == "discarded"
        vars(worker.all[0].module.qk).update(fill_on_reload=engine == "zeroing", weight_loader_numel=24)
    with pytest.raises(PushFailed, match=f"'qk'.*{refusal}") if refusal else contextlib.nullcontext():
        Replicas(server.url, keep="qk").push(publisher.publish(weights, 1))
    assert server.holds({} if refusal else weights)


def test_a_server_that_fails_is_paused_and_the_next_trainer_resumes_it(serve, url):
    good, bad = serve(), serve()
    bad.engines[1].all[0].failure = MemoryError("no room")
    with Publisher(url, linger=0) as publisher:
        report = Replicas([good.url, bad.url], watch=None).push(publisher.publish(A, 7))
    assert report.delivered == [good.url]
    assert report.dropped == {bad.url: "worker 1: MemoryError: no room; it is paused"}
    assert (good.paused, bad.paused, bad.version) == (False, True, None)

    bad.engines[1].all[0].failure = None
    with Publisher(url, linger=0) as publisher:
        assert Replicas([good.url, bad.url]).push(publisher.publish(B, 1)).dropped == {}
    assert [(s.holds(B), s.paused, s.version) for s in (good, bad)] == [(True, False, 1)] * 2


@pytest.mark.parametrize(
    ("broken", "reason", "serving"),
    [
        ({"/pause": 500}, "/pause has answered 500", True),
        (dict.fromkeys(["/collective_rpc", "/is_paused", "/pause"], 404), "VLLM_SERVER_DEV_MODE=1", True),
        ({"/collective_rpc": {"results": ["{}"]}}, "do not answer as this version", False),
        ({"/collective_rpc": {}}, "results", False),
        ({"/get_world_size": {"world_size": 4}}, "only 2 of its 4 workers", False),
    ],
)
def test_the_push_raises_if_a_server_may_go_on_with_old_weights(serve, publisher, broken, reason, serving):
    good, bad = serve(), serve()
    bad.broken = broken
    with (
        pytest.raises(PushFailed, match="may still be serving")
        if serving
        else contextlib.nullcontext() as caught
    ):
        report = Replicas([good.url, bad.url]).push(publisher.publish(A, 1))
    report = caught.value.report if serving else report
    assert report.delivered == [good.url]
    assert reason in report.dropped[bad.url]
    assert bad.paused != serving


def test_dead_and_silent_servers_are_only_reported(serve, url):
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{port.getsockname()[1]}" for port in (closed, silent)]
        with Publisher(url, lease=1, linger=0) as publisher:
            report = Replicas([*urls, (good := serve()).url]).push(publisher.publish(A, 1))
    assert report.delivered == [good.url]
    assert "refused" in report.dropped[urls[0]]
    assert "timed out" in report.dropped[urls[1]]


def test_a_restarted_server_is_paused_and_caught_up_between_pushes(serve, publisher):
    with ToyServer(port=free_ports(1)[0]) as server:
        replicas = Replicas(server.url, watch=0.02)
        replicas.push(publisher.publish(A, 1))
        token = replicas.confirm()
        assert replicas.confirm() == token
    times_out_saying("refused", replicas.confirm)
    at_pause = []
    with inject("replica.pausing", lambda _: at_pause.append(fetched(server))):
        server = serve(port=server.port)
        until(lambda: server.version == 1 and not server.paused)
    assert server.holds(A)
    assert at_pause == [[0, 0]]
    assert replicas.confirm() != token


def test_a_server_that_keeps_failing_is_paused_again_at_the_next_check(serve, publisher):
    server, tries = serve(), []
    server.engines[0].all[0].failure = MemoryError()
    with inject("replica.paused", tries.append):
        with pytest.raises(PushFailed):
            Replicas(server.url, watch=0.01).push(publisher.publish(A, 1))
        while len(tries) < 12:  # by then, the wait between tries at a paused server is 20 s
            server.paused = False
            until(lambda: server.paused, 10)


def test_discarded_weights_are_written_again_and_never_while_asleep(serve, publisher):
    server = serve()
    replicas = Replicas(server.url, watch=0.02)
    replicas.push(update := publisher.publish(A, 1))
    server.sleep(2)
    with pytest.raises(PushFailed, match="its weights are asleep"):
        replicas.push(update)
    assert server.engines[1].all[0].module.embed_tokens.isnan().all()

    with inject("replica.paused", lambda _: server.sleep(1)):
        server.wake("weights")  # from now on the watcher may be the one that pauses it
        with pytest.raises(PushFailed, match="are asleep"):
            replicas.push(update)
    assert server.engines[1].all[0].module.embed_tokens.isnan().all()

    server.wake("weights")
    replicas.push(update)
    assert server.holds(A)
    assert server.paused

    server.sleep(2)
    server.wake()
    until(lambda: server.holds(A) and not server.paused)


def test_a_later_push_ends_an_earlier_watch_and_close_ends_its_own(serve, publisher):
    server, states = serve(), []
    Replicas(server.url, watch=0.005).push(publisher.publish(A, 1))

    def look(_):
        states.append(server.paused)

    with inject("replica.paused", look), Replicas(server.url, skip="x", watch=0.005) as replicas:
        replicas.push(publisher.publish(B | {"x": torch.ones(1)}, 2))
    server.sleep(2)
    server.wake()
    threading.Event().wait(0.2)
    assert (states, server.pauses, server.holds(B)) == ([True], 2, False)


def test_a_draft_takes_its_own_names_and_shares_the_rest(serve, publisher):
    def make(rank):
        main, draft = Toy(rank), Toy(rank)
        draft.embed_tokens = main.embed_tokens
        return [ToyModel(main), ToyModel(draft)]

    server = serve(make)
    replicas, draft = Replicas(server.url), server.engines[1].all[1].module
    replicas.push(publisher.publish(A, 1))
    assert draft.o.eq(1).all()
    own = {f"draft.{name}": tensor for name, tensor in checkpoint(3, embed_tokens=None).items()}
    replicas.push(publisher.publish(B | own, 2))
    assert server.holds(B)
    assert torch.equal(draft.o, own["draft.o.weight"].t()[4:])


def test_a_backend_that_needs_both_ends_in_a_call_is_refused_at_once(serve, url):
    with pytest.raises(BackendUnavailable, match="the workers' backend 'nccl'"):
        Replicas("http://127.0.0.1:8000", subscriber={"backend": "nccl"})
    server = serve()
    with Publisher(url, backend="nccl") as publisher, pytest.raises(BackendUnavailable, match="publisher's"):
        Replicas(server.url).push(publisher.publish(A, 1))
    assert server.pauses == 0


@pytest.mark.parametrize("in_place", [True, False])
def test_verify_reads_the_parameters_unless_they_are_asleep_or_repacked(serve, publisher, url, in_place):
    def verdicts():
        return [(rank["verdict"], rank["differs"] or rank["reason"]) for rank in verify_briefly(url)["ranks"]]

    def make(rank):
        return [ToyModel(Toy(rank), in_place)]

    with ToyServer(make) as server:
        Replicas(server.url, watch=None).push(update := publisher.publish(A, 1))
        server.engines[1].all[0].module.qk[5, 0] += 1
        assert verdicts() == [("ok", None), ("differs", ["k.weight"])]
        server.sleep(1)
        assert verdicts() == [("unverified", "its weights are asleep")] * 2

    server = serve(make)
    server.engines[0].all[0].repack = lambda module: module.o.copy_(module.o.flip(0))
    Replicas(server.url).push(update)
    reason = "the engine repacks 'o.weight' after loading, so it cannot be compared"
    assert verdicts() == [("unverified", reason), ("ok", None)]
