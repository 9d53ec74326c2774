"""The benchmark measures what it says and notices wrong bytes. Its targets are not held here."""

import contextlib
import json
import mmap
import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from typer.testing import CliRunner

from resilience._layout.boxes import whole
from rl_bridge._tools.bench.harness import WARM_UP, Bench
from rl_bridge._tools.bench.memory import Footprint, charges, footprint
from rl_bridge._tools.bench.report import Row
from rl_bridge._tools.bench.sync import peers, workload
from rl_bridge._tools.bench.sync.measure import measure
from rl_bridge._tools.cli import app
from rl_bridge._tools.procs import ChildError, Supervisor
from tests import ROOT
from tests.rl_bridge.models import tiny

MIB = 1 << 20


@pytest.fixture(scope="module")
def supervisor():
    with Supervisor(preload=[__name__]) as supervisor:
        yield supervisor


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("model"), tiny.model("llama")
    model.save_pretrained(folder)
    return str(folder), model


def test_a_models_workload_has_its_values_and_tied_weights_once(checkpoint):
    folder, model = checkpoint
    load, full = workload.of_model(folder, 3, 2), dict(model.named_parameters())
    assert {entry.name for entry in load.entries} == full.keys()
    assert load.nbytes == 2 * model.num_parameters() == sum(map(load.shard_bytes, range(3)))
    for rank in range(5):
        for entry, tensor in zip(load.entries, load.values(rank), strict=True):
            expected = full[entry.name].bfloat16()
            assert torch.equal(tensor, expected[entry.boxes[rank].slices(whole(entry.shape))])
            assert rank >= 3 or torch.equal(tensor, expected.chunk(3)[rank])


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (peers.gather_and_broadcast, {"bucket_bytes": 0}),
        (peers.gather_and_broadcast, {"bucket_bytes": 4000}),
        (peers.files, {}),
    ],
    ids=["per tensor", "in buckets", "files"],
)
def test_peers_deliver_uneven_and_empty_shards(supervisor, checkpoint, tmp_path, method, options):
    load = workload.of_model(checkpoint[0], 3, 2)
    load.entries += workload.synthetic(16, 2, 3, 2).entries
    run = measure(Bench(supervisor, 2), load, method, within=str(tmp_path), **options)
    assert (len(run.warm_up), len(run.rounds)) == (WARM_UP, 2)
    assert not list(tmp_path.iterdir())


@contextlib.contextmanager
def one_stale_value(rank):
    last = rank.shards["layers.3.weight"].tensor.view(-1)[-1:]

    def sync(version):
        before = last.clone()
        real(version)
        if version == WARM_UP + 1 and rank.index == 3:
            last.copy_(before)

    with peers.files(rank) as real:
        yield sync


def test_one_stale_value_fails_the_run(supervisor):
    with pytest.raises(ChildError, match=r"generator 1 failed.*layers\.3\.weight.* differs"):
        measure(Bench(supervisor), workload.synthetic(4096, 4, 2, 2), one_stale_value)


def spin():
    while time.thread_time() < 0.1:
        pass


@contextlib.contextmanager
def slow_and_greedy(rank):
    hoard = torch.ones(64 * MIB if rank.index == 1 else 0, dtype=torch.uint8)

    def sync(version):
        real(version)
        if rank.index == 3 and version > WARM_UP:
            paused = rank.now()
            time.sleep(0.1)
            threading.Thread(target=spin).start()
            return paused
        return None

    with peers.files(rank) as real:
        yield sync
    del hoard


def test_time_and_memory_are_charged_to_the_right_rank(supervisor):
    run = measure(Bench(supervisor, rounds=3), workload.synthetic(4096, 4, 2, 2), slow_and_greedy, costs=True)
    assert run.seconds > run.blocked[3] >= 0.1
    assert [round(extra / (64 * MIB)) for extra in run.extra_bytes] == [0, 1, 0, 0]
    assert len(run.local_copy) == 4
    assert max(run.afterwards) == run.afterwards[3]


def test_a_memfd_counts_whether_it_is_open_or_mapped():
    before = footprint().shared.keys()
    with open(os.memfd_create("test"), "r+b", buffering=0) as file:
        file.write(bytes(MIB))
        (key,) = footprint().shared.keys() - before
        assert footprint().shared[key] == MIB
        with mmap.mmap(file.fileno(), MIB) as view:
            view.read()
            assert {k: n for k, n in footprint().shared.items() if k not in before} == {key: MIB}


def test_shared_pages_count_once():
    assert charges([Footprint(1, {"a": 10}), Footprint(2, {"a": 30, "b": 400})]) == [31, 402]


def test_a_row_meets_its_target_only_if_it_was_measured():
    verdicts = [
        Row("", value, "times", "", bound, target).met
        for bound, target in [("at least", 3), ("at most", 3), ("at most", None)]
        for value in (2, 4, None)
    ]
    assert verdicts == [False, True, False, True, False, False, None, None, None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "/no/such/model"], "there is no file or folder /no/such/model"),
        (["--model", str(ROOT / "tests")], "tests has no config.json"),
        (["--model", "name", "--tensors", "3"], "either them or --model"),
        (["--megabytes", "0"], "too few"),
    ],
)
def test_bad_options(options, message):
    result = CliRunner().invoke(app, ["bench", "sync", *options])
    assert result.exit_code == 1
    assert message in result.stderr


def test_the_whole_benchmark_reports_every_target_and_fails_on_a_miss():
    options = ["--json", "--megabytes", "0.2", "--tensors", "4", "--rounds", "1"]
    result = subprocess.run(
        [sys.executable, "-m", "bench", "sync", *options], cwd=ROOT, capture_output=True, text=True
    )
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    rows = [row for row in report["rows"] if row["target"] is not None]
    shared = [1.5, 1.5, 128, 128]
    assert [round(row["target"], 2) if row["unit"] == "times" else int(row["target"]) for row in rows] == [
        *[8, 3, *shared],
        *[2.5, 3, *shared],
        *[12, 12, 0.02],
    ]
    runs = report["runs"]
    assert rows[0]["value"] == pytest.approx(runs["per tensor"]["rounds"][0] / runs["auto"]["rounds"][0])
    assert runs["10x tensors"]["tensors"] == 10 * runs["1x tensors"]["tensors"]
    assert runs["10x bytes"]["nbytes"] == pytest.approx(10 * runs["1x bytes"]["nbytes"], rel=0.05)
    assert result.returncode == (0 if all(row["met"] for row in rows) else 1)
