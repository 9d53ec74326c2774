"""Requests in flight, the prefix cache, sleep, and servers and trainers that fail."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rl_bridge._engines import PushFailed
from rl_bridge._tools.inspect.verifying import verify
from rl_bridge.blocking import Publisher
from tests.engines.rig import LEASE, Replicas, Server, build, checkpoint, greedy, llama, own_slices
from tests.procs import until
from transport._runtime import inject

CONFIG, PROMPT, LONG = llama(), [5, 17], list(range(2, 42))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One for several tests, so each also shows that a server follows a new job to a lower version."""
    server = Server(checkpoint(tmp_path_factory.mktemp("model"), CONFIG, 0))
    try:
        yield server.ready()
    finally:
        server.kill()


@pytest.fixture
def publisher(url):
    with Publisher(url, linger=0, **LEASE) as publisher:
        yield publisher


def follows(server, seed):
    return server.generate(PROMPT, 2) == greedy(build(CONFIG, seed), PROMPT, 2)


def test_a_version_is_fetched_before_the_pause_and_no_cached_prefix_is_reused(server, publisher, url):
    replicas, at_pause = Replicas(server.url, subscriber=LEASE), []
    for version in 1, 2:
        server.cached_tokens(LONG)
        assert server.cached_tokens(LONG) >= 32
        with inject("replica.pausing", lambda _: at_pause.append((server.paused, server.fetched()))):
            replicas.push(update := publisher.publish(build(CONFIG, version), version))
        assert at_pause[-1] == (False, [version * own_slices(CONFIG, 1)[0]])
        assert server.cached_tokens(LONG) == 0
    assert server.generate(LONG, 1) == greedy(build(CONFIG, 2), LONG, 1)
    assert update.wait(30).delivered == [server.url]
    assert [(rank.group, rank.verdict, rank.versions) for rank in verify(url).ranks] == [
        (server.url, "ok", [2])
    ]
    status = subprocess.check_output([Path(sys.executable).with_name("rl-bridge"), "status", url, "--json"])
    assert (server.url, 2) in [(group["group"], group["version"]) for group in json.loads(status)["groups"]]

    server.pause()
    replicas.push(publisher.publish(build(CONFIG, 3), 3))
    assert server.paused
    server.resume()
    assert server.cached_tokens(LONG) == 0


def test_a_request_in_flight_goes_on_under_the_new_weights(server, publisher):
    replicas = Replicas(server.url, subscriber=LEASE)
    replicas.push(publisher.publish(build(CONFIG, 1), 1))
    update, count = publisher.publish(build(CONFIG, 2), 2), server.LONG_ANSWER
    with ThreadPoolExecutor() as pool:
        requests = []

        def start(_):
            requests.append(pool.submit(server.generate, PROMPT, count))
            until(server.decoding)

        with inject("replica.pausing", start):
            replicas.push(update)
        tokens, scores = requests[0].result()
    old = greedy(build(CONFIG, 1), PROMPT, count)
    cut = next(i for i in range(count) if abs(scores[i] - old[1].expected[i]) > 2e-3)
    assert cut > 0
    assert tokens[:cut] == old[0][:cut]
    assert (tokens[cut:], scores[cut:]) == greedy(build(CONFIG, 2), PROMPT + tokens[:cut], count - cut)


def test_discarded_weights_are_written_again_and_never_while_asleep(server, publisher):
    replicas = Replicas(server.url, subscriber=LEASE, watch=0.2)
    replicas.push(update := publisher.publish(build(CONFIG, 1), 1))
    server.discard()
    with pytest.raises(PushFailed, match="its weights are asleep"):
        replicas.push(update)
    server.wake("weights")
    assert replicas.push(update).delivered == [server.url]
    server.wake()
    assert follows(server, 1)

    before = server.writes()
    server.discard()
    server.wake()  # with no push after it
    until(lambda: server.writes() > before and not server.paused)
    assert follows(server, 1)


@pytest.mark.parametrize("lacking", ["model.norm.weight", "model.layers.1.self_attn.k_proj.weight"])
def test_a_missing_tensor_is_named_and_the_server_paused(server, publisher, lacking):
    replicas, weights = Replicas(server.url, subscriber=LEASE), build(CONFIG, 4).state_dict()
    named = r"engine's 'model\.norm" if "norm" in lacking else r"part of 'model\.layers\.1\.self_attn\.qkv"
    with pytest.raises(PushFailed, match=named):
        replicas.push(publisher.publish({name: w for name, w in weights.items() if name != lacking}, 1))
    assert server.paused
    replicas.push(publisher.publish(weights, 2))
    assert follows(server, 4)


def test_a_head_that_the_server_ties_must_equal_the_embedding(tmp_path, serve, publisher):
    tied = llama(tie_word_embeddings=True)
    server = serve(checkpoint(tmp_path, tied, 0), "--load-format", "dummy").ready()
    replicas = Replicas(server.url, subscriber=LEASE)
    with pytest.raises(PushFailed, match=r"ties 'lm_head\.weight'"):
        replicas.push(publisher.publish(build(CONFIG, 1), 1))
    assert server.writes() == 0
    weights = {name: tensor.clone() for name, tensor in build(tied, 2).state_dict().items()}
    replicas.push(publisher.publish(weights, 2))
    assert server.generate(PROMPT, 2) == greedy(build(tied, 2), PROMPT, 2)


def test_of_three_servers_one_is_killed_and_one_frozen_in_mid_push(tmp_path, server, serve, url):
    start = checkpoint(tmp_path, CONFIG, 0)
    killed, frozen = serve(start), serve(start)
    urls = [server.url, killed.ready().url, frozen.ready().url]

    def strike(name):
        if name == killed.url:
            killed.signal(signal.SIGKILL)
        elif name == frozen.url:
            frozen.signal(signal.SIGSTOP)

    with Publisher(url, linger=0) as publisher:
        replicas = Replicas(urls)
        assert replicas.push(publisher.publish(build(CONFIG, 1), 1)).dropped == {}
        with inject("replica.pausing", strike):
            report = replicas.push(publisher.publish(build(CONFIG, 2), 2), timeout=120)
        assert (report.delivered, set(report.dropped)) == ([server.url], {killed.url, frozen.url})
        assert "timeout=" not in report.dropped[frozen.url]
        assert follows(server, 2)

        frozen.signal(signal.SIGCONT)
        for returned in frozen, serve(start, port=killed.port).ready():
            until(lambda: returned.version == "2" and not returned.paused, 120)  # noqa: B023
            assert follows(returned, 2)
