"""The language of equations: text to a tree and back. Nothing is ever run as Python."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from headwater.core.errors import InputError

MAX_CHARACTERS, MAX_NESTING = 1_000_000, 40
KEYWORDS = ("and", "or", "not")
NAME = re.compile(r"[^\W\d]\w*")
_TOKEN = re.compile(
    r"\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)|(?P<name>[^\W\d]\w*)"
    r"""|(?P<text>'[^']*'|"[^"]*")|(?P<symbol>\*\*|[<>=!]=|\S))"""
)
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_TYPOGRAPHY = str.maketrans("−–×·", "--**")
_HINTS = {"=": "To compare, write ==.", "&": "Write and.", "|": "Write or.", "!": "Write not."}
_HINTS |= {"if": "Write where(condition, a, b).", "~": "Write not."}


class Node(NamedTuple):
    """`value` is a number, name or function, or for a chain the operator before each argument."""

    op: str
    args: tuple["Node", ...] = ()
    value: Any = None


def number(value: float) -> Node:
    return Node("number", (), float(value))


def name(text: str) -> Node:
    return Node("name", (), text)


def _times(weight: float, node: Node) -> Node:
    if weight == 1:
        return node
    if 1e-6 < weight < 0.5 and 1 / round(1 / weight) == weight:
        return Node("product", (node, number(round(1 / weight))), ("*", "/"))
    return Node("product", (number(weight), node), ("*", "*"))


def weighted_sum(terms: Iterable[tuple[str, float]], constant: float = 0.0) -> Node:
    signed = [(weight, _times(abs(weight), name(term))) for term, weight in terms if weight]
    if constant or not signed:
        signed.append((constant, number(abs(constant))))
    if len(signed) == 1 and signed[0][0] >= 0:
        return signed[0][1]
    return Node("sum", tuple(n for _, n in signed), tuple("-" if w < 0 else "+" for w, _ in signed))


def walk(node: Node) -> Iterator[Node]:
    stack = [node]
    while stack:
        yield (top := stack.pop())
        stack.extend(reversed(top.args))


def names_in(node: Node) -> list[str]:
    return list(dict.fromkeys(part.value for part in walk(node) if part.op == "name"))


def substitute(node: Node, replacements: Mapping[str, Node]) -> Node:
    if node.op == "name":
        return replacements.get(node.value, node)
    return node._replace(args=tuple(substitute(arg, replacements) for arg in node.args))


class _Parser:
    def __init__(self, text: str, place: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise InputError(
                f"{place} has {len(text):,} characters and the limit is {MAX_CHARACTERS:,}. "
                "Split it into definitions."
            )
        self.text, self.place, self.at, self.depth = text, place, 0, 0
        found = _TOKEN.finditer(text.translate(_TYPOGRAPHY).rstrip())
        self.tokens = [
            (str(m.lastgroup), m[m.lastindex or 0], m.start(m.lastindex or 0)) for m in found
        ]
        self.tokens.append(("end", "", len(text)))

    def fail(self, expected: str) -> InputError:
        kind, token, column = self.tokens[self.at]
        found = "the end" if kind == "end" else repr(token[:20])
        missing = kind in ("name", "number") and self.at and self.tokens[self.at - 1][0] == "number"
        hint = _HINTS.get(token, "Write * to multiply." if missing else "")
        return InputError(
            f"{self.place}, character {column + 1} of "
            f"{self.text[max(column - 40, 0) : column + 40]!r}: "
            f"expected {expected}, but found {found}. {hint}".rstrip()
        )

    def accept(self, *tokens: str) -> str | None:
        if (token := self.tokens[self.at][1]) not in tokens:
            return None
        self.at += 1
        return token

    def expect(self, token: str, what: str = "") -> None:
        if self.accept(token) is None:
            raise self.fail(what or repr(token))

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

    def chain(self, op: str, symbols: tuple[str, ...], rule: Callable[[], Node]) -> Node:
        args, between = [rule()], [symbols[0]]
        while symbol := self.accept(*symbols):
            between.append(symbol)
            args.append(rule())
        return args[0] if len(args) == 1 else Node(op, tuple(args), tuple(between))

    def expression(self) -> Node:
        return self.chain("or", ("or",), lambda: self.chain("and", ("and",), self.negation))

    def negation(self) -> Node:
        if self.accept("not"):
            return Node("not", (self.nested(self.negation),))
        return self.chain("compare", _COMPARISONS, self.sum)

    def sum(self) -> Node:
        return self.chain(
            "sum", ("+", "-"), lambda: self.chain("product", ("*", "/", "%"), self.unary)
        )

    def unary(self) -> Node:
        if sign := self.accept("-", "+"):
            return Node("sum", (self.nested(self.unary),), (sign,))
        base = self.atom()
        return Node("power", (base, self.nested(self.unary))) if self.accept("**", "^") else base

    def atom(self) -> Node:
        kind, token, _ = self.tokens[self.at]
        if self.accept("("):
            inner = self.nested(self.expression)
            self.expect(")")
            return inner
        if kind == "number" and not math.isfinite(float(token)):
            raise self.fail("a number below 1e308")
        if kind not in ("number", "name", "text") or token in KEYWORDS:
            raise self.fail("a number, a name or '('")
        self.at += 1
        if kind != "name":
            return number(float(token)) if kind == "number" else Node("text", (), token[1:-1])
        if not self.accept("("):
            return name(token)
        args: list[Node] = []
        listed = self.accept("[")  # as in categorical([0.2, 0.8])
        while self.tokens[self.at][1] != ")" and (not args or self.accept(",")):
            args.append(self.nested(self.expression))
        if listed:
            self.expect("]")
        self.expect(")", "',' or ')'")
        return Node("call", tuple(args), token)


def parse(text: str, place: str) -> Node:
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
    while parser.tokens[parser.at][1] != ")" and (not settings or parser.accept(",")):
        kind, target, _ = parser.tokens[parser.at]
        if kind != "name" or target in settings:
            raise parser.fail("a variable that is not set yet")
        parser.at += 1
        parser.expect("=")
        settings[target] = parser.expression()
    parser.expect(")", "',' or ')'")
    parser.expect("", "the end")
    return settings


_BINDING = {"or": 1, "and": 2, "not": 3, "compare": 4, "sum": 5, "product": 6, "power": 7}


def spell(value: float, digits: int | None = None) -> str:
    """A number as text: exactly, or to so many digits."""
    return (repr(value + 0.0) if digits is None else f"{value + 0.0:.{digits}g}").removesuffix(".0")


def show(node: Node, digits: int | None = None) -> str:
    """Text that parses to an expression with the same value."""

    def part(arg: Node) -> str:
        binding = 5 if arg.op == "number" and arg.value < 0 else _BINDING.get(arg.op, 9)
        return f"({show(arg, digits)})" if binding <= _BINDING[node.op] else show(arg, digits)

    match node.op:
        case "number":
            return spell(node.value, digits)
        case "name":
            return str(node.value)
        case "text":
            return f'"{node.value}"' if "'" in node.value else f"'{node.value}'"
        case "call" | "python" | "table":
            title = node.value if node.op == "call" else f"<{node.op}>"
            return f"{title}({', '.join(show(arg, digits) for arg in node.args)})"
        case "not":
            return f"not {part(node.args[0])}"
        case "power":
            return "**".join(map(part, node.args))
    gap = "" if node.op == "product" else " "
    rest = (
        f"{gap}{s}{gap}{part(arg)}" for s, arg in zip(node.value[1:], node.args[1:], strict=True)
    )
    first = part(head := node.args[0])
    if node.value[0] == "-":
        # A leading minus binds to the first factor. That is harmless for * and /, but not for %.
        first = f"-({first})" if head.op == "product" and "%" in head.value else f"-{first}"
    return first + "".join(rest)
