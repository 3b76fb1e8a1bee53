"""Groups a region's work into kernels, and orders the groups.

Each task gets the earliest level at which its inputs are ready. Tasks of one level over one shape fuse.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from scg.backends.native.codegen.elementwise import cycles, has_vector_lowering
from scg.backends.native.codegen.memory import View
from scg.ir.expr import Expr, Primitive, Shape
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import GATHER, SCATTER
from scg.ir.ops.loops import AT_STEP
from scg.ir.ops.reductions import MAX, MIN, SUM
from scg.ir.ops.shapes import BROADCAST, RESHAPE, SLICE, TRANSPOSE, squeezed
from scg.ir.ops.windows import WINDOWS

VIEWS = (RESHAPE, TRANSPOSE, BROADCAST, SLICE, AT_STEP, WINDOWS)
COMBINE: dict[Primitive, Primitive] = {SUM: ew.add, MAX: ew.maximum, MIN: ew.minimum, SCATTER: ew.add}
_MOST_TASKS = 120  # in one kernel; LLVM's time grows faster than a function's size
_LIGHT = 100  # cycles for a vector; a CPU overlaps the steps of a longer loop less well
_CACHED, _CHEAP = 2048, 3  # elements that are as quick to load as to compute; cycles for a vector


@dataclass(eq=False)
class Store:
    """Copies or adds a value into a view, to whose shape it broadcasts.

    The target may be a function that makes the view, with its axes in the order that suits the step that writes it.
    """

    value: Expr
    target: View | Callable[[Sequence[int]], View]
    add: bool = False
    overwritten: bool = False  # later, while the value may still be needed

    @property
    def shape(self) -> Shape:
        return self.target.shape if isinstance(self.target, View) else self.value.shape

    def laid_out(self, order: Sequence[int]) -> View:
        if not isinstance(self.target, View):
            self.target = self.target(order)
        return self.target

    @property
    def keeps_value(self) -> bool:
        """Whether the target can serve as the value's own place."""
        return not (self.add or self.overwritten)


@dataclass(eq=False)
class Task:
    what: Any  # an expression, a store, or a step with a kernel of its own
    inputs: Sequence[Expr]
    shape: Shape | None = None  # that it runs over, if it can fuse
    level: int = 0
    fused: list["Task"] = field(default_factory=list)  # whose values it can take from registers
    users: list["Task"] = field(default_factory=list)
    in_memory: bool = False  # whether anything reads its value from there

    @property
    def op(self) -> Primitive | None:
        return self.what.op if isinstance(self.what, Expr) else None

    @property
    def is_map(self) -> bool:
        return self.shape is not None and isinstance(self.what, Expr) and self.what.op not in COMBINE


def without_unit_reshapes(e: Expr) -> Expr:
    """Axes of size one mean nothing within a kernel."""
    while e.op is RESHAPE and squeezed(e.shape) == squeezed(e.args[0].shape):
        e = e.args[0]
    return e


def fused_shape(e: Expr) -> Shape | None:
    if e.op in COMBINE:
        return e.args[0].shape
    return e.shape if e.op is GATHER or has_vector_lowering(e) else None


class Fusion:
    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.producers: dict[Expr, list[Task]] = {}  # the tasks that must have run before a value can be read

    def add(self, what: Any, inputs: Sequence[Expr], shape: Shape | None = None, after: Sequence[Task] = ()) -> Task:
        task = Task(what, inputs, shape)
        for i, e in enumerate(inputs):
            is_table = i == 0 and task.op is GATHER
            for producer in self.producers.get(e, ()):
                same = (
                    shape is not None
                    and producer.is_map
                    and producer.what is without_unit_reshapes(e)
                    and squeezed(e.shape) == squeezed(shape)
                )
                if same and not is_table:
                    task.fused.append(producer)
                    task.level = max(task.level, producer.level)
                else:
                    producer.in_memory = True
                    task.level = max(task.level, producer.level + 1)
                producer.users.append(task)
        for earlier in after:
            earlier.in_memory = True
            earlier.users.append(task)
            task.level = max(task.level, earlier.level + 1)
        self.tasks.append(task)
        return task

    def groups(self) -> list[list[Task]]:
        self._sink()
        self._merge()
        by_level = self._by_level()
        groups = [
            tasks[start : start + _MOST_TASKS]
            for level in sorted(by_level)
            for tasks in by_level[level].values()
            for start in range(0, len(tasks), _MOST_TASKS)
        ]
        return [group for group in self._rematerialised(groups) if group]

    def _by_level(self) -> dict[int, dict[Any, list[Task]]]:
        by_level: dict[int, dict[Any, list[Task]]] = {}
        for task in self.tasks:
            key = task if task.shape is None else squeezed(task.shape)
            by_level.setdefault(task.level, {}).setdefault(key, []).append(task)
        return by_level

    def _merge(self) -> None:
        """Moves a whole group of light work down into the first that uses it, if nothing needs it sooner."""
        by_level = self._by_level()
        for level in sorted(by_level):
            for shape, group in by_level[level].items():
                uses = [(task, user) for task in group for user in task.users if user.level > level]
                latest = min((user.level - (task.in_memory or not task.is_map) for task, user in uses), default=level)
                later = by_level.get(latest, {}).get(shape, [])
                is_light = sum(cycles(task.what) for task in group if task.is_map) <= _LIGHT
                fits = 0 < len(later) <= _MOST_TASKS - len(group)
                if is_light and fits and any(user.level == latest for _, user in uses):
                    later += group
                    for task in group:
                        task.level = latest

    def _rematerialised(self, groups: list[list[Task]]) -> list[list[Task]]:
        """Each group computes again what is cheap, and loads the rest. Work that it no longer needs is dropped."""
        cheap, numbers = self._cheap(), {task: k for k, task in enumerate(self.tasks)}
        for group in groups:
            members = set(group)
            pending = [task for task in group if task not in cheap]
            needed = set(pending)
            while pending:
                for producer in pending.pop().fused:
                    if producer not in members and producer not in cheap:
                        producer.in_memory = True
                    elif producer not in needed:
                        needed.add(producer)
                        pending.append(producer)
            group[:] = sorted(needed, key=numbers.__getitem__)
        return groups

    def _cheap(self) -> set[Task]:
        """Large values that take a few instructions, and no large operand: a difference of all pairs, say."""
        costs: dict[Task, int] = {}
        for task in self.tasks:
            if task.is_map and not task.in_memory and task.op is not GATHER and task.what.size >= _CACHED:
                large = sum(2 * e.size > task.what.size for e in task.inputs)
                cost = cycles(task.what) + sum(costs.get(producer, _CHEAP) for producer in task.fused)
                if large == len(task.fused) and cost <= _CHEAP:
                    costs[task] = cost
        return set(costs)

    def _sink(self) -> None:
        """Moves a value down to its first user, where that stores no more than it saves."""
        for task in reversed(self.tasks):
            if task.is_map and task.users and not task.in_memory:
                level = min(user.level for user in task.users)
                if level > task.level and len(_stranded_producers(task)) <= 1:
                    task.level = level


def _stranded_producers(task: Task) -> set[Task]:
    """What would have to be stored for it alone, if it moved with the makers that only it uses."""
    moving = {task, *(producer for producer in task.fused if not producer.in_memory and set(producer.users) == {task})}
    return min(set(task.fused), {producer for x in moving for producer in x.fused} - moving, key=len)
