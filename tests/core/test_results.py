"""One result, and its three renderings."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headwater.core import render
from headwater.core.errors import InputError
from headwater.core.result import Findings, Hyperlink, LimitCheck, Result, Section, plain


@dataclass(frozen=True)
class Weighing(Result):
    summary: str
    masses: np.ndarray
    checks: tuple[LimitCheck, ...]
    _scale: str = "private"

    def sections(self):
        return [
            Section("Masses", "In grams.", [("item", "mass"), ("a", "1.5"), ("long", "-12.5")]),
            Section("Picture", "A caption.", draw=lambda figure: figure.subplots(), html_only=True),
        ]


WEIGHING = Weighing("It is heavy.", np.array([1.5, np.nan]), (LimitCheck.at_most("drift", 3, 2),))


def test_text_opens_with_the_finding_and_aligns_numbers():
    assert str(WEIGHING).split("\n\n") == [
        "It is heavy.",
        "Masses. In grams.",
        "item   mass\na       1.5\nlong  -12.5",
        "Checks.",
        "check  value  limit  result\ndrift      3      2  failed",
    ]


def test_json_has_the_public_fields():
    assert json.loads(render.to_json(WEIGHING, written=[Path("x")])) == {
        "summary": "It is heavy.",
        "masses": [1.5, None],
        "checks": [{"name": "drift", "value": 3, "limit": 2, "passed": False}],
        "written": ["x"],
    }


def test_plain_data_from_tables_and_infinities():
    frame = pd.DataFrame({"a": [np.inf, -np.inf]})
    assert plain({1: frame, "n": np.int64(2)}) == {"1": {"a": ["inf", "-inf"]}, "n": 2}


def test_a_notebook_gets_the_figures_without_a_page_around_them():
    html = WEIGHING._repr_html_()
    assert html.count("data:image/png") == 1
    assert "A caption." in html
    assert "<body" not in html


def test_a_figure_that_is_too_large_is_left_out_with_a_note():
    def refuse(figure):
        raise InputError("too large")

    assert "Too large to draw" in Findings("", [Section("Graph", draw=refuse)])._repr_html_()


def test_long_tables_are_cut_in_html_only():
    findings = Findings("", [Section("", table=[["n"], *([str(k)] for k in range(600))])])
    assert "500 of 600 rows" in findings._repr_html_()
    assert str(findings).endswith("599")


@pytest.fixture(scope="module")
def tags_of_a_harmless_page():
    return page_of("x").count("<")


def page_of(text):
    card = Section(text, text, points=[text])
    section = Section(text, text, [[text], [Hyperlink(text, text)]], points=[text], cards=[card])
    return render.to_page(Findings(text, [section]), text, {text: text}, [text])


@pytest.mark.slow
@given(st.text(st.sampled_from("<>&\"'{}%x/\x1b\u202e"), min_size=1, max_size=12))
def test_users_text_stays_text(tags_of_a_harmless_page, text):
    assert page_of(text).count("<") == tags_of_a_harmless_page
    printed = str(Findings(text, [Section(text, text, [[text], [text]], points=[text])]))
    assert printed.replace("\n", "").isprintable()
