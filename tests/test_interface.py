"""What is public stays so. After adding to it, run `python -m tests.test_interface` to pin that.

Each line of `interface.txt` is a name, with its parameters if it is called. Those before `*` may be
given by position, and those ending in `=` may be left out. A result's fields are pinned by the way
to them, as in `hw.causal.discover().edges.verdict`, so the classes behind them may be renamed.
"""

import dataclasses
import inspect
import operator
import re
import sys
import typing
from pathlib import Path

import pytest
import typer

import headwater as hw
from headwater.cli import app
from headwater.separate.base import BaseModel

PINNED = Path(__file__).with_name("interface.txt")
PAGES = "\n".join(page.read_text("utf-8") for page in (PINNED.parents[1] / "docs").rglob("*.md"))
SHOWN = {*re.findall(r"[.`](\w+)", PAGES + PINNED.read_text())}  # now, or in an earlier release
# The separators' contract, which is not public yet. mkdocs.yml leaves the same names out.
CONTRACT = {*["assumptions", "by_view", "centre_on", "contribution", "describe", "mixed", "read"]}
CONTRACT |= {
    *["identified", "rebuilt", "refit", "restore", "sample_shape", "state", "unmixed", "view"]
}


def parameters(function):
    words, named = [], []
    for p in inspect.signature(function).parameters.values():
        word = p.name + ("" if p.default is p.empty else "=")
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            named.append("*args=" if p.kind is p.VAR_POSITIONAL else "**options=")
        elif p.name != "self":
            (named if p.kind is p.KEYWORD_ONLY else words).append(word)
    return [*words, "*", *named]


def members(name, kind):
    """A result's fields or another class's constructor, and the methods that Headwater defines."""
    record = dataclasses.is_dataclass(kind) or issubclass(kind, tuple | Exception)
    yield name, [] if record and kind is not hw.causal.Table else parameters(kind)
    own = set(getattr(kind, "__dataclass_fields__", ()))
    for base in kind.__mro__:
        own |= set(vars(base)) if base.__module__.startswith("headwater") else set()
    for member in sorted(own - CONTRACT if issubclass(kind, BaseModel) else own):
        # scikit-learn adds the setters of its metadata requests to each class.
        if not member.startswith("_") and not member.endswith("_request"):
            value = getattr(kind, member, None)
            yield f"{name}.{member}", parameters(value) if callable(value) else []


def classes_in(annotation, module):
    """Headwater's classes that an annotation names, such as the `Edge` of `tuple[Edge, ...]`."""
    if isinstance(annotation, str | typing.ForwardRef):
        words = re.findall(r"\w+", str(annotation))
        return [kind for word in words for kind in classes_in(vars(module).get(word), module)]
    if inspect.isclass(annotation) and annotation.__module__.startswith("headwater"):
        items = [
            item
            for base in getattr(annotation, "__orig_bases__", ())
            for item in typing.get_args(base)
        ]
        return [annotation, *(kind for item in items for kind in classes_in(item, module))]
    parts = () if typing.get_origin(annotation) is typing.Literal else typing.get_args(annotation)
    return [kind for part in parts for kind in classes_in(part, module)]


def fields_of(kind):
    """The annotation of each public field, property and method of a dataclass or named tuple."""
    annotations = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("headwater"):
            annotations |= inspect.get_annotations(base)
            for name, member in vars(base).items():
                function = getattr(member, "fget", None) or getattr(member, "func", member)
                if inspect.isfunction(function):
                    annotations[name] = function.__annotations__.get("return")
    return {name: hint for name, hint in annotations.items() if not name.startswith("_")}


def result_fields(path, kinds, within=()):
    for kind in kinds:
        is_record = dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
        if is_record and kind not in within:
            module = sys.modules[kind.__module__]
            for name, hint in fields_of(kind).items():
                if is_documented(name, kind):
                    yield f"{path}.{name}", []
                    inner = classes_in(hint, module)
                    yield from result_fields(f"{path}.{name}", inner, (*within, kind))


def is_documented(name, kind):
    """Whether a page or the class's own docstring shows the name as code."""
    return name in SHOWN or bool(re.search(rf"^(\w+, )*{name}\b.* :", kind.__doc__ or "", re.M))


def names(prefix, module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from names(f"{prefix}.{name}", value)
        elif inspect.isclass(value):
            yield from members(f"{prefix}.{name}", value)
        else:
            yield f"{prefix}.{name}", parameters(value) if callable(value) else []
            if callable(value):
                returned = inspect.signature(value).return_annotation
                kinds = classes_in(returned, sys.modules[value.__module__])
                yield from result_fields(f"{prefix}.{name}()", kinds)


def interface():
    found = dict(names("hw", hw))
    for name, command in typer.main.get_command(app).commands.items():
        flags = [
            flag + ("" if option.required else "=")
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
            if flag.startswith("-")
        ]
        found[f"headwater-{name}"] = ["*", *flags]
    return found


def still_accepts(old, new):
    """Whether every call that fitted the old parameters fits the new ones, and means the same."""
    if "*" not in old or "*" not in new:
        return old == new
    before, now = ([word.rstrip("=") for word in words] for words in (old, new))
    by_position = old.index("*")
    required = [word for word in new if not word.endswith("=")]
    return (
        before[:by_position] == now[:by_position]
        and set(before) <= set(now)
        and set(required) <= set(old)
    )


def test_nothing_public_is_lost():
    found = interface()
    pinned = {name: words for name, *words in map(str.split, PINNED.read_text().splitlines())}
    broken = {
        name: found.get(name)
        for name, words in pinned.items()
        if name not in found or not still_accepts(words, found[name])
    }
    assert {"hw.ICA.fit", "hw.causal.discover().edges.verdict"} <= set(pinned)
    assert not broken


def test_public_functions_document_their_parameters_and_result():
    lacking = []
    for name, words in interface().items():
        function = name.startswith("hw.") and operator.attrgetter(name[3:])(hw) if words else None
        if function:
            text = inspect.getdoc(function) or ""
            returns = inspect.signature(function).return_annotation not in (None, "None")
            needed = ["Parameters"] * (words != ["*"])
            needed += ["Returns"] * (returns and not inspect.isclass(function))
            if not all(f"{part}\n---" in text.replace("Yields", "Returns") for part in needed):
                lacking.append(name)
    assert not lacking


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("a= b= d= c= * e=", True),
        ("b= a * c=", False),
        ("a * b= c=", False),
        ("a b= * d=", False),
        ("a b * c=", False),
        ("a b= * c= d", False),
    ],
)
def test_what_counts_as_a_break(new, fits):
    assert still_accepts(["a", "b=", "*", "c="], new.split()) == fits


if __name__ == "__main__":
    test_nothing_public_is_lost()
    PINNED.write_text(
        "".join(" ".join([name, *words]) + "\n" for name, words in interface().items())
    )
