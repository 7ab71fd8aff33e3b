"""The README and docs/ as data: each page's commands, the files that it says to save, its links and its anchors."""

import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile
from pathlib import Path

from markdown_it import MarkdownIt

from support.samples import ROOT


def _blocks(tokens, language):
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def _commands(blocks):
    """The lines of those blocks, without their comments."""
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [shlex.join(words) for line in lines if (words := shlex.split(line, comments=True))]


@dataclass
class Page:
    path: Path

    @cached_property
    def _tokens(self):
        return MarkdownIt("commonmark").enable("table").parse(self.path.read_text())

    def _inline(self, kind):
        return [child for token in self._tokens for child in token.children or [] if child.type == kind]

    def blocks(self, language):
        return _blocks(self._tokens, language)

    @property
    def commands(self):
        return _commands(self.blocks("sh"))

    @property
    def opening_commands(self):
        """Those of its first `sh` block, if that comes before its first section."""
        opening = takewhile(lambda token: token.tag != "h2", self._tokens)
        return _commands(_blocks(opening, "sh")[:1])

    @property
    def files(self):
        """{name: content} of each block that follows "Save this as `name`"."""
        texts = [token for token in self._tokens if token.type in ("inline", "fence")]
        named = ((re.search(r"Save\sthis\sas\s`(.+?)`", text.content), block) for text, block in pairwise(texts))
        return {name[1]: block.content for name, block in named if name}

    @property
    def links(self):
        images = [image.attrs["src"] for image in self._inline("image")]
        return [link.attrs["href"] for link in self._inline("link_open")] + images

    @property
    def code_spans(self):
        return [span.content for span in self._inline("code_inline")]

    @property
    def anchors(self):
        """As GitHub makes them."""
        headings = [text.content for start, text in pairwise(self._tokens) if start.type == "heading_open"]
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


DOCS = {str(path.relative_to(ROOT)): Page(path) for path in sorted(ROOT.glob("docs/**/*.md"))}
PAGES = {"README.md": Page(ROOT / "README.md")} | DOCS
