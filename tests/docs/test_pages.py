"""Every page's samples run, its command lines parse, and its links and paths lead somewhere."""

import re
import urllib.parse

import pytest
import typer

from rl_bridge._tools.cli import app
from tests import ROOT
from tests.docs.preludes import NOT_RUN, PRELUDES
from tests.docs.running import run_page

from . import pages

PACKAGES = ("rl_bridge", "resilience", "transport")


def each(found):
    return pytest.mark.parametrize("page", [p for p in pages.PAGES if list(found(p))], ids=lambda p: p.name)


def bad_commands(page):
    for arguments, whole in pages.commands(page):
        command, rest = typer.main.get_command(app), list(arguments)
        while rest and rest[0] in getattr(command, "commands", ()):
            command = command.commands[rest.pop(0)]
        try:
            if hasattr(command, "commands") and (not rest[0].startswith("--") if rest else whole):
                raise LookupError("there is no such command")
            if rest or whole:
                command.make_context("rl-bridge", rest)
        except typer.Exit:
            pass  # --help or --version
        except Exception as error:  # typer does not export its usage errors
            if whole or type(error).__name__ != "MissingParameter":  # a sentence may leave arguments out
                yield f"{' '.join(arguments)}: {error}"


def bad_links(page):
    for link in pages.links(page):
        path, _, anchor = urllib.parse.unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in pages.anchors(target)):
            yield link


@each(pages.samples)
def test_samples_run(page, spawn, tmp_path):
    excused = sum(name == page.name for name, _ in NOT_RUN)
    assert len(spawn(run_page, page, tmp_path).recv(170)) == len(pages.samples(page)) - excused


@each(pages.commands)
def test_command_lines_parse(page):
    assert list(bad_commands(page)) == []


@each(pages.links)
def test_links_resolve(page):
    assert list(bad_links(page)) == []


@each(pages.paths)
def test_source_paths_exist(page):
    assert [path for path in pages.paths(page) if not any(ROOT.glob(path))] == []


def test_the_architecture_page_shows_the_real_tree():
    tree = (ROOT / "docs/architecture.md").read_text().split("## The tree")[1].split("```")[1]
    shown = {
        package + name
        for package, entries in re.findall(r"^(\S+).*\n((?: .*\n)*)", tree, re.MULTILINE)
        for name in re.findall(r"^ +(\S+)", entries, re.MULTILINE)
    }
    modules = [path.relative_to(ROOT) for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    real = {re.match(r"\w+/[\w.]+/?", str(path))[0] for path in modules}
    assert shown == real - {f"{package}/__init__.py" for package in PACKAGES}


def test_pages_that_the_source_names_exist():
    files = [path for folder in (*PACKAGES, "bench", "examples") for path in (ROOT / folder).rglob("*.py")]
    named = {page for path in files for page in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_each_prelude_and_exception_is_for_one_sample():
    samples = {page.name: pages.samples(page) for page in pages.PAGES}
    for name, text in [*PRELUDES, *NOT_RUN]:
        assert sum(text in sample.code for sample in samples[name]) == 1, (name, text)


FAULTY = """# A `page`, of faults

[a](#a-page-of-faults) [b](#gone) [c](gone.md) `rl-bridge exclude` `rl-bridge bench gone`

```console
$ A=1 rl-bridge plan model --json | head  # fine
$ rl-bridge plan model \\
    --gone
$ rl-bridge doctor --megabytes many
$ rl-bridge pull
```

- In a list:

  ```python
  import rl_bridge

  async with rl_bridge.Coordinator(gone=1):
      pass
  ```
"""


def test_the_faults_of_a_new_page_are_found(spawn, tmp_path):
    (page := tmp_path / "new.md").write_text(FAULTY)
    assert list(bad_links(page)) == ["#gone", "gone.md"]
    assert [fault.partition(":")[0] for fault in bad_commands(page)] == [
        "plan model --gone",
        "doctor --megabytes many",
        "pull",
        "bench gone",
    ]
    with pytest.raises(TypeError, match="unexpected keyword argument 'gone'"):
        spawn(run_page, page, tmp_path).recv()
