import subprocess
import sys

import grimp
import pytest

import headwater as hw


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--help", "separate"),
        ("separate x.csv --out o --lags 2", "--lags does not apply"),
        ("separate x.csv --out o --audit fast", "'none', 'quick', 'full'"),
    ],
)
def test_help_and_mistyped_options_import_nothing_heavy(words, said):
    command = [sys.executable, "-X", "importtime", "-m", "headwater", *words.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert said in result.stdout + result.stderr
    assert "typer" in loaded
    assert not loaded & {"numpy", "scipy", "pandas", "sklearn", "numba", "matplotlib", "jax"}


def test_public_names_exist():
    assert all(getattr(hw, name) is not None for name in hw.__all__)
    with pytest.raises(AttributeError):
        _ = hw.FastICA


def test_no_package_imports_the_private_modules_of_another():
    graph = grimp.build_graph("headwater", cache_dir=None)
    trespasses = [
        (importer, module)
        for module in graph.modules
        if "._" in module
        for importer in graph.find_modules_that_directly_import(module)
        if importer != "headwater" and importer.split(".")[1] != module.split(".")[1]
    ]
    assert not trespasses
