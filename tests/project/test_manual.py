"""What can be checked in the manual without running it. test_real_use.py runs its commands."""

import ast
import re
import shlex
import subprocess

import pytest
from typer.main import get_command

from quantbench.cli import app
from support.manual import DOCS, PAGES, Page
from support.manual_commands import NOT_RUN, is_really_run
from support.samples import ROOT

every_page = pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
COMMANDS = [command for page in PAGES.values() for command in page.commands]


def dead_links(page):
    def is_dead(link):
        name, _, anchor = link.partition("#")
        target = page.path.parent / name if name else page.path
        return not target.exists() or (anchor and anchor not in Page(target).anchors)

    return [link for link in page.links if "://" not in link and is_dead(link)]


def test_a_page_is_read_as_a_reader_would(tmp_path):
    (tmp_path / "a.md").write_text(
        "# The `step`, again\n\n[a](#the-step-again) [b](#gone) [c](b.md)\n\n| x |\n|---|\n| [d](a.md#lost) |\n\n"
        "Save this as `f.py`:\n\n```python\npass\n```\n\n```sh\none -k 'a or b' \\\n  --two  # why\n\nthree\n```\n"
    )
    page = Page(tmp_path / "a.md")
    assert dead_links(page) == ["#gone", "b.md", "a.md#lost"]
    assert page.files == {"f.py": "pass\n"}
    assert page.commands == ["one -k 'a or b' --two", "three"]
    assert page.opening_commands == page.commands


def test_an_example_below_a_heading_opens_nothing(tmp_path):
    (tmp_path / "a.md").write_text("# Title\n\n## Section\n\n```sh\none\n```\n")
    assert Page(tmp_path / "a.md").opening_commands == []


def test_the_manual_has_at_most_20_pages_in_six_groups():
    groups = {"start", "run-the-suite", "write-a-kernel", "choose-and-serve", "how-it-works", "reference"}
    assert {page.path.parent for page in DOCS.values()} == {ROOT / "docs" / group for group in groups}
    assert len(DOCS) <= 20


@pytest.mark.parametrize("page", DOCS.values(), ids=DOCS)
def test_it_opens_with_an_example_that_a_test_runs(page):
    assert page.opening_commands
    assert [command for command in page.opening_commands if not is_really_run(command)] == []


@every_page
def test_its_links_and_anchors_lead_somewhere(page):
    assert dead_links(page) == []


@every_page
def test_the_files_and_folders_that_it_names_exist(page):
    text = " ".join(page.code_spans + page.commands)
    named = re.findall(r"(?<![\w/.])\.?[a-z_]+/[\w/.-]+\.(?:py|cu|csv|yml)\b", text)
    named += [span for span in page.code_spans if re.fullmatch(r"([\w-]+/){2,}", span)]
    tops = ROOT, ROOT / "harness", ROOT / "harness/quantbench"
    assert [name for name in named if not any((top / name).exists() for top in tops)] == []


def test_the_pages_that_other_files_name_exist():
    search = "git", "grep", "--only-matching", "-hE", r"docs/[a-z0-9/-]+\.md"
    assert set(subprocess.check_output(search, cwd=ROOT, text=True).split()) <= set(DOCS)


@every_page
def test_its_python_parses(page):
    for block in page.blocks("python"):
        ast.parse(block)


def test_the_readme_lists_every_page():
    assert set(DOCS) <= set(PAGES["README.md"].links)


def test_no_two_pages_save_a_file_under_one_name():
    names = [name for page in PAGES.values() for name in page.files]
    assert sorted(names) == sorted(set(names))


def test_each_excuse_for_not_running_a_command_is_still_needed():
    assert [pattern for pattern in NOT_RUN if not any(re.search(pattern, command) for command in COMMANDS)] == []


def test_every_quantbench_command_parses_even_if_it_cannot_run_here():
    for line in COMMANDS:
        if found := re.search(r"(?:^|[ /])quantbench (?!quantbench)(.*)", line):
            command, words = get_command(app), shlex.split(found[1])
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context(line, words)
