"""`stop_gradient`: a copy of an expression in which the parameters are constants, and the draws are the same."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from scg.errors import GraphError, Site, caller
from scg.graph.declarations import Declarations, Frame, Param, Scope, stack_steps
from scg.ir.expr import ARGUMENT, Array, Expr, derived_from, topological_order
from scg.ir.flow import Flow
from scg.ir.ops.elementwise import as_operand
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.loops import AT_STEP, CARRY, LOOP, STEP, LoopId, LoopResult, carry, step_number
from scg.ir.ops.markers import STOCHASTIC, STOP_GRADIENT, VALID_INDEX


def stop_gradient(expr: Array) -> Any:
    """Return an expression with the parameters that reach it by deterministic paths held constant.

    Draws inside it keep their dependence on the parameters, so every estimator has the same mean.

    Args:
        expr: A node. It is an error if parameters reach it through draws alone, as this would then do nothing.

    Example:
        >>> g = scg.Graph()
        >>> t = g.param("t", 3.0)
        >>> _ = g.cost("c", t * scg.stop_gradient(t))
        >>> float(scg.surrogate(g).grad()["t"])
        3.0
    """
    e = as_operand(expr)
    declared = getattr(e, "context", None)
    if not isinstance(declared, Declarations):
        return e
    declared.check_visible(e, "`stop_gradient`")
    result = _Copy(declared).of(e)
    if e.loops:  # What reaches a carry is known when the loop ends.
        declared.frames[1].stopped.append((result, caller()))
    else:
        _check_effect(declared, result, (), caller())
    return result


def close_twin_carries(declared: Declarations, frame: Frame) -> None:
    """Give the twins of a loop's carries their updates, once the step has returned its own."""
    declared.frames.append(frame)
    try:
        while unfinished := [(x, twin) for x, twin in frame.twin_carries.items() if len(twin) < 3]:
            for variable, twin in unfinished:
                twin.append(_Copy(declared).of(frame.carries[variable.attr.position][2]))
    finally:
        declared.frames.pop()


def check_stopped(declared: Declarations, frame: Frame) -> None:
    """Refuse each `stop_gradient` that has no effect, within a loop that has just ended."""
    loops = [scope[-1].loop for scope in declared.scopes.values() if scope[0] is frame] if frame.stopped else []
    for result, site in frame.stopped:
        _check_effect(declared, result, loops, site)


def _check_effect(declared: Declarations, result: Expr, loops: Sequence[Expr], site: Site) -> None:
    flow = Flow([result, *loops])
    if any(e.op is STOP_GRADIENT for e in flow.upstream([result], lambda e, i: e.op is not STOCHASTIC)):
        return
    param = next((e for e in flow.order if _is_param(declared, e) and result in flow.downstream([e])), None)
    if param is not None:
        raise GraphError(
            f"`stop_gradient` would do nothing here: {param.attr.name!r} reaches its argument only through draws, or a "
            "black box with `state=`, and those keep their dependence so that every estimator has the same mean. To "
            "hold a draw, put `stop_gradient` around its distribution's arguments.",
            site,
        )


def _is_param(declared: Declarations, e: Expr) -> bool:
    return e.op is ARGUMENT and isinstance(declared.nodes.get(e.attr.name), Param)


class _Copy:
    """Copies expressions with a stop-gradient on each parameter.

    A loop that has ended runs again, on the draws of its first run. One that is still being traced gets a twin of each
    carry: a second carry that follows the same updates, but with the parameters stopped.
    """

    def __init__(self, declared: Declarations) -> None:
        self.declared, self.open = declared, {frame.loop_id: frame for frame in declared.scope}
        self.loop_ids: dict[LoopId, LoopId] = {}
        self.frames: dict[Frame, Frame] = {}

    def of(self, root: Expr) -> Expr:
        flow = Flow([root])
        params = [e for e in flow.order if _is_param(self.declared, e)]
        direct = flow.downstream(params, lambda e, i: e.op not in (STOCHASTIC, STOP_GRADIENT))
        # A black box runs a second time only if it must.
        kept = {e for e in flow.order if e.op is BLACKBOX and (e not in direct or e.attr.box.state)}
        kept |= {e for e in flow.order if e.op is STOCHASTIC or e.op is STOP_GRADIENT}
        carries = (e for e in flow.order if e.op is CARRY and e.attr.loop_id in self.open)
        changed = flow.downstream([*params, *carries], lambda e, i: e not in kept)

        def inputs(e: Expr) -> Sequence[Expr]:
            if e in kept or not (e in changed or e.op is LOOP or self.loop_ids.keys() & e.loops):
                return ()
            if isinstance(e.op, LoopResult):
                self._copy_loop(e.args[0].attr)
            return e.args

        new: dict[Expr, Expr] = {}
        for e in topological_order([root], inputs):
            with derived_from(e):
                new[e] = self._kept(e) if e in kept else self._rebuilt(e, [new.get(arg, arg) for arg in e.args])
        for old, frame in self.frames.items():
            frame.loop, frame.active = new[old.loop], old.active if old.active is None else new[old.active]
        return new[root]

    def _copy_loop(self, loop_id: LoopId) -> None:
        if loop_id not in self.loop_ids:
            scope = self.declared.scopes[loop_id]
            parent = loop_id.parent and self.loop_ids.get(loop_id.parent, loop_id.parent)
            copy = self.loop_ids[loop_id] = dataclasses.replace(loop_id, parent=parent)
            self.frames[scope[-1]] = Frame(scope[-1].key, copy)
            self.declared.scopes[copy] = self._scope(scope)

    def _scope(self, scope: Scope) -> Scope:
        return tuple(self.frames.get(frame, frame) for frame in scope)

    def _kept(self, e: Expr) -> Expr:
        """Return a draw as it is. Within the copy of a loop, that is its value at the same step of the original."""
        innermost = max(
            (self.declared.scopes[loop_id] for loop_id in e.loops & self.loop_ids.keys()), key=len, default=()
        )
        copied = tuple(frame for frame in innermost if frame in self.frames)
        value = stack_steps(e, copied)
        for frame in self._scope(copied):
            value = AT_STEP.make(value, step_number(frame.loop_id, self.declared))  # type: ignore[arg-type]
        return value

    def _rebuilt(self, e: Expr, args: list[Expr]) -> Expr:
        loop_id = e.attr.loop_id if e.op is STEP or e.op is CARRY else None
        if _is_param(self.declared, e):
            return STOP_GRADIENT.make(e)
        if loop_id in self.loop_ids:
            return e.op.make(attr=e.attr._replace(loop_id=self.loop_ids[loop_id]), context=e.context)
        if e.op is CARRY and loop_id in self.open:
            return self._twin(e, self.open[loop_id])
        if e.op is LOOP:
            return LOOP.make(*args, attr=self.loop_ids[e.attr])
        if e.op is VALID_INDEX:
            return VALID_INDEX.make(*args, attr=e.attr._replace(scope=self._scope(e.attr.scope)))
        return e.with_args(args)

    def _twin(self, variable: Expr, frame: Frame) -> Expr:
        if any(twin[0] is variable for twin in frame.twin_carries.values()):
            return variable
        if variable not in frame.twin_carries:
            init = _Copy(self.declared).of(frame.carries[variable.attr.position][1])
            twin = carry(variable.attr.loop_id, len(frame.carries), variable.shape, variable.dtype, self.declared)
            frame.twin_carries[variable] = [twin, init]
            frame.carries.append(frame.twin_carries[variable])
        return frame.twin_carries[variable][0]
