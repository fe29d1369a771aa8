import io
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headwater.core import progress
from headwater.core.stats.filtering import highpass
from headwater.core.storage.atomic import staged_folder
from headwater.core.text import guard_cell, printable, unguard_cell


def test_an_interrupted_write_leaves_the_earlier_files(tmp_path):
    (tmp_path / "a").write_text("old")

    def write():
        with staged_folder(tmp_path) as stage:
            (stage / "a").write_text("new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("a", "old")]


@given(st.text("=+-@\t1a(\x1b\x9b"))
def test_text_is_made_inert_and_comes_back(text):
    assert not set(printable(text)) & {"\x1b", "\x9b"}
    assert not guard_cell(text).startswith(("=", "@", "\t", "+a", "-("))
    assert unguard_cell(guard_cell(text)) == text


def test_highpass_keeps_pieces_apart():
    tone = np.sin(2 * np.pi * 10 * np.arange(2000) / 100)
    stepped = (tone + np.repeat([0, 500], 1000))[:, None]
    filtered = highpass(stepped, 1.0, 100.0, [slice(0, 1000), slice(1000, 2000)])
    assert np.abs(filtered[:, 0] - tone).max() < 0.1


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", -1)
    with progress.progress("Working", 2) as advance:
        advance()
    assert ("Working" in stream.getvalue()) == terminal


def test_long_work_is_logged_where_there_is_no_terminal(monkeypatch, caplog):
    caplog.set_level("INFO", "headwater")
    for seconds in (1e9, 0):
        monkeypatch.setattr(progress, "_LOG_SECONDS", seconds)
        with progress.progress("Working", 2), progress.progress("Inner") as advance:
            advance()
    assert caplog.messages == ["Working: 0 of 2 steps done after 0 s"]
