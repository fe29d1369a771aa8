"""The methods. This one table drives the exports, loading, `--method`, its options and `auto`.

It imports nothing heavy, since `headwater --help` reads it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal

from headwater.core.result import Settings

# What the audit of the linear model must show for a candidate to be worth fitting.
Symptom = Literal[
    "autocorrelated Gaussians",
    "delays",
    "dependence",
    "auxiliary variable",
    "autocorrelation",
    "any",
]


@dataclass(frozen=True)
class Candidate:
    """A model that `auto` may try, in order of `cost`: 0 without a network, else seconds a fit."""

    title: str
    symptom: Symptom
    cost: float
    settings: Settings = field(default_factory=dict)


@dataclass(frozen=True)
class Method:
    name: str  # as in --method
    title: str
    home: str  # module:class, below headwater.separate
    options: tuple[str, ...] = ()  # those of the command that apply to it
    candidates: tuple[Candidate, ...] = ()
    takes: Literal["a recording", "views", "images"] = "a recording"  # tables too, if images
    settings: Settings = field(default_factory=dict)  # that the name itself implies
    given_auxiliary: Mapping[str, str] = field(default_factory=dict)  # and that one implies
    mimics: tuple[str, ...] = ()  # methods whose mixing it can pass for, which `auto` tries still
    timed: bool = False  # it takes the sampling rate

    def settings_at(self, rate: float | None) -> dict[str, object]:
        return {**self.settings, **({"rate": rate} if self.timed else {})}

    @property
    def linear(self) -> bool:
        """Only linear mixing lets a filter through."""
        return "highpass" in self.options

    @property
    def module(self) -> str:
        return self.home.partition(":")[0]

    @property
    def class_name(self) -> str:
        return self.home.partition(":")[2]

    @property
    def estimator(self) -> Any:
        return getattr(import_module(f"headwater.separate.{self.module}"), self.class_name)


_SIDE = ("auxiliary", "segments")  # the options that give an auxiliary variable
_VIEWS = "_multiview.estimator:MultiViewICA"
METHODS = (
    Method("linear", "linear ICA", "_linear.ica:ICA", ("highpass", *_SIDE)),
    Method(
        "sobi",
        "SOBI",
        "_linear.sobi:SOBI",
        ("highpass", "lags"),
        (Candidate("SOBI", "autocorrelated Gaussians", 0),),
    ),
    Method(
        "adaptive",
        "adaptive ICA",
        "_linear.adaptive:AdaptiveICA",
        ("highpass",),
        (Candidate("Adaptive ICA", "autocorrelation", 0),),
    ),
    Method(
        "convolutive",
        "convolutive ICA",
        "_convolutive.estimator:ConvolutiveICA",
        ("dereverberate",),
        (Candidate("Convolutive ICA", "delays", 0),),
        timed=True,
    ),
    Method(
        "post-nonlinear",
        "post-nonlinear ICA",
        "_flows.post_nonlinear:PostNonlinearICA",
        candidates=(Candidate("Post-nonlinear ICA", "dependence", 6),),
        mimics=("ima",),
    ),
    Method(
        "ima",
        "IMA",
        "_flows.ima:IMA",
        ("strength", "mixing", "principle"),
        (
            Candidate("Conformal IMA", "dependence", 4, {"mixing": "conformal"}),
            Candidate("Free-form IMA", "dependence", 30, {"mixing": "flow"}),
        ),
    ),
    Method(
        "auxiliary",
        "auxiliary ICA",
        "_flows.conditional:AuxiliaryICA",
        (*_SIDE, "objective", "mixing"),
        (Candidate("Auxiliary ICA", "auxiliary variable", 20),),
    ),
    Method(
        "temporal",
        "temporal ICA",
        "_flows.conditional:TemporalICA",
        ("objective", "lags"),
        (Candidate("Temporal ICA", "autocorrelation", 20),),
    ),
    Method(
        "vae",
        "VAE",
        "_autoencoders.estimators:VAE",
        (*_SIDE, "prior", "precision", "beta", "total_correlation"),
        takes="images",
        given_auxiliary={"prior": "conditional"},
    ),
    Method(
        "wae",
        "WAE",
        "_autoencoders.estimators:WAE",
        ("strength", "prior", "penalty"),
        takes="images",
    ),
    Method(
        "causal",
        "causal ICA",
        "_causal.estimator:CausalICA",
        (*_SIDE, "mixing", "control"),
        takes="images",
    ),
    Method("linear", "multi-view ICA", _VIEWS, ("highpass",), (), "views", {"mixing": "linear"}),
    Method(
        "nonlinear",
        "multi-view ICA",
        _VIEWS,
        ("objective",),
        (Candidate("Nonlinear mixing", "any", 25),),
        "views",
    ),
)


@dataclass(frozen=True)
class Setting:
    """A command-line option that some methods pass on to their estimator, under the same name."""

    kind: type | tuple[str, ...]  # or the choices
    help: str
    least: float | None = None


SETTINGS = {
    "objective": Setting(("likelihood", "contrastive"), "what to optimise; by default likelihood"),
    "strength": Setting(float, "the weight of the penalty", 0),
    "mixing": Setting(
        ("auto", "linear", "conformal", "flow", "nonlinear"), "the family of maps; by default auto"
    ),
    "principle": Setting(("orthogonality", "distortion"), "what a flow's penalty asks for"),
    "control": Setting(str, "the condition without an intervention; by default the first"),
    "lags": Setting(int, "how many earlier rows to use", 1),
    "dereverberate": Setting(bool, "take out each source's late echoes"),
    "prior": Setting(("normal", "laplace", "uniform", "learned"), "the prior; by default normal"),
    "precision": Setting(float, "one over the noise's variance; by default learned"),
    "beta": Setting(float, "the KL term's weight; by default 1"),
    "total_correlation": Setting(float, "the weight of a penalty on it; by default 0"),
    "penalty": Setting(("mmd", "adversarial", "ram-mc"), "the divergence; by default mmd"),
}


def methods(views: bool) -> dict[str, Method]:
    """Those for several views, or those for one, by name. The first is the simplest."""
    return {method.name: method for method in METHODS if (method.takes == "views") == views}
