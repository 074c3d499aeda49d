"""Small mechanical changes to a Python file. mutmut would leave out tables, properties and context managers."""

import ast
import copy
from collections import Counter
from dataclasses import dataclass

OPPOSITES = {ast.Eq: ast.NotEq, ast.Is: ast.IsNot, ast.In: ast.NotIn, ast.Lt: ast.GtE, ast.Gt: ast.LtE}
OPPOSITES |= {ast.And: ast.Or, ast.Add: ast.Sub, ast.Mult: ast.FloorDiv}
OPPOSITES |= {after: before for before, after in OPPOSITES.items()}


@dataclass(frozen=True)
class Mutant:
    """``name`` does not shift when other lines change. ``lines`` are its statement's, or None outside a function."""

    name: str
    line: int
    lines: range | None
    source: str


def mutants_of(source):
    """Yield each mutant of a module. Annotations, docstrings, imports and the texts of errors are left alone."""
    tree, seen = ast.parse(source), Counter()
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    for node, put in places(tree):
        for other in changes(node):
            around = [own for own in statements if own.lineno <= node.lineno <= own.end_lineno]
            functions = [own.name for own in around if isinstance(own, ast.FunctionDef)]
            name = f"{'.'.join(functions) or 'module'}: {difference(ast.unparse(node), ast.unparse(other))}"
            seen[name] += 1
            lines = range(around[-1].lineno, around[-1].end_lineno + 1) if functions else None
            put(other)
            yield Mutant(name if seen[name] == 1 else f"{name} ({seen[name]})", node.lineno, lines, ast.unparse(tree))
            put(node)


def places(parent):
    """Yield the nodes below one, each with a function that puts another in its place."""
    for field, value in ast.iter_fields(parent):
        holder, keys = (value, range(len(value))) if isinstance(value, list) else (vars(parent), [field])
        for key in keys:
            node = holder[key]
            is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            if isinstance(node, ast.AST) and field not in ("annotation", "returns", "exc") and not is_docstring:
                yield node, lambda other, holder=holder, key=key: holder.__setitem__(key, other)
                yield from places(node)


def changes(node):
    def changed(**fields):
        twin = copy.copy(node)
        vars(twin).update(fields)
        return twin

    def without_each(*fields):
        for place in range(len(getattr(node, fields[0]))):
            yield changed(**{f: getattr(node, f)[:place] + getattr(node, f)[place + 1 :] for f in fields})

    match node:
        case ast.If() | ast.IfExp():
            yield changed(test=ast.UnaryOp(ast.Not(), node.test))
        case ast.Compare(ops=[operator]) if type(operator) in OPPOSITES:
            yield changed(ops=[OPPOSITES[type(operator)]()])
        case ast.BoolOp() | ast.BinOp() if type(node.op) in OPPOSITES:
            yield changed(op=OPPOSITES[type(node.op)]())
        case ast.UnaryOp(op=ast.Not()):
            yield node.operand
        case ast.Constant(value=bool()):
            yield changed(value=not node.value)
        case ast.Constant(value=int() | float()):
            yield changed(value=node.value + 1)
        case ast.Expr() | ast.Raise() | ast.AugAssign() | ast.Delete():
            yield ast.Pass()
        case ast.Return(value=value) if value is not None and ast.unparse(value) != "None":
            yield changed(value=None)
        case ast.Call():
            yield from without_each("keywords")
        case ast.Tuple(ctx=ast.Load()) | ast.List(ctx=ast.Load()):
            yield from without_each("elts")
        case ast.Dict():
            yield from without_each("keys", "values")


def difference(before, after):
    """Return the part in which two texts differ, with a little of what is around it."""
    before, after = " ".join(before.split()), " ".join(after.split())
    start = next((i for i, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), len(after))
    start = max(start - 20, 0)
    return f"{before[start : start + 70]} -> {after[start : start + 50]}".strip()
