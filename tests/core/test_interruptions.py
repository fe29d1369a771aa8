"""Ctrl-C, kills, full disks and read-only installations, in real processes where it matters."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import headwater as hw
from headwater.core import parallel
from headwater.core.progress import progress
from headwater.core.storage.atomic import staged_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and devices")

SEPARATE = ("separate", "x.npy", "--out", "out", "--force", "--method")
MAIN = "from headwater.cli import main; main()"
# The kernel kills the process in the middle of the first write that passes 300 bytes.
FATAL_WRITES = """
import resource, signal
def doom():
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
"""
NO_REPORT = """
from headwater.cli.separate import pipeline
pipeline.to_page = lambda *_, **__: "page"
"""


def contents(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture
def earlier(tmp_path, monkeypatch, mixed):
    """An input, and an output folder from an earlier run."""
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", mixed.observed[:1000, :2])
    Path("out").mkdir()
    for name in ("sources.npy", "model.hw", "report.html"):
        Path("out", name).write_text(f"the earlier {name}")
    return contents(Path("out"))


def python(script, *args, **options):
    command = [sys.executable, "-c", script, *args]
    return subprocess.Popen(command, stdout=-1, stderr=-1, text=True, **options)


IN_JAX = """
from headwater.nets import training
compiled = training.take_steps
training.take_steps = lambda *args: (os.write(1, b"now\\n"), compiled(*args))[1]
"""
# Minutes in one call, during which Python cannot raise KeyboardInterrupt.
IN_A_SAVE = f"""{NO_REPORT}
import hashlib
pipeline.save = lambda *_: (os.write(1, b"now\\n"), hashlib.pbkdf2_hmac("sha1", b"", b"", 2**30))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("hook", "method"), [(IN_JAX, "ima"), (IN_A_SAVE, "linear")], ids=[0, 1])
def test_ctrl_c_ends_a_command_and_leaves_nothing(earlier, hook, method):
    as_in_a_shell = "import os, signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with python(f"{as_in_a_shell}\n{hook}\n{MAIN}", *SEPARATE, method) as process:
        try:
            assert process.stdout.readline() == "now\n"
            time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            error = process.communicate(timeout=20)[1]
        finally:
            process.kill()
    assert (process.returncode, error) == (130, "")
    assert contents(Path("out")) == earlier


def test_an_abandoned_fan_out_stops_its_threads(monkeypatch):
    monkeypatch.setattr(parallel, "_limit", lambda: 2)
    started, ended, finished = threading.Event(), threading.Event(), []

    def task(k):
        if k == 0:
            started.wait(20)
            raise KeyboardInterrupt
        try:
            with progress("Training") as advance:
                for _ in range(1000):
                    started.set()
                    time.sleep(0.01)
                    advance()
            finished.append(k)
        finally:
            ended.set()

    with pytest.raises(KeyboardInterrupt):
        parallel.fan_out(task, range(2), "")
    assert ended.wait(60)
    assert not finished


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_earlier_files(earlier):
    saved = Path(__file__).parents[1] / "saved" / "ica-1.hw"
    save = (
        "import sys, headwater as hw; m = hw.load(sys.argv[1]); doom(); hw.save(m, 'out/model.hw')"
    )
    hook = "pipeline.save = lambda *args, save=pipeline.save: (doom(), save(*args))"
    for process in (
        python(FATAL_WRITES + save, saved),
        python(f"{FATAL_WRITES}{NO_REPORT}{hook}\n{MAIN}", *SEPARATE, "linear"),
    ):
        process.communicate()
        assert process.returncode == -signal.SIGXFSZ
    left = contents(Path("out"))
    assert {name: left[name] for name in left if not str(name).startswith(".")} == earlier
    assert [len(left[name]) for name in left if name.name == "model.hw"].count(300) == 2


@pytest.mark.slow
def test_a_full_disk_leaves_the_earlier_files(earlier, run, monkeypatch, mixed):
    def on_a_full_device(*args, make=tempfile.mkdtemp, **kwargs):
        stage = make(*args, **kwargs)
        Path(stage, "model.hw").symlink_to("/dev/full")
        return stage

    monkeypatch.setattr(tempfile, "mkdtemp", on_a_full_device)
    model = hw.ICA(random_state=0).fit(mixed.observed)
    for path in ("out/model.hw", "new/er/model.hw"):
        with pytest.raises(OSError, match="disk is full") as caught:
            hw.save(model, path)
        assert caught.value.errno == errno.ENOSPC
    error = run(*SEPARATE, "linear", status=2).stderr
    assert error.startswith("Error: out: The disk is full")
    assert error.count("\n") == 1
    assert contents(Path("out")) == earlier
    assert not Path("new").exists()


@pytest.mark.parametrize(("free", "message"), [(0, "disk is full"), (10**9, "requested")])
def test_a_short_write_is_blamed_on_the_disk_only_if_it_is_full(
    tmp_path, monkeypatch, free, message
):
    usage = shutil.disk_usage(tmp_path)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match=message), staged_file(tmp_path / "a.npy"):
        raise OSError("9000 requested and 512 written")  # NumPy's words, with no errno


@pytest.mark.slow
def test_a_read_only_installation_works(earlier, tmp_path):
    """Root ignores permissions, so a file stands wherever a cache folder would have to be made."""
    site, home = tmp_path / "site", tmp_path / "home"
    source, caches = Path(hw.__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, site / "headwater", ignore=caches)
    for blocked in (home, *(p.with_name("__pycache__") for p in site.rglob("__init__.py"))):
        blocked.touch()
    before = contents(site)
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "MPL", "NUMBA_"))}
    env = kept | {"HOME": str(home), "PYTHONPATH": str(site), "NUMBA_OPT": "0"}
    script = f"import headwater; print(headwater.__file__); {MAIN}"
    process = python(script, *SEPARATE, "linear", env=env)
    output, error = process.communicate()
    assert process.returncode == 0, error
    assert output.startswith(str(site))
    assert "<img" in Path("out/report.html").read_text(encoding="utf-8")
    assert contents(site) == before
