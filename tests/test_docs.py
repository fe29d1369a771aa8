"""The docs are true: docs/architecture.md says which of their blocks run."""

import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import headwater as hw
from headwater.cli import app
from tests.support import data_file

ROOT = Path(__file__).parents[1]
PAGES = {
    page: page.read_text(encoding="utf-8")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
# A block that holds this text needs that folder of the public data.
PUBLIC = {"eeglab_data.set": "eeglab", "uniform_": "light_tunnel"}
# A command after this comment runs too, on the files that the page has made so far.
RUN = "<!-- run -->\n```sh\n"


def pages_with(text):
    found = [page for page in PAGES if text in PAGES[page]]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


def blocks(page):
    """Each block's language, title and text."""
    return re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', PAGES[page], re.S | re.M)


def commands(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
    return [words[words.index("headwater") + 1 :] for words in lines if "headwater" in words]


def provide(code):
    for extra in re.findall(r"^(?:import|from) (mne|torch|dask|distributed)\b", code, re.M):
        pytest.importorskip(extra)
    for sign, folder in PUBLIC.items():
        for file in data_file(folder).iterdir() if sign in code else ():
            if not Path(file.name).exists():
                Path(file.name).symlink_to(file.resolve())


@pytest.mark.slow
@pages_with("```python")
@pytest.mark.filterwarnings("ignore:.*so rely on the interval")  # measuring.md says so
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, printed = {}, None
    for language, title, text in blocks(page):
        if title:
            Path(title).write_text(text, encoding="utf-8")
        elif language == "python":
            provide(text)
            exec(compile(text, page.name, "exec"), names)
        elif language == "sh" and RUN + text in PAGES[page]:
            (command,) = commands(text)
            result = CliRunner().invoke(app, command, catch_exceptions=False)
            assert result.exit_code != 2, result.output
            printed = result.stdout
        elif language == "text" and printed:
            assert text in printed
            printed = None


@pages_with("```sh")
def test_commands_parse(page):
    known = get_command(app).commands
    for language, _, text in blocks(page):
        for name, *args in commands(text) if language == "sh" else ():
            known[name].make_context(name, args)


@pages_with("](")
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[^):]*\)", PAGES[page])
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_api_pages_hold_every_public_name_once():
    public = []
    for name in hw.__all__:
        inner = getattr(getattr(hw, name), "__all__", None)
        public += [name] if inner is None else [f"{name}.{member}" for member in inner]
    listed = re.findall(r"^::: headwater\.(\S+)", "\n".join(PAGES.values()), re.M)
    assert sorted(listed) == sorted(public)


def test_the_problem_formats_examples_read(tmp_path):
    page = PAGES[ROOT / "docs" / "problem-format.md"]
    for name, block in zip("pm", re.findall(r"```toml\n(.*?)```", page, re.DOTALL), strict=True):
        (tmp_path / name).write_text(block, encoding="utf-8")
    assert hw.causal.check(hw.causal.read_problem(tmp_path / "p")).verdict == "exact"
    assert hw.causal.read_model(tmp_path / "m").states["wet"] == ("dry", "damp", "soaked")
