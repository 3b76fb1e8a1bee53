"""Finds what went wrong in a call, by running it again slowly. So the fast path needs only one flag."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from scg.backends.reference import Reference
from scg.errors import NumericalError
from scg.ir.elementwise import Elementwise, exclude, where
from scg.ir.expr import ARGUMENT, CONSTANT, Expr
from scg.ir.linalg import CHOLESKY
from scg.ir.markers import CHECKED, VIOLATION, complaint


class _Blame(NamedTuple):
    """Where the NaN or infinity in a value first came from."""

    expr: Expr
    what: str
    is_nan: bool


def _first(values: np.ndarray, mask: np.ndarray) -> str:
    return f"{np.broadcast_to(values, mask.shape)[mask][0]:g}"


class Diagnosis(Reference):
    def __init__(self, results: Sequence[Expr], culprits: Mapping[int, Expr]) -> None:
        super().__init__(results)
        self.culprits = culprits
        self.blames: dict[Expr, _Blame] = {}

    def explain(self, arguments: Mapping[Hashable, Any], watched: Mapping[int, str]) -> NumericalError | None:
        """The error for the first failed requirement, else for the first watched result that is not finite."""
        try:
            results = self(arguments)
        except NumericalError as error:
            return error
        for k, subject in watched.items():
            bad = ~np.isfinite(results[k])
            if bad.any():
                blame = self._blame_of(self.results[k], results[k])
                cause = self._cause(blame) if blame else ""
                site = blame.expr.site if blame and blame.expr.op is not CONSTANT else None
                return NumericalError(f"{subject} is {_first(results[k], bad)}.{cause}", site)
        return None

    def evaluate(self, e: Expr, args: Sequence[Any]) -> Any:
        value = super().evaluate(e, args)
        if e.op is VIOLATION and value.any():
            culprit = self.culprits[e.attr[2]]
            blame = self._blame_of(e.args[1], args[1])
            raise NumericalError(
                f"{complaint(e.attr[1], e.attr[0], _first(args[1], value))}, in {culprit.owner.describe(culprit)}."
                + (self._cause(blame) if blame else ""),
                culprit.site,
            )
        self.blames.pop(e, None)
        if e.is_float and e.op is not CONSTANT and not np.isfinite(value).all():
            self.blames[e] = self._trace(e, args, value)
        return value

    def hand_over(self, source: Expr, target: Expr, value: Any) -> None:
        blame, before = self._blame_of(source, value), self.blames.get(target)
        if blame and (before is None or blame.is_nan > before.is_nan):
            self.blames[target] = blame

    def _blame_of(self, e: Expr, value: np.ndarray) -> _Blame | None:
        if np.isfinite(value).all():
            return None
        if e.op is ARGUMENT or e.op is CONSTANT:
            what = f"{e.op.label(e) if e.op is ARGUMENT else 'a constant'} holds {_first(value, ~np.isfinite(value))}"
            return _Blame(e, what, bool(np.isnan(value).any()))
        return self.blames.get(e)

    def _trace(self, e: Expr, args: Sequence[Any], value: np.ndarray) -> _Blame:
        """A NaN is blamed on an earlier NaN, and an infinity on an earlier infinity; else on e itself."""
        is_nan = bool(np.isnan(value).any())
        test = np.isnan if is_nan else np.isinf
        bad, elementwise = test(value), isinstance(e.op, Elementwise) or e.op is CHECKED
        inherited, explained = None, np.zeros(value.shape, bool)
        for i, (arg, x) in enumerate(zip(e.args, args)):
            hits = test(x) & bad if elementwise else np.broadcast_to(test(x).any(), value.shape)
            if e.op is where and i:
                hits = hits & (args[0] == (i == 1))
            if hits.any():
                explained = explained | hits
                if inherited is None:
                    inherited = self._blame_of(arg, x)
                    inherited = inherited._replace(expr=e) if inherited and arg.op is CONSTANT else inherited
        fresh = bad & ~explained
        if inherited is not None and not fresh.any():
            return inherited
        fresh = fresh if fresh.any() else bad
        if e.op is CHECKED:
            return _Blame(e, complaint(e.attr[1], e.attr[0], _first(args[0], fresh)), is_nan)
        if e.op is exclude:
            return _Blame(e, "`log_prob` was given a value outside the distribution's support", is_nan)
        if e.op is CHOLESKY:
            return _Blame(e, "a matrix must be positive definite to have a Cholesky factor", is_nan)
        operands = f"({', '.join(_first(x, fresh) for x in args)})" if elementwise else ""
        what = f"{e.op.label(e)}{operands} gives {_first(value, fresh)}"
        if e.source.op is not e.op and isinstance(e.source.op, Elementwise):
            what = f"in the derivative of `{e.source.op.name}`, {what}"
        return _Blame(e, what, is_nan)

    @staticmethod
    def _cause(blame: _Blame) -> str:
        e = blame.expr
        return f" It starts in {e.owner.describe(e)}: {blame.what}."
