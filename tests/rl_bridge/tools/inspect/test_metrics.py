"""`statistics()`, the Prometheus endpoint and logging."""

import logging
import os
import sys
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import rl_bridge
from rl_bridge import blocking
from tests.procs import until
from tests.rl_bridge.actors import Cluster, blank, full

NBYTES = sum(tensor.nbytes for tensor in full(0).values())


def scrape(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
        return [
            s for family in text_string_to_metric_families(response.read().decode()) for s in family.samples
        ]


def listening():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}


def test_statistics_follow_a_job(url):
    with (
        blocking.Publisher(url, backend="tcp", delta=False, linger=0) as publisher,
        blocking.Subscriber(url, blank(), group="g") as subscriber,
    ):
        publisher.wait_for(timeout=30)
        assert (publisher.statistics().version, publisher.statistics().lags) == (None, {"g": None})
        for version in 1, 2:
            update = publisher.publish(full(version), version=version)
            subscriber.sync(timeout=30)
        update.wait(30)
        with pytest.raises(TimeoutError):
            subscriber.sync(timeout=0.05)
        publisher.publish(full(5), version=5)
        until(lambda: publisher.statistics().lags == subscriber.statistics().lags == {"g": 3})
        theirs, ours = publisher.statistics(), subscriber.statistics()
    assert (theirs.version, theirs.bytes_sent, theirs.connected) == (5, 2 * NBYTES, True)
    assert theirs.snapshot_bytes in (2 * NBYTES, 3 * NBYTES)
    assert (ours.version, ours.bytes_fetched, ours.snapshot_bytes) == (2, 2 * NBYTES, 0)
    totals = {(total.kind, total.outcome): total for total in theirs.operations + ours.operations}
    assert totals["publish", "done"].count == 3
    assert (totals["send", "done"].count, totals["send", "done"].nbytes) == (2, 2 * NBYTES)
    assert totals["apply", "done"].count == 2
    assert sum(total.seconds for total in ours.operations if total.outcome == "timeout") >= 0.04
    assert {type(x) for x in (ours, *ours.peers, *ours.operations)} == {
        rl_bridge.Statistics,
        rl_bridge.PeerStatistics,
        rl_bridge.OperationStatistics,
    }
    assert not subscriber.statistics().connected


def test_the_endpoint_is_open_only_while_it_is_entered(url):
    name = 'g"} 1 \\n{'
    with blocking.Publisher(url, backend="tcp") as publisher:
        before, metrics = listening(), rl_bridge.Metrics()
        assert listening() <= before  # what an earlier test has left may still be closing
        with metrics:
            ((host, port),) = listening() - before
            assert metrics.url == f"http://127.0.0.1:{port}/metrics" == f"http://{host}:{port}/metrics"
            with pytest.raises(OSError, match=f"cannot serve metrics on 127.0.0.1:{port}"):
                rl_bridge.Metrics(f":{port}").__enter__()
            with blocking.Subscriber(url, blank(), group=name) as subscriber:
                update = publisher.publish(full(4), version=4)
                subscriber.sync(timeout=30)
                update.wait(30)
                samples = scrape(metrics.url)
            assert {s.labels["role"] for s in scrape(metrics.url)} == {"trainer"}
        assert listening() <= before

    def values(metric, **labels):
        return [
            s.value for s in samples if s.name == f"rl_bridge_{metric}" and labels.items() <= s.labels.items()
        ]

    assert values("version") == [4, 4]
    assert values("lag_versions", group=name) == [0, 0]
    assert (
        values("sent_bytes_total", role="trainer", rank="0")
        == values("fetched_bytes_total", group=name)
        == [NBYTES]
    )
    assert values("operations_total", kind="apply", outcome="done") == [1]
    assert values("link_bytes_per_second", peer="trainer rank 0", backend="tcp", direction="fetch")[0] > 0
    assert len({(s.name, *sorted(s.labels.items())) for s in samples}) == len(samples)


def test_the_endpoint_names_what_it_lacks(monkeypatch):
    with pytest.raises(ValueError, match="host:port"):
        rl_bridge.Metrics("9100")
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(ImportError, match=r"pip install .*\[metrics\]"):
        rl_bridge.Metrics()


def _lose_everything(parent, url, path, name):
    with open(path, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if name == "loud":
        logging.basicConfig(format="%(name)s %(levelname)s %(message)s", level=logging.INFO)
    with blocking.Subscriber(url, blank(), group=name, lease=30, linger=0) as subscriber:
        parent.send(subscriber.sync(timeout=60))
        parent.recv()
        with pytest.raises(TimeoutError):
            subscriber.sync(timeout=0.3)
        parent.send("the trainer is gone")
        until(lambda: not subscriber.statistics().connected)
    sys.stdout.flush()
    return "left"


def test_nothing_is_printed_through_a_peer_s_death_until_logging_is_set_up(spawn, tmp_path):
    with blocking.Coordinator() as coordinator:
        (trainer,) = Cluster(coordinator.url, spawn).trainers(lease=30)
        trainer.publish(1)
        children = [
            spawn(_lose_everything, coordinator.url, tmp_path / name, name) for name in ("quiet", "loud")
        ]
        assert [child.recv() for child in children] == [1, 1]
        trainer.kill()
        for child in children:
            child.ask(None)
    assert [child.join() for child in children] == [0, 0]
    assert [child.recv() for child in children] == ["left", "left"]
    assert (tmp_path / "quiet").read_text() == ""
    loud = (tmp_path / "loud").read_text()
    assert "rl_bridge INFO group 'loud', epoch 0" in loud
    assert "resilience WARNING" in loud
