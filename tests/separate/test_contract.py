"""Every method in the registry keeps the contract. Other files test what each one finds."""

import inspect
import json
import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from sklearn.base import BaseEstimator
from sklearn.utils import estimator_checks

import headwater as hw
from headwater.core import arrays
from headwater.core.validation import Observed
from headwater.nets import training
from headwater.separate import registry
from headwater.separate._autoencoders import fitting as guides
from headwater.separate.contract import Assumptions, Estimator, cleaned, sources_of
from headwater.separate.runs import as_runs

pytestmark = pytest.mark.filterwarnings("ignore")
EACH = pytest.mark.parametrize(
    "method", registry.METHODS, ids=lambda method: f"{method.class_name}-{method.name}"
)
TRUTH, X, U = hw.datasets.segments(2, 8, 100, layers=1, random_state=0)
X = X @ [[1, 0.5], [-0.3, 1]]
VIEWS = [X + noise for noise in np.random.default_rng(0).normal(size=(2, *X.shape))]
FURTHER_CHECKS = [
    "check_set_output_transform",
    "check_set_output_transform_pandas",
    "check_global_output_transform_pandas",
    "check_transformer_get_feature_names_out",
    "check_transformer_get_feature_names_out_pandas",
    "check_dataframe_column_names_consistency",
    "check_get_feature_names_out_error",
]
# The rest of scikit-learn's checks pass one table, which is not a list of views.
CHECKS_WITHOUT_DATA = [
    "check_estimator_cloneable",
    "check_estimator_repr",
    "check_no_attributes_set_in_init",
    "check_parameters_default_constructible",
    "check_get_params_invariance",
    "check_set_params",
    "check_mixin_order",
    "check_valid_tag_types",
]


@pytest.fixture(autouse=True)
def untrained(monkeypatch):
    """The contract does not depend on training, which would compile for every shape."""

    def stand_still(objective, layout, batch, state, *_):
        return state, np.zeros((training.RUN, 2, batch))

    monkeypatch.setattr(training, "take_steps", stand_still)
    monkeypatch.setattr(training.Rows, "stacked", lambda *_: {})
    monkeypatch.setattr(guides, "independent", lambda codes, rng: codes)
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def small(method, n_components=None):
    model = method.estimator(n_components, **method.settings, random_state=0)
    if "n_init" in model.get_params():
        model.set_params(n_init=1, max_iter=2)
    return model


def arguments(method):
    if method.takes == "views":
        return VIEWS, None
    return X, U if small(method).__sklearn_tags__().target_tags.required else None


@pytest.mark.slow
@EACH
def test_scikit_learn_checks(method):
    model = small(method, None if method.linear else 2)
    if method.takes != "views":
        estimator_checks.check_estimator(model)
    for check in CHECKS_WITHOUT_DATA if method.takes == "views" else FURTHER_CHECKS:
        getattr(estimator_checks, check)(method.class_name, model)


@pytest.mark.slow
def test_scikit_learn_checks_of_the_search():
    estimator_checks.check_estimator(hw.AutoICA(random_state=0))


@pytest.mark.slow
@EACH
def test_it_saves_loads_audits_and_plots(method, tmp_path):
    data, u = arguments(method)
    model = small(method).fit(data, u)
    assert isinstance(model, Estimator)
    assert getattr(hw, method.class_name) is type(model)
    hw.save(model, tmp_path / "m.hw")
    loaded, rows = hw.load(tmp_path / "m.hw"), model.read(data)
    np.testing.assert_array_equal(loaded.transform(data), model.transform(data))
    assert (loaded.assumptions(), loaded.describe()) == (model.assumptions(), model.describe())
    assert cleaned(loaded, rows, [0]).shape == rows.values.shape
    np.testing.assert_allclose(cleaned(loaded, rows, []), rows.values, atol=1e-9)

    result = hw.audit(loaded, data, u, n_splits=2)
    assert len(result.verdicts) == 2
    assert (result.purity_lower <= result.purity).all()
    json.dumps(result.to_dict(), allow_nan=False)
    figure = (hw.plot.views if method.takes == "views" else hw.plot.sources)(
        loaded, data, audit=result
    )
    drawn = figure.axes[0].lines[0].get_ydata()
    plt.close(figure)
    assert np.isfinite(drawn).all()


@pytest.mark.slow
@EACH
def test_the_command_runs_it(method, run):
    data, u = arguments(method)
    files = {"a.npy": VIEWS[0], "b.npy": VIEWS[1]} if method.takes == "views" else {"a.npy": data}
    for name, values in files.items():
        np.save(name, values)
    joining = ["--as", "views"] * (method.takes == "views")
    options = ["--method", method.name, "--out", "out", "--json", *joining]
    options += ["--segments", 8] * (u is not None) + ["--max-iter", 2] * (not method.linear)
    result = json.loads(run("separate", *files, *options).stdout)
    assert (result["method"], len(result["purity"])) == (method.name, 2)
    assert "Component 1" in Path("out/report.html").read_text(encoding="utf-8")
    run("apply", "out/model.hw", *files, *joining, "--out", "again.npy")
    written = np.load("out/sources.shared.npy" if joining else "out/sources.npy")
    np.testing.assert_allclose(np.load("again.npy"), written, atol=1e-9)


@EACH
def test_its_options_exist(method):
    for name in set(method.options) - {"highpass", "auxiliary", "segments"}:
        assert name in registry.SETTINGS
        assert name in small(method).get_params()
    assert re.search(rf"import {method.class_name} as ", inspect.getsource(hw))


class Echoing(BaseEstimator):
    """Undoes an echo three rows late in channel 0, and so needs neighbouring rows."""

    n_components_ = 2

    def read(self, X):
        return as_runs(X)

    def __sklearn_is_fitted__(self):
        return True

    def fit(self, X):
        return self

    def assumptions(self, criteria=None):
        return Assumptions(frozenset({"shape"}), "filter", context=3)

    def unmixed(self, run):
        return run - 0.8 * np.pad(run[:, 1:], ((3, 0), (0, 1)))[: len(run)]

    def contribution(self, run, components):
        return self.unmixed(run) * np.isin([0, 1], components)

    def refit(self, data, side, seed):
        return self


def test_a_separator_is_given_the_neighbouring_rows_that_it_needs(rng, monkeypatch):
    truth = rng.laplace(size=(60_000, 2))
    x = truth + 0.8 * np.pad(truth[:, 1:], ((3, 0), (0, 1)))[:-3]
    assert hw.audit(Echoing(), x).usable == [0, 1]
    monkeypatch.setattr(arrays, "_BLOCK_CELLS", 100)
    np.testing.assert_allclose(sources_of(Echoing(), Observed(x[:999], None)), truth[:999])
    joined = sources_of(Echoing(), as_runs([x[:500], x[500:999]]))
    np.testing.assert_array_equal(joined[500:503], x[500:503])  # nothing crosses a join
