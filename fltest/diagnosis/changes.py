"""The single changes that can be made to a definition's steps.

A step may be dropped, swapped with another, or given a wrong sign or operand. Each change is compiled, so that
`steps.py` can test whether it gives the server's result.
"""

import ast
import copy
import functools
import itertools
from collections.abc import Collection, Iterator
from types import CodeType
from typing import NamedTuple

from fltest._base.causes import CATALOGUE, WRONG_MODEL, Cause
from fltest.strategies import STRATEGIES
from fltest.strategies._steps import ARRAYS, SHARES, Step

# Where several changes give the same arrays, the first of these kinds names the cause.
_KINDS = {
    "dropped": ("is left out", "Put that step back."),
    "forgotten": ("starts afresh in every round", "Keep its state from round to round."),
    "sign": ("has a wrong sign", "Correct the sign, as the message shows."),
    "term": ("lacks a part", "Complete the formula, as the message shows."),
    "operand": ("is built from a wrong quantity", "Use the quantity that the message names."),
    "swapped": ("comes after a step that should follow it", "Put the two steps into the definition's order."),
    "rate": ("applies the learning rate a second time", "Apply the rate once."),
    "late": ("is left out in the first round", "Apply it from the first round on."),
}
_FLIPPED = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.USub: ast.UAdd}
_FAMILIES = {
    kind: Cause(f"<step>_{kind}", f"One step of the definition {what}.", WRONG_MODEL, fix)
    for kind, (what, fix) in _KINDS.items()
}


def step_cause(step: str, kind: str) -> Cause:
    """Return the cause of one kind of change to a step, such as `momentum_forgotten`."""
    name, (what, fix) = f"{step.replace(' ', '_')}_{kind}", _KINDS[kind]
    return CATALOGUE.get(name) or Cause(
        name, f"The definition's {step} {what}.", WRONG_MODEL, fix, family=_FAMILIES[kind]
    )


def declare_step_causes() -> None:
    """Enter every step's causes into the catalogue. A run needs only those of its own strategy."""
    for definition in STRATEGIES.values():
        switches = {name: True for name, field in definition.model_fields.items() if field.default is False}
        for step in (*definition().steps(), *definition(**switches).steps()):
            for kind in _KINDS:
                step_cause(step.name, kind)


class Change(NamedTuple):
    """One changed definition. `code` computes one round of it."""

    cause: Cause
    message: str
    code: CodeType


def compiled(formulas: Collection[str]) -> CodeType:
    """Return the code that computes one round from these formulas."""
    return compile("\n".join(formulas), "<steps>", "exec")


@functools.cache
def changes_of(steps: tuple[Step, ...], parameters: tuple[str, ...]) -> list[Change]:
    """Return every single change to the steps. `parameters` names the strategy's numbers."""
    formulas = [step.formula for step in steps]
    used = {node.id for node in ast.walk(ast.parse("\n".join(formulas))) if isinstance(node, ast.Name)}
    kinds = [
        {name: words for name, words in ARRAYS.items() if name in used},
        SHARES,
        {name: name for name in parameters if name in used},
    ]
    found = [
        (kind, step, message, [*formulas[:place], formula, *formulas[place + 1 :]])
        for place, step in enumerate(steps)
        for kind, message, formula in _changes_to(step, kinds, has_rate="eta" in used)
    ]
    for first, second in itertools.combinations(range(len(steps)), 2):
        moved = [*formulas[:first], formulas[second], *formulas[first:second], *formulas[second + 1 :]]
        message = f"the {steps[second].name} comes before the {steps[first].name}, not after it"
        found.append(("swapped", steps[first], message, moved))
    found.sort(key=lambda one: list(_KINDS).index(one[0]))
    return [Change(step_cause(step.name, kind), text, compiled(code)) for kind, step, text, code in found]


def _changes_to(step: Step, kinds: list[dict[str, str]], *, has_rate: bool) -> Iterator[tuple[str, str, str]]:
    """The kind, a sentence, and the formula in the step's place."""
    the, (target, _, source) = f"the {step.name}", step.formula.partition(" = ")
    yield "dropped", f"{the} is left out", step.without
    if step.state:
        yield "forgotten", f"{the} starts afresh in every round", f"{step.state}; {step.formula}"
        yield "late", f"{the} is left out in the first round", f"if t > 1: {step.formula}"
    if target == "d":
        yield "sign", f"{the} has the wrong sign", f"d = -({source})"
    if target == "d" and has_rate:
        yield "rate", f"{the} is multiplied by eta as well, so that the rate is applied twice", f"d = eta * ({source})"
    tree = ast.parse(source, mode="eval")
    for kind, what, changed in _changes_in(tree, kinds):
        formula = f"{target} = {ast.unparse(changed)}"
        yield kind, f"{the} {what}: {formula}, not {target} = {ast.unparse(tree)}", formula


def _changes_in(tree: ast.Expression, kinds: list[dict[str, str]]) -> Iterator[tuple[str, str, ast.AST]]:
    nodes = list(ast.walk(tree.body))
    for words in kinds:
        for right, wrong in itertools.permutations(words, 2):
            uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == right]
            for some in [uses, *([use] for use in uses)] if len(uses) > 1 else [uses] * len(uses):
                what = f"is built from {words[wrong]}, not from {words[right]}"
                yield "operand", what, _with(tree, dict.fromkeys(some, ast.Name(wrong)))
    for node in nodes:
        flipped = copy.copy(node)
        if isinstance(flipped, ast.BinOp | ast.UnaryOp) and type(flipped.op) in _FLIPPED:
            flipped.op = _FLIPPED[type(flipped.op)]()  # type: ignore[assignment]
            yield "sign", "has a sign flipped", _with(tree, {node: flipped})
        elif isinstance(flipped, ast.Compare):
            flipped.ops = [ast.Gt()]
            yield "sign", "has a comparison reversed", _with(tree, {node: flipped})
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            yield "sign", "has a sign flipped", _with(tree, {node: ast.BinOp(node.right, ast.Sub(), node.left)})
        parts = [node.left, node.right] if isinstance(node, ast.BinOp) else getattr(node, "args", [])
        for part in parts:
            yield "term", "lacks a part", _with(tree, {node: part})


def _with(tree: ast.AST, replacements: dict[ast.AST, ast.AST]) -> ast.AST:
    """A copy of the tree with these nodes replaced: deepcopy takes them for copies that it has made."""
    return copy.deepcopy(tree, {id(old): new for old, new in replacements.items()})
