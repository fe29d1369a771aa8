"""The language of equations: text to a tree and back. Nothing is ever run as Python."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from headwater.causal._scm.refusals import check_limit
from headwater.core.errors import InputError

MAX_CHARACTERS = 1_000_000
MAX_NESTING = 40  # keeps every recursion over a tree within Python's limit
KEYWORDS = ("and", "or", "not")
NAME = re.compile(r"[^\W\d]\w*")
_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)|(?P<name>[^\W\d]\w*)"
    r"""|(?P<text>'[^']*'|"[^"]*")|(?P<symbol>\*\*|[<>=!]=|\S)"""
)
_TYPOGRAPHY = str.maketrans("−–×·", "--**")  # as pasted from a paper
_HINTS = {
    "=": "To compare, write ==.",
    "&": "Write and.",
    "|": "Write or.",
    "!": "Write not.",
    "~": "Write not.",
    "if": "Write where(condition, a, b).",
}
# Each kind of operation with its symbols, from the one that binds least to the one that binds most.
_SYMBOLS = {
    "or": ("or",),
    "and": ("and",),
    "not": ("not",),
    "compare": ("<", "<=", ">", ">=", "==", "!="),
    "sum": ("+", "-"),
    "product": ("*", "/", "%"),
    "power": ("**", "^"),
}
_BINDING = list(_SYMBOLS)


class Node(NamedTuple):
    """An expression. What `value` holds depends on `op`.

    - "number", "name", "text": the number, the name, or a state's name.
    - "call": the name of a function or a distribution. "python": a user's function.
    - "draw": a standard `Distribution`. "table": a `Table`. The arguments are its parents,
      whatever they were called when it was made.
    - "sum", "product", "compare", "and", "or": the symbol before each argument.
    - "not", "power": nothing.
    """

    op: str
    args: tuple["Node", ...] = ()
    value: Any = None


Nodes = Mapping[str, Node]


def number(value: float) -> Node:
    return Node("number", (), float(value))


def name(text: str) -> Node:
    return Node("name", (), text)


def is_name(text: object) -> bool:
    return isinstance(text, str) and bool(NAME.fullmatch(text)) and text not in KEYWORDS


def identity(names: Iterable[str]) -> dict[str, Node]:
    return {key: name(key) for key in names}


def combine(left: Node, symbol: str, right: Node) -> Node:
    """Two expressions joined by an operator, as in combine(a, "*", b)."""
    op = next(op for op, symbols in _SYMBOLS.items() if symbol in symbols)
    return Node(op, (left, right), (_SYMBOLS[op][0], symbol))


def _times(weight: float, node: Node) -> Node:
    if weight == 1:
        return node
    if 1e-6 < weight < 0.5 and 1 / round(1 / weight) == weight:  # a third reads better as x/3
        return combine(node, "/", number(round(1 / weight)))
    return combine(number(weight), "*", node)


def weighted_sum(terms: Iterable[tuple[str | Node, float]], constant: float = 0.0) -> Node:
    """The sum of names or expressions, each times its weight, as a person would write it."""
    signed = [
        (weight, _times(abs(weight), name(term) if isinstance(term, str) else term))
        for term, weight in terms
        if weight
    ]
    if constant or not signed:
        signed.append((constant, number(abs(constant))))
    weights, parts = zip(*signed, strict=True)
    signs = tuple("-" if weight < 0 else "+" for weight in weights)
    return parts[0] if signs == ("+",) else Node("sum", parts, signs)


def walk(*nodes: Node) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from walk(*node.args)


def names_in(*nodes: Node) -> list[str]:
    return list(dict.fromkeys(part.value for part in walk(*nodes) if part.op == "name"))


def substitute(node: Node, replacements: Nodes) -> Node:
    if node.op == "name":
        return replacements.get(node.value, node)
    return node._replace(args=tuple(substitute(arg, replacements) for arg in node.args))


def renamed(node: Node, names: Mapping[str, str]) -> Node:
    return substitute(node, {old: name(new) for old, new in names.items()})


def substitute_all(nodes: Nodes, replacements: Nodes) -> dict[str, Node]:
    return {key: substitute(node, replacements) for key, node in nodes.items()}


class _Parser:
    """Recursive descent. `kind` and `token` describe the token that comes next."""

    def __init__(self, text: str, place: str) -> None:
        check_limit(
            f"{place} has", len(text), "characters", MAX_CHARACTERS, "Split it into definitions."
        )
        self.text = text
        self.place = place
        self.matches = _TOKEN.finditer(text.translate(_TYPOGRAPHY))
        self.depth = 0
        self.kind = self.token = ""
        self.advance()

    def advance(self) -> str:
        """Move past a token, and give it."""
        passed = self.token
        self.after_number = self.kind == "number"
        match = next(self.matches, None)
        self.kind = str(match.lastgroup) if match else "end"
        self.token = match[0] if match else ""
        self.column = match.start() if match else len(self.text)
        return passed

    def fail(self, expected: str) -> InputError:
        juxtaposed = self.after_number and self.kind in ("name", "number")
        hint = _HINTS.get(self.token, "Write * to multiply." if juxtaposed else "")
        nearby = self.text[max(self.column - 40, 0) : self.column + 40]
        return InputError(
            f"{self.place}, character {self.column + 1} of {nearby!r}: expected {expected}, but "
            f"found {repr(self.token[:20]) if self.token else 'the end'}. {hint}".rstrip()
        )

    def accept(self, *tokens: str) -> str:
        return self.advance() if self.token in tokens else ""

    def expect(self, token: str, description: str = "") -> None:
        if self.token != token:
            raise self.fail(description or repr(token))
        self.advance()

    def nested(self, rule: Callable[[], Node]) -> Node:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise InputError(
                f"{self.place} is nested more than {MAX_NESTING} deep, which is the limit. "
                "Split it into definitions."
            )
        node = rule()
        self.depth -= 1
        return node

    def expression(self, level: int = 0) -> Node:
        """An expression whose operators bind at least as much as those of this level."""
        op = _BINDING[level]
        if op == "power":
            return self.power()
        if op == "not" and self.accept("not"):
            return Node("not", (self.nested(lambda: self.expression(level)),))
        args = [self.expression(level + 1)]
        symbols = [_SYMBOLS[op][0]]
        while op != "not" and self.token in _SYMBOLS[op]:
            symbols.append(self.advance())
            args.append(self.expression(level + 1))
        return Node(op, tuple(args), tuple(symbols)) if args[1:] else args[0]

    def power(self) -> Node:
        if sign := self.accept("-", "+"):
            return Node("sum", (self.nested(self.power),), (sign,))
        base = self.atom()
        return Node("power", (base, self.nested(self.power))) if self.accept("**", "^") else base

    def atom(self) -> Node:
        if self.accept("("):
            inner = self.nested(self.expression)
            self.expect(")")
            return inner
        if self.kind == "number":
            if math.isinf(float(self.token)):
                raise self.fail("a number below 1e308")
            return number(float(self.advance()))
        if self.kind == "text":
            return Node("text", (), self.advance()[1:-1])
        if self.kind != "name" or self.token in KEYWORDS:
            raise self.fail("a number, a name or '('")
        word = self.advance()
        if not self.accept("("):
            return name(word)
        args: list[Node] = []
        bracketed = self.accept("[")  # as in categorical([0.2, 0.8])
        while self.token != ")" and (not args or self.accept(",")):
            args.append(self.nested(self.expression))
        if bracketed:
            self.expect("]")
        self.expect(")", "',' or ')'")
        return Node("call", tuple(args), word)


def parse(text: str, place: str) -> Node:
    """`place` says in messages where the text comes from."""
    parser = _Parser(text, place)
    node = parser.expression()
    parser.expect("", "an operator or the end")
    return node


def parse_do(text: str, place: str) -> dict[str, Node]:
    """The settings in `do(X=1, Y=a)`."""
    parser = _Parser(text, place)
    settings: dict[str, Node] = {}
    parser.expect("do", "'do(', as in do(X=1)")
    parser.expect("(")
    while parser.token != ")" and (not settings or parser.accept(",")):
        if parser.kind != "name" or parser.token in settings:
            raise parser.fail("a variable that is not set yet")
        target = parser.advance()
        parser.expect("=")
        settings[target] = parser.expression()
    parser.expect(")", "',' or ')'")
    parser.expect("", "the end")
    return settings


def spell(value: float, digits: int | None = None) -> str:
    """A number as text: exactly, or to so many digits."""
    value = float(value) + 0.0  # -0.0 becomes 0.0
    return f"{value:.{digits}g}" if digits else repr(value).removesuffix(".0")


def show(node: Node, digits: int | None = None) -> str:
    """Text that parses to an expression with the same value."""
    op, args, value = node
    if op == "number":
        return spell(value, digits)
    if op == "name":
        return value
    if op == "text":
        return f'"{value}"' if "'" in value else f"'{value}'"
    parts = [show(arg, digits) for arg in args]
    if op not in _BINDING:
        return f"{value if op == 'call' else f'<{op}>'}({', '.join(parts)})"
    for k, arg in enumerate(args):
        inner = "sum" if arg.op == "number" and arg.value < 0 else arg.op
        if inner in _BINDING[: _BINDING.index(op) + 1]:
            parts[k] = f"({parts[k]})"
    if op == "not":
        return f"not {parts[0]}"
    if op == "power":
        return "**".join(parts)
    if value[0] == "-":
        # A leading minus binds to the first factor. That is harmless for * and /, but not for %.
        parts[0] = f"-({parts[0]})" if "%" in parts[0] else f"-{parts[0]}"
    words = [word for pair in zip(value, parts, strict=True) for word in pair]
    return ("" if op == "product" else " ").join(words[1:])
