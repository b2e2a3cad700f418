"""`$(( ))` and `(( ))`."""

import operator
import re
from collections.abc import Callable

from vmend.deployment.bash.state import State
from vmend.deployment.bash.syntax import Node, parse
from vmend.deployment.values import mark_in, unknown

_BINARY: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "/": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "%": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
    "**": lambda a, b: pow(a, b, 1 << 64),
    "<<": lambda a, b: a << b % 64,
    ">>": lambda a, b: a >> b % 64,
}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "~": operator.invert,
    "!": operator.not_,
}


class _UnknownError(Exception):
    """Its argument is a mark."""


def calculate(expression: str, state: State) -> str:
    """The number as text, or a mark. `$` substitutions have been made already."""
    try:
        return str(_value_of(expression, state, 0))
    except _UnknownError as error:
        mark = str(error.args[0])
    except (ArithmeticError, LookupError, ValueError):
        mark = unknown("arithmetic that vmend cannot work out")
    for names in re.findall(r"(\w+)\s*(?:\+\+|--|[-+*/%]?=(?!=))|(?:\+\+|--)(\w+)", expression):
        state.variables["".join(names)] = mark
    return mark


def _value_of(text: str, state: State, depth: int) -> int:
    if mark := mark_in(text):
        raise _UnknownError(mark)
    text = text.strip() or "0"
    if number := re.fullmatch(r"(?:(\d+)#)?(-?\d\w{0,30})", text):
        base = 16 if text.startswith("0x") else 8 if text.startswith("0") else 10
        return int(number[2], int(number[1] or base))
    tree = parse(f"(( {text} ))")
    if tree.broken or depth > 8:
        raise ValueError(text)
    return [_evaluate(part, state, depth) for part in tree.parts[0].parts][-1]


def _evaluate(node: Node, state: State, depth: int) -> int:
    def value(part: Node) -> int:
        return _evaluate(part, state, depth)

    def store(target: Node, number: int) -> int:
        if not target.text.isidentifier():
            raise ValueError(target.text)
        state.variables[target.text] = str(number)
        return number

    parts = node.parts
    sign = next((child.kind for child in node.children if not child.named), "")
    if node.text.isidentifier():
        return _value_of(state.text(node.text) or "", state, depth + 1)
    if node.kind == "subscript":
        index = _value_of(parts[1].text, state, depth + 1)
        return _value_of(state.array(parts[0].text).get(str(index), ""), state, depth + 1)
    if not parts:
        return _value_of(node.text, state, depth + 1)
    if node.kind == "parenthesized_expression":
        return [*map(value, parts)][-1]
    if node.kind == "ternary_expression":
        return value(parts[1] if value(parts[0]) else parts[2])
    if sign in ("++", "--"):
        before = value(parts[0])
        after = store(parts[0], before + (1 if sign == "++" else -1))
        return before if node.kind == "postfix_expression" else after
    if len(parts) == 1:
        return int(_UNARY[sign](value(parts[0])))
    left, right = parts
    if sign in ("&&", "||"):
        return int(bool(value(right) if bool(value(left)) == (sign == "&&") else sign == "||"))
    if sign == "=":
        return store(left, value(right))
    if sign not in _BINARY:
        return store(left, _wrapped(_BINARY[sign.removesuffix("=")](value(left), value(right))))
    return _wrapped(_BINARY[sign](value(left), value(right)))


def _wrapped(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)
