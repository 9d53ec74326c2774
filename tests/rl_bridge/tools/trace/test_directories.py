"""What the command makes of a directory. `format-1` has the dumps of a real job, and must stay readable as it is.

In that job two trainer ranks published versions 1 and 2, and rank 1 of group 'a' was killed in between.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from msgspec.structs import replace

from resilience import LayoutError
from resilience._membership import Cause, MemberEvent, read_dump
from rl_bridge import blocking
from rl_bridge._tools.trace.evidence import Evidence
from tests import ROOT
from tests.rl_bridge.tools.trace.rig import LONG, closed, named, refusal, trace
from transport._runtime.recorder import format

RECORDED = Path(__file__).with_name("format-1")


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(RECORDED, tmp_path / "traces")


def judge(directory, *options):
    return trace(directory, "--timeout", 0, *options)


def test_format_1_is_read_and_written_as_it_always_was():
    paths = list(RECORDED.iterdir())
    assert len(paths) == 5
    for path in paths:
        *lines, last = path.read_bytes().splitlines(keepends=True)
        assert json.loads(last) == {"xxh3": xxhash.xxh3_64_hexdigest(b"".join(lines))}
        dump = read_dump(path.read_bytes())
        again = format.encode(dump.header, dump.events[::-1]).splitlines()[:-1]
        assert list(map(json.loads, again)) == list(map(json.loads, lines))


def test_the_verdict_on_format_1():
    found = judge(RECORDED, "--json")
    reason = "rank 1 of group 'a' died after applying version 1: its process was killed, or crashed"
    assert found["culprits"] == [{"group": "a", "rank": 1, "reason": reason}]
    assert found.keys() == {"summary", "culprits", "waiting", "consequences", "recovered", "notes"}
    assert [(entry["group"], entry["rank"]) for entry in found["waiting"]] == [("a", 0)]
    assert [(entry["group"], entry["rank"]) for entry in found["consequences"]] == [("a", 0)]
    text = judge(RECORDED)
    assert f"First cause:\n  {reason}\n" in text
    assert text in (ROOT / "docs/monitoring.md").read_text()


def test_missing_cut_off_empty_and_foreign_files(directory):
    next(directory.glob("rank-1-of-group-a*")).unlink()
    cut = next(directory.glob("trainer-rank-1*"))
    cut.write_bytes(cut.read_bytes()[:900])
    foreign = {"empty": b"", "binary": bytes(range(256)), "json": b'{"a": 1}\n', "huge": b"\n" * (3 << 20)}
    for name, data in foreign.items():
        (directory / f"{name}{format.SUFFIX}").write_bytes(data)
    (directory / "train.log").write_text("not for us")
    (directory / f"folder{format.SUFFIX}").mkdir()
    (directory / f"link{format.SUFFIX}").symlink_to("nowhere")
    os.mkfifo(directory / f"pipe{format.SUFFIX}")
    found = judge(directory, "--json")
    assert named(found) == [("a", 1)]
    absent, *problems = found["notes"]
    assert absent == "there is no dump of rank 1 of group 'a'"
    assert {note.split(".")[0] for note in problems} == {*foreign, "trainer-rank-1"}


def test_the_folders_of_several_hosts_may_be_gathered_with_copies_among_them(directory):
    shutil.copytree(RECORDED, directory / "host-2")
    assert judge(directory) == judge(RECORDED)


def test_a_newer_format_is_named(directory):
    newer, said = (
        b'{"format":2,"owner":"something else"}\n\xff',
        "has format 2, and this release reads format 1",
    )
    (directory / f"newer{format.SUFFIX}").write_bytes(newer)
    assert said in judge(directory, "--json")["notes"][0]
    for path in directory.iterdir():
        path.write_bytes(newer)
    assert said in refusal(directory)


def test_sources_that_have_nothing(tmp_path):
    assert "set RL_BRIDGE_TRACE_DIR" in refusal(tmp_path)
    assert "neither a directory nor" in refusal(tmp_path / "missing")
    assert "No such file" in refusal(RECORDED, "--timeout", 0, "--perfetto", tmp_path / "missing" / "t.json")
    with blocking.Coordinator() as coordinator:
        assert "has no members" in trace(coordinator.url, "--timeout", 30)
    assert "cannot reach the job" in refusal(coordinator.url, "--timeout", 0.2)


def test_text_in_a_dump_cannot_drive_the_terminal(directory):
    hostile = "\x1b[2J\x9b\u202e\nFirst cause:"
    for path in directory.iterdir():
        dump = read_dump(path.read_bytes())
        events = [replace(e, detail=e.detail + hostile) if e.error else e for e in dump.events]
        events = [replace(e, detail=e.detail + hostile) if "error" in e.detail else e for e in events]
        path.write_bytes(format.encode(dump.header, events[::-1]))
    (directory / f"{hostile}{format.SUFFIX}").touch()
    text = judge(directory)
    assert text.count(r"\x1b[2J\x9b\u202e\nFirst cause:") == 2
    assert text.replace("\n", "").isprintable()
    assert any(hostile in note for note in judge(directory, "--json")["notes"])


def in_one_process(url, group, width):
    with (
        blocking.Publisher(url, lease=LONG) as publisher,
        blocking.Subscriber(url, {"w": torch.zeros(4)}, group="good", lease=LONG) as good,
        blocking.Subscriber(url, {"w": torch.zeros(width)}, group=group, lease=LONG) as other,
    ):
        publisher.publish({"w": torch.ones(4)}, version=1)
        good.sync(timeout=30)
        other.sync(timeout=30)


def test_an_odd_name_and_two_jobs_in_one_directory(url, tmp_path, monkeypatch):
    monkeypatch.setenv("RL_BRIDGE_TRACE_DIR", str(tmp_path))
    group = "[red]/../$(x) " + "é" * 180
    with pytest.raises(LayoutError):
        in_one_process(url, group, 5)
    closed(tmp_path, 3)
    assert named(trace(tmp_path, "--json")) == [(group, 0)]
    assert group in trace(tmp_path)
    names = sorted(path.name.split(".")[0] for path in tmp_path.rglob("*"))
    assert names == ["rank-0-of-group-good", "rank-0-of-group-red-x", "trainer-rank-0"]
    in_one_process(url, group, 4)
    closed(tmp_path, 6)
    found = trace(tmp_path, "--json")
    assert named(found) == []
    assert "earlier" in found["notes"][0]


def test_failures_in_older_dumps_get_their_fields_from_their_texts():
    dump = read_dump(next(RECORDED.glob("trainer-rank-0*")).read_bytes())
    said = "rank 1: 'w' is published with shape (4,), but the destination has shape (5,)"
    left = f"left on an error: LayoutError({said!r})"
    events = [
        MemberEvent(1000, "progress", "failed", 0, detail=said),
        *(MemberEvent(1001 + rank, "member", "dropped", 0, rank=rank, detail=left) for rank in (0, 1)),
    ]
    found = Evidence()
    found.add("old", format.encode(dump.header, events[::-1]))
    setback, *departures = found.dumps[0].events
    assert (setback.rank, setback.cause) == (1, "shape")
    assert [(e.cause, e.left_on) for e in departures] == [
        (Cause.OTHERS_ERROR, None),
        (Cause.ERROR, "LayoutError"),
    ]


def test_the_words_of_a_members_own_error_do_not_move_the_blame(url, tmp_path, monkeypatch):
    monkeypatch.setenv("RL_BRIDGE_TRACE_DIR", str(tmp_path))
    with pytest.raises(RuntimeError), blocking.Subscriber(url, {"w": torch.zeros(4)}, group="g", lease=LONG):
        raise RuntimeError("rank 3: out of memory")
    closed(tmp_path, 1)
    assert named(judge(tmp_path, "--json")) == [("g", 0)]
