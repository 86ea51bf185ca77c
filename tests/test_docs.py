"""The README's and the docs' examples run, and their links lead somewhere."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.md")])
BLOCK = re.compile(r"^```python( fragment)?\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)


def blocks(*, fragments):
    return [
        pytest.param(code, printed, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, (fragment, code, printed) in enumerate(BLOCK.findall(page.read_text()), 1)
        if bool(fragment) == fragments
    ]


def without_ids(text):
    return re.sub(r"_[0-9a-f]{16}|\[\d+\]", "", text)


@pytest.mark.slow
@pytest.mark.parametrize(("code", "printed"), blocks(fragments=False))
def test_an_example_runs_and_prints_what_follows_it(code, printed, tmp_path):
    (tmp_path / "example.py").write_text(code)
    run = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True, timeout=90
    )
    assert run.returncode == 0, run.stderr
    if printed:
        assert without_ids(run.stdout) == without_ids(printed)


@pytest.mark.parametrize(("code", "printed"), blocks(fragments=True))
def test_a_fragment_is_python(code, printed):
    assert compile(code, "fragment", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    index = (ROOT / "README.md").read_text().partition("## Docs")[2]
    pages = {page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")}
    assert set(re.findall(r"\((docs/[^)#]+)", index)) == pages
