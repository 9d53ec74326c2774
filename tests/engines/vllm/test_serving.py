"""The pause, the prefix cache, and servers and trainers that fail."""

import signal

import torch

from rl_bridge.blocking import Publisher
from rl_bridge.vllm import Replicas
from rl_bridge.vllm._server import Server
from tests.engines.vllm.rig import build, checkpoint, llama


def test_a_version_is_fetched_before_the_pause_and_resets_the_prefix_cache(tmp_path, serve, url, monkeypatch):
    config = llama()
    server = serve(checkpoint(tmp_path, config, 0)).ready()
    replicas, call, at_pause = Replicas(server.url), Server.call, []

    def watch(self, route, *args):
        if route.startswith("/pause"):
            at_pause.append(server.fetched())
        return call(self, route, *args)

    monkeypatch.setattr(Server, "call", watch)
    assert [server.cached_tokens(), server.cached_tokens()] == [0, 96]
    with Publisher(url, dtype=torch.bfloat16, backend="tcp", delta=False) as publisher:
        for version in 1, 2, 3:
            update = publisher.publish(build(config, version), version)
            assert replicas.push(update).delivered == [server.url]
            assert [server.cached_tokens(), server.cached_tokens()] == [0, 96]
            if version > 1:  # vLLM makes its plan in the first pause
                assert at_pause[-1] == server.fetched() > at_pause[-2]
        assert update.wait(30).delivered == [server.url]

        assert replicas.push(update).delivered == [server.url]  # it has that version already
        assert (len(at_pause), server.cached_tokens()) == (3, 96)

        publisher.publish(build(config, 4), 4)  # fetched in the background, and never pushed
        assert server.differences(checkpoint(tmp_path, config, 3)) == []

        server.call("/pause?mode=keep&clear_cache=false", {})
        assert replicas.push(publisher.publish(build(config, 5), 5)).delivered == [server.url]
        assert server.paused
        server.call("/resume", {})
        assert server.cached_tokens() == 0
        assert server.differences(checkpoint(tmp_path, config, 5)) == []


def test_replicas_and_trainers_that_die_freeze_and_restart(tmp_path, serve, train):
    config = llama()
    start = checkpoint(tmp_path, config, 0)
    steady, victim = serve(start), serve(start)
    trainer, both = train(config, steady, victim), sorted([steady.ready().url, victim.ready().url])
    assert trainer.push(1, 1).delivered == both

    victim.kill()
    report = trainer.push(2, 2)
    assert (report.delivered, list(report.dropped)) == ([steady.url], [victim.url])
    assert steady.differences(checkpoint(tmp_path, config, 2)) == []

    victim = serve(start, port=victim.port).ready()
    assert trainer.push().delivered == both
    assert (victim.version, victim.differences(checkpoint(tmp_path, config, 2))) == ("2", [])

    victim.signal(signal.SIGSTOP)
    report = trainer.push(3, 3)
    assert (report.delivered, list(report.dropped)) == ([steady.url], [victim.url])
    assert "timeout has passed" not in report.dropped[victim.url]
    victim.signal(signal.SIGCONT)
    assert trainer.push(4, 4).delivered == both
    assert victim.differences(checkpoint(tmp_path, config, 4)) == []

    trainer.kill()  # its successor resumes from an older checkpoint
    assert train(config, steady, victim).push(2, 5).delivered == both
    for server in steady, victim:
        assert (server.version, server.differences(checkpoint(tmp_path, config, 5))) == ("2", [])


def test_a_failed_update_leaves_the_server_paused_until_one_succeeds(tmp_path, serve, url):
    config = llama()
    server = serve(checkpoint(tmp_path, config, 0), tp=3).ready()
    weights = build(config, 1).state_dict() | {"v_head.weight": torch.ones(1, 4)}
    # Two pipeline stages: rank 0 does not know all the names.
    stages = [{name: w for name, w in weights.items() if ("layers.1." in name) == bool(r)} for r in range(2)]
    with Publisher(url, rank=0, world_size=2) as first, Publisher(url, rank=1, world_size=2) as second:
        second.publish(stages[1], 1)
        update = first.publish(stages[0], 1)
        for skip, culprit in ([], "v_head"), (["v_head.*", "model.norm.*"], "model.norm.weight"):
            assert culprit in Replicas(server.url, skip=skip).push(update).dropped[server.url]
            assert (server.paused, server.version) == (True, "default")

        assert Replicas(server.url, skip="v_head.*").push(update).dropped == {}
        assert (server.paused, server.version) == (False, "1")
        assert server.differences(checkpoint(tmp_path, config, 1)) == []


def test_a_server_with_another_backend_is_told_apart_and_left_alone(tmp_path, serve, url):
    server = serve(checkpoint(tmp_path, llama(), 0), backend="nccl").ready()
    with Publisher(url) as publisher:
        report = Replicas(server.url).push(publisher.publish(build(llama(), 1), 1))
    assert "--weight-transfer-config" in report.dropped[server.url]
    assert not server.paused
