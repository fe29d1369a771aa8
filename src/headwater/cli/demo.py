"""`headwater demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from headwater.cli import options as shared
from headwater.cli.console import say, say_json, say_wrapped
from headwater.cli.separate.command import show

if TYPE_CHECKING:
    from headwater.cli.separate.demo import Demo

_STORIES = {
    "linear": "Six sensors hear a pulse, a hum, a sawtooth, bursts and two Gaussian noises. No "
    "method can tell the two noises apart, and the audit should say so.",
    "curved": "Three sensors see sources A, B and C through a nonlinear map. Linear ICA should "
    "fail, the audit should catch that, and IMA should find them.",
    "room": "Two microphones hear two synthetic voices in a room. Linear ICA should fail on the "
    "echoes, and convolutive ICA should part the voices. Listen to them in the report.",
}


def _show(result: "Demo") -> None:
    say()
    show(result.separation)
    for title, score in result.scores.items():
        say(f"\nOf {title}, against the true sources, which neither the fit nor the audit saw:")
        for k, (verdict, truth, correlation) in enumerate(score):
            say(f"{k:>9}  {verdict:<9}  correlation {correlation:.3f} with {truth}")


def _as_dict(result: "Demo") -> dict[str, Any]:
    keys = ("verdict", "source", "correlation")
    scores = {
        title: [dict(zip(keys, row, strict=True)) for row in score]
        for title, score in result.scores.items()
    }
    return result.separation.to_dict() | {"truth": scores}


def demo(
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Where to write; by default a new folder, headwater-demo."),
    ] = None,
    seed: shared.Seed = 0,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Separate, audit and report three problems with known answers: linear, curved and a room."""
    from headwater.cli.separate import demo as scenes

    folder = scenes.demo_folder(out, force)
    runs = {"linear": scenes.linear_demo, "curved": scenes.nonlinear_demo, "room": scenes.room_demo}
    if json:
        results = {name: run(folder, seed) for name, run in runs.items()}
        written = [path for result in results.values() for path in result.separation.written]
        say_json({name: _as_dict(result) for name, result in results.items()}, *written)
        return
    for number, (name, run) in enumerate(runs.items(), 1):
        if number > 1:
            say()
        say_wrapped(f"{number}. {_STORIES[name]}")
        _show(run(folder, seed))
