"""`python -m bench.ntp` on a tiny model. Its times mean nothing here, but its bytes do."""

import json

import pytest

from bench.ntp.__main__ import main
from bench.ntp.measure import Trace
from resilience.ntp._gradients import BucketEvent
from tests.rl_bridge.models import tiny


def test_every_row_is_measured(tmp_path, capsys):
    tiny.config("llama-biases", tie_word_embeddings=True).save_pretrained(tmp_path)
    status = None
    try:
        main(f"--model {tmp_path} --tp 2 --tokens 4 --bucket-mib 0.001 --rounds 1 --kills 1 --json".split())
    except SystemExit as error:
        status = error.code
    report = json.loads(capsys.readouterr().out)
    rows = {row["name"]: row for row in report["rows"]}
    assert [row for row in rows.values() if row["value"] is None] == []
    assert len(rows) == 18
    assert bool(status) == any(row["met"] is False for row in rows.values())
    assert [row["target"] for row in rows.values() if row["target"]] == [80, 5]

    # All that the second rank holds of the split tensors goes to the first: 3 heads of 4, 18 units and 26 tokens.
    layer = 3 * 12 * 25 + 12 * 24 + 2 * 18 * 25 + 18 * 24
    embedding = 26 * 24
    (trace,) = report["runs"]["overlap"]
    assert trace["out"] == 4 * (2 * layer + embedding)
    assert 0 < trace["out_begun"] <= trace["out"] - 4 * embedding


def test_only_bytes_before_the_senders_last_gradient_count():
    first = [
        (1, "gradient", 0, 0),
        (2, "reshard", 0, 100),
        (3, "all-reduce", 0, 7),
        (4, "reshard back", 0, 30),
    ]
    first += [(5, "reshard", 1, 20), (6, "gradient", 2, 0), (7, "all-reduce", 1, 7), (8, "reshard", 2, 3)]
    second = [(1, "gradient", 0, 0), (2, "reshard", 0, 4000), (4, "reshard back", 0, 500)]
    trace = Trace.of([[BucketEvent(*event) for event in events] for events in (first, second)])
    assert trace == Trace(out=4123, out_begun=120, out_done=100, back=530, back_begun=30)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--tp 1", "at least 2"), ("--bucket-mib nan", "above 0"), ("--model {}", "not 'mixtral'")],
)
def test_bad_options_are_explained(tmp_path, capsys, arguments, message):
    tiny.config("mixtral").save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(arguments.format(tmp_path).split())
    assert message in capsys.readouterr().err
