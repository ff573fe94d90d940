"""Runs every example of the manual, and compares what it prints with the text that follows it."""

import contextlib
import io
import pathlib
import re
import runpy
import shlex
import subprocess
import sys

import pytest

import jaxbeam as jb

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
SHELL = re.compile(r"^\$ (jaxbeam .*)\n((?:[^$`].*\n)*)", re.MULTILINE)
NUMBER = re.compile(r"-\d+\.\d+")


def assert_prints(actual, expected):
    """Scores may differ in their last digit from one processor to another."""
    assert NUMBER.sub("#", actual) == NUMBER.sub("#", expected)
    assert list(map(float, NUMBER.findall(actual))) == pytest.approx(
        list(map(float, NUMBER.findall(expected))), abs=2e-4
    )


def with_examples():
    for page in PAGES:
        if "```python" in (text := page.read_text(encoding="utf-8")):
            marks = pytest.mark.download if "Pipeline.load(" in text else pytest.mark.slow
            yield pytest.param(text, False, id=page.stem, marks=marks)
            if "import nnx" in text:
                yield pytest.param(text, True, id=f"{page.stem}-nnx", marks=marks)


@pytest.mark.parametrize(("text", "with_nnx"), list(with_examples()))
def test_examples(text, with_nnx, monkeypatch):
    if with_nnx:  # It does not import with every JAX.
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    monkeypatch.chdir(ROOT)
    names = {"__name__": __name__} | ({"jb": jb} if with_nnx else {})
    for code, expected in PYTHON.findall(text):
        if ("import nnx" in code) != with_nnx:
            continue
        with contextlib.redirect_stdout(printed := io.StringIO()):
            exec(code, names)
        assert_prints(printed.getvalue(), expected)
    for command, expected in SHELL.findall(text):
        assert (
            subprocess.check_output([sys.executable, "-m", *shlex.split(command)], encoding="utf-8")
            == expected
        )


def test_the_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/build_api.py"))["page"]()
    assert page == (ROOT / "docs/api.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
