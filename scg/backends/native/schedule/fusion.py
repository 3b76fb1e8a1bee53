"""Groups a region's operations into kernels, and orders the groups.

Each task gets the earliest level at which its inputs are ready. Tasks of one level over one shape fuse. Some then move
to a later level, nearer to their users, so that less is stored.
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

VIEWS = (RESHAPE, TRANSPOSE, BROADCAST, SLICE, AT_STEP, WINDOWS)  # They only change strides, and cost nothing.
# The reductions, and how each combines two terms.
COMBINE: dict[Primitive, Primitive] = {SUM: ew.add, MAX: ew.maximum, MIN: ew.minimum, SCATTER: ew.add}
_MOST_TASKS = 120  # in one kernel; LLVM's time grows faster than a function's size
_LIGHT = 100  # cycles for a vector; a CPU overlaps the steps of a longer loop less well
_CACHED, _CHEAP = 2048, 3  # elements that are as quick to load as to compute; cycles for a vector


@dataclass(eq=False)
class Store:
    """Copies or adds a value into a view, to whose shape it broadcasts.

    The target may be a function from a memory order to a view. The statement that writes it then chooses the order.
    """

    value: Expr
    target: View | Callable[[Sequence[int]], View]
    add: bool = False
    overwritten: bool = False  # whether the target is written again while the value may still be needed

    @property
    def shape(self) -> Shape:
        return self.target.shape if isinstance(self.target, View) else self.value.shape

    def laid_out(self, order: Sequence[int]) -> View:
        """Return the target, which takes this memory order unless it has one already."""
        if not isinstance(self.target, View):
            self.target = self.target(order)
        return self.target

    @property
    def keeps_value(self) -> bool:
        """Whether the target can serve as the value's own buffer."""
        return not (self.add or self.overwritten)


@dataclass(eq=False)
class Task:
    """One operation, store or loop to schedule."""

    what: Any  # an Expr, a Store or a LoopRun
    inputs: Sequence[Expr]
    shape: Shape | None = None  # that it runs over, if it can fuse
    level: int = 0  # Tasks of a lower level run first.
    fused: list["Task"] = field(default_factory=list)  # the producers whose values it can take from registers
    users: list["Task"] = field(default_factory=list)
    in_memory: bool = False  # whether anything reads its value from there

    @property
    def op(self) -> Primitive | None:
        return self.what.op if isinstance(self.what, Expr) else None

    @property
    def is_map(self) -> bool:
        """Whether it computes one element in each step of a fused kernel, as opposed to storing or reducing."""
        return self.shape is not None and isinstance(self.what, Expr) and self.what.op not in COMBINE


def without_unit_reshapes(e: Expr) -> Expr:
    """Return e without the reshapes that only add or drop axes of size one, which mean nothing within a kernel."""
    while e.op is RESHAPE and squeezed(e.shape) == squeezed(e.args[0].shape):
        e = e.args[0]
    return e


def fused_shape(e: Expr) -> Shape | None:
    """Return the shape that a fused kernel loops over to compute e, or None if e needs a statement of its own."""
    if e.op in COMBINE:
        return e.args[0].shape
    return e.shape if e.op is GATHER or has_vector_lowering(e) else None


class Fusion:
    """The dependence graph of a region's tasks."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.producers: dict[Expr, list[Task]] = {}  # the tasks that must have run before a value can be read

    def add(self, what: Any, inputs: Sequence[Expr], shape: Shape | None = None, after: Sequence[Task] = ()) -> Task:
        """Add a task at the earliest level at which its inputs are ready and the tasks in `after` are done."""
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
        """Return the tasks in groups, in the order to run them. Each group becomes one statement."""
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
        """Return the tasks by level, and then by the shape over which they fuse."""
        by_level: dict[int, dict[Any, list[Task]]] = {}
        for task in self.tasks:
            key = task if task.shape is None else squeezed(task.shape)
            by_level.setdefault(task.level, {}).setdefault(key, []).append(task)
        return by_level

    def _merge(self) -> None:
        """Merge a whole group of light work into the first group that uses it, if nothing needs it sooner."""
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
        """Return the groups with the cheap producers that each needs, and without those that it does not.

        Any other value that crosses between groups is marked to be stored.
        """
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
        """Return the tasks to compute again in each kernel that reads them, rather than store (rematerialisation).

        They are large, take a few instructions, and have only small operands. So the differences of all pairs, say,
        never reach memory.
        """
        costs: dict[Task, int] = {}
        for task in self.tasks:
            if task.is_map and not task.in_memory and task.op is not GATHER and task.what.size >= _CACHED:
                large = sum(2 * e.size > task.what.size for e in task.inputs)
                cost = cycles(task.what) + sum(costs.get(producer, _CHEAP) for producer in task.fused)
                if large == len(task.fused) and cost <= _CHEAP:
                    costs[task] = cost
        return set(costs)

    def _sink(self) -> None:
        """Move each value to the level of its first user, where that stores no more than it saves."""
        for task in reversed(self.tasks):
            if task.is_map and task.users and not task.in_memory:
                level = min(user.level for user in task.users)
                if level > task.level and len(_stranded_producers(task)) <= 1:
                    task.level = level


def _stranded_producers(task: Task) -> set[Task]:
    """Return the producers that must be stored if the task sinks to a later kernel.

    It sinks alone or with its single-use producers, whichever leaves fewer.
    """
    moving = {task, *(producer for producer in task.fused if not producer.in_memory and set(producer.users) == {task})}
    return min(set(task.fused), {producer for x in moving for producer in x.fused} - moving, key=len)
