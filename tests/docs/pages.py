"""What the manual's pages contain: samples, command lines, links, paths and anchors."""

import re
import shlex
from collections import Counter
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class Sample(NamedTuple):
    line: int  # of the fence that opens it
    code: str


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def _inline(page, *kinds):
    return [child for token in _tokens(page) for child in token.children or () if child.type in kinds]


def _is_python(token):
    return token.info.lower().startswith("py")


def samples(page):
    return [Sample(t.map[0] + 1, t.content) for t in _tokens(page) if t.type == "fence" and _is_python(t)]


def commands(page):
    """The arguments of each `rl-bridge` line, and whether it stands in a block rather than in a sentence."""
    blocks = [t.content for t in _tokens(page) if t.type in ("fence", "code_block") and not _is_python(t)]
    lines = [(line, True) for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    for line, whole in lines + [(span.content, False) for span in _inline(page, "code_inline")]:
        for match in re.finditer(r"(?:^|[$|&;(])\s*(?:\w+=\S*\s+)*(?:\S*/)?rl-bridge (?=(.*))", line):
            yield shlex.split(re.split(r"\s(?:[|&;]|\d?>)|\)$", match[1])[0], comments=True), whole


def links(page):
    targets = [t.attrs.get("href") or t.attrs.get("src", "") for t in _inline(page, "link_open", "image")]
    return [target for target in targets if not re.match(r"\w+:", target)]


def paths(page):
    """The files and folders of the repository that it names in code spans."""
    spans = [span.content for span in _inline(page, "code_inline")]
    return [
        span for span in spans if re.fullmatch(r"(rl_bridge|resilience|transport|tests|examples)/\S*", span)
    ]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens, seen, found = _tokens(page), Counter(), set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            text = "".join(child.content for child in tokens[index + 1].children)
            slug = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found
