import json
import os
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import pandas as pd
import pytest
import soundfile

pytestmark = pytest.mark.slow

# Opens the report in a frame, and writes what the browser made of it into its own page.
PROBE = """<iframe src="out/report.html" width="1000"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({
    text: page.body.innerText,
    images: all("img").map((image) => image.naturalWidth),
    sounds: all("audio").map((sound) => sound.duration),
    scripts: all("script").length,
    addresses: all("[src],[href]").map((e) => (e.getAttribute("src") || e.getAttribute("href"))[0]),
    overflow: page.documentElement.scrollWidth > 1000,
  });
};
</script>"""


@pytest.fixture
def browse(tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if browser is None:
        pytest.skip("needs Chromium on the PATH")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", "--dump-dom"]
    flags += ["--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)

    def look():
        (tmp_path / "probe.html").write_text(PROBE)
        command = [browser, *flags, (tmp_path / "probe.html").as_uri()]
        page = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
        seen = json.loads(unescape(re.search("<pre>(.*)</pre>", page).group(1)))
        assert all(seen["images"])
        assert set(seen["addresses"]) <= {"d", "#"}  # data: or an anchor, so it works offline
        assert not seen["scripts"]
        assert not seen["overflow"]
        return seen

    return look


def test_a_table_report_keeps_names_as_text(run, browse, mixed):
    hostile = "<script>alert(1)</script>"
    pd.DataFrame(mixed.observed, columns=[hostile, "{{ 7 * 7 }}", "c"]).to_csv("x.csv", index=False)
    run("separate", "x.csv", "--out", "out")
    seen = browse()
    assert len(seen["images"]) == 3 + 3
    assert hostile in seen["text"]
    assert "{{ 7 * 7 }}" in seen["text"]
    parts = ["Of 3 components", "Overview", "Dependence between", "Component 2", "Settings and"]
    places = [seen["text"].index(part) for part in parts]
    assert places == sorted(places)


def test_an_audio_report_has_players_that_load(run, browse, mixed):
    soundfile.write("x.wav", mixed.observed / 20, 8000)
    run("separate", "x.wav", "--out", "out")
    assert browse()["sounds"] == [pytest.approx(3000 / 8000)] * 4  # with the mixture


def test_measure_and_compare_reports(run, browse, mixed):
    columns = ["mu_0", "mu_1", "<b>logvar</b>"]
    frame = pd.DataFrame(mixed.sources, columns=columns).assign(logvar_0=-2.0, logvar_1=-2.0)
    frame.to_csv("x.csv", index=False)
    run("measure", "x.csv", "--report", "out/report.html")
    seen = browse()
    assert len(seen["images"]) == 1
    assert "<b>logvar</b>" in seen["text"]
    run("compare", "x.csv", "x.csv", "--report", "out/report.html", "--force")
    assert "agree up to order and scale" in browse()["text"]


def test_a_check_report(run, browse):
    path = Path(__file__).parents[1] / "causal" / "cases" / "conflicting_interventions.toml"
    run("check", path, "--report", "out/report.html", status=1)
    seen = browse()
    assert len(seen["images"]) == 2
    assert "The order is broken" in seen["text"]
