"""Fuses an expression graph into loop nests.

Every node runs in the loops of its own axes, so loop-invariant values are hoisted. A loop absorbs every ready
task, and short loops are outermost, so that the long loop over rows runs once where possible. A value is
stored in a register, or in a buffer only as large as the loops between its definition and its uses require.
"""

from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field

from pgmcli.expr.graph import ArrayOp, Axes, Axis, Expr, drop_axes, make_input, merge_axes, toposort
from pgmcli.expr.ops.indexing import Reduce, Take
from pgmcli.expr.ops.scan import Scan, State


@dataclass(eq=False)
class Buffer:
    """SIMD vectors in C order. A scan's buffer has the scan axis first, padded by one slot at each end."""

    axes: Axes
    is_padded: bool = False
    is_lane_major: bool = False  # one contiguous array per lane, as NumPy requires


@dataclass(frozen=True, eq=False)
class Callback:
    """A call to Python that evaluates `node` on `sources`, which are buffers or constants."""

    op: ArrayOp
    node: Expr
    sources: list[Buffer | Expr]
    result: Buffer


@dataclass(eq=False)
class Loop:
    axis: Axis
    reverse: bool = False
    body: list[LoopTask | Loop] = field(default_factory=list)
    accumulators: list[LoopTask] = field(default_factory=list)  # reductions to initialise before the loop


@dataclass(eq=False)
class LoopTask:
    """A task that computes `node`, or copies it to `target` if set. Constant inputs stay expressions."""

    node: Expr
    loop_axes: Axes
    inputs: list[LoopTask | Expr]
    target: Buffer | None = None
    step_offset: int = 0  # for a copy into a scan's buffer: the offset from the loop index
    scope: tuple[Loop, ...] | None = None  # the enclosing loops, once scheduled
    buffer: Buffer | None = None
    shared_depth: int | None = None  # how many of those loops also enclose every reader of `buffer`
    states: list[LoopTask] = field(default_factory=list)  # the carries of a scan, or the result of a callback
    callback: Callback | None = None

    @property
    def reduction(self) -> Reduce | None:
        op = self.node.op
        return op if isinstance(op, Reduce) and self.target is None else None

    def iterate_sources(self) -> Iterator[tuple[LoopTask, Axes | None]]:
        """Yield each computed input with the axes along which it is gathered, or None if elementwise."""
        op = self.node.op
        for i, source in enumerate(self.inputs):
            if isinstance(source, LoopTask):
                yield source, op.axes if i == 0 and isinstance(op, Take) and self.target is None else None


Outputs = Sequence[tuple[Expr, Axes]]  # each expression with the axes of its layout
TaskMap = MutableMapping[Expr, LoopTask]
Scope = tuple[Loop, ...]


@dataclass(frozen=True)
class Program:
    body: list[LoopTask | Loop]
    inputs: list[Buffer]
    outputs: list[Buffer]
    tasks: list[LoopTask]

    @property
    def callbacks(self) -> list[Callback]:
        return [task.callback for task in self.tasks if task.callback]

    @property
    def buffers(self) -> list[Buffer]:
        """All buffers, in the order inputs, outputs, scratch."""
        scratch_buffers = (buffer for task in self.tasks for buffer in (task.buffer, task.target) if buffer)
        return list(dict.fromkeys([*self.inputs, *self.outputs, *scratch_buffers]))


def schedule_graph(inputs: Sequence[Expr], outputs: Outputs) -> Program:
    sources = {node: LoopTask(node, (), [], scope=(), buffer=Buffer(node.axes)) for node in inputs}
    task_by_node: dict[Expr, LoopTask] = dict(sources)
    roots = [node for node, _ in outputs]
    nodes = toposort(roots, lambda node: not node.is_fixed)
    tasks = _build_tasks([node for node in nodes if not node.is_fixed and not node.carries], task_by_node, ())
    copies = [_make_copy_task(node, merge_axes(axes), task_by_node, Buffer(axes)) for node, axes in outputs]
    scheduler = _LoopScheduler(task_by_node)
    body: list[LoopTask | Loop] = []
    scheduler.schedule_tasks(body, (), [*tasks, *copies])
    scheduler.allocate_buffers()
    buffers = [task.buffer for task in sources.values() if task.buffer]
    return Program(body, buffers, [copy.target for copy in copies if copy.target], scheduler.scheduled_tasks)


def _make_copy_task(node: Expr, axes: Axes, tasks: TaskMap, target: Buffer, offset: int = 0) -> LoopTask:
    return LoopTask(node, axes, [tasks.get(node, node)], target, offset)


def _build_tasks(nodes: Sequence[Expr], task_by_node: TaskMap, outer_axes: Axes) -> list[LoopTask]:
    tasks = []
    marshalled_args: dict[Expr, LoopTask] = {}
    for node in nodes:
        op = node.op
        if node in task_by_node:
            continue
        if not node.args:
            raise ValueError(f"{node} is not an input of the kernel")
        if isinstance(op, State):
            task_by_node[node] = task_by_node[node.args[0]].states[op.index]
            continue
        if isinstance(op, ArrayOp):
            tasks += _build_callback_tasks(node, op, task_by_node, marshalled_args, outer_axes)
            continue
        args: Sequence[Expr] = node.args
        if isinstance(op, Scan):
            args = [*op.split_args(node.args)[0], *op.partition_body(node)[1]]
        axes = op.get_loop_axes(node.args) if isinstance(op, Reduce) else node.axes
        loop_axes = (*outer_axes, *drop_axes(axes, outer_axes))
        task = LoopTask(node, loop_axes, [task_by_node.get(arg, arg) for arg in args])
        if isinstance(op, Scan):
            for carry in op.carries:
                layout = (op.axis, *drop_axes(carry.axes, [op.axis]))
                task.states.append(LoopTask(carry, (), [], buffer=Buffer(layout, is_padded=True)))
        task_by_node[node] = task
        tasks.append(task)
    return tasks


def _build_callback_tasks(
    node: Expr, op: ArrayOp, task_by_node: TaskMap, marshalled_args: TaskMap, outer_axes: Axes
) -> list[LoopTask]:
    """Return tasks that copy the unmarshalled arguments, then call `op`; in a scan, once per step."""
    copies: list[LoopTask] = []
    call = LoopTask(node, outer_axes, [])
    sources: list[Buffer | Expr] = []
    for arg in node.args:
        axes = drop_axes(arg.axes, outer_axes)
        if arg.is_fixed and axes == arg.axes:
            sources.append(arg)
            continue
        if arg not in marshalled_args:
            buffer = Buffer(axes, is_lane_major=True)
            marshalled_args[arg] = _make_copy_task(arg, (*outer_axes, *axes), task_by_node, buffer)
            copies.append(marshalled_args[arg])
        call.inputs.append(marshalled_args[arg])
        sources.append(marshalled_args[arg].target or marshalled_args[arg].buffer or arg)
    result = Buffer(drop_axes(node.axes, outer_axes), is_lane_major=True)
    step_args = tuple(make_input("step", drop_axes(arg.axes, outer_axes)) for arg in node.args)
    step_node = Expr(op, step_args, result.axes)
    call.callback, call.target = Callback(op, step_node if outer_axes else node, sources, result), result
    task_by_node[node] = marshalled_args[node] = LoopTask(node, (), [], buffer=result)
    call.states = [task_by_node[node]]
    return [*copies, call]


def _count_common_loops(a: Scope, b: Scope) -> int:
    mismatches = (depth for depth, (x, y) in enumerate(zip(a, b, strict=False)) if x is not y)
    return next(mismatches, min(len(a), len(b)))


def _is_ready(task: LoopTask, scope: Scope) -> bool:
    for source, gather_axes in task.iterate_sources():
        if source.scope is None:
            return False
        incomplete_axes = gather_axes or ()
        if reduction := source.reduction:
            incomplete_axes += reduction.reduced_axes + reduction.target_axes
        shared_loops = scope[: _count_common_loops(source.scope, scope)] if incomplete_axes else ()
        if any(loop.axis in incomplete_axes for loop in shared_loops):
            return False
    return True


class _LoopScheduler:
    def __init__(self, task_by_node: TaskMap) -> None:
        self.task_by_node = task_by_node
        self.scheduled_tasks: list[LoopTask] = []

    def schedule_tasks(self, body: list[LoopTask | Loop], scope: Scope, tasks: list[LoopTask]) -> None:
        """Append to `body` those of `tasks` that can run in `scope`."""
        depth = len(scope)
        while True:
            deferred_tasks: list[LoopTask] = []
            candidate_axes: list[Axis] = []
            for task in tasks:
                if not _is_ready(task, scope):
                    deferred_tasks.append(task)
                elif len(task.loop_axes) > depth:
                    deferred_tasks.append(task)
                    candidate_axes.append(task.loop_axes[depth])
                elif isinstance(task.node.op, Scan):
                    self._schedule_scan(task, task.node.op, body)
                else:
                    for scheduled_task in (task, *task.states):
                        scheduled_task.scope = scope
                    body.append(task)
                    self.scheduled_tasks.append(task)
            if not candidate_axes:
                return
            loop = Loop(merge_axes(candidate_axes)[-1])
            body.append(loop)
            inner_tasks = [x for x in deferred_tasks if x.loop_axes[depth : depth + 1] == (loop.axis,)]
            self.schedule_tasks(loop.body, (*scope, loop), inner_tasks)
            tasks = [task for task in deferred_tasks if task.scope is None]

    def _schedule_scan(self, task: LoopTask, op: Scan, body: list[LoopTask | Loop]) -> None:
        initial_values, next_values = op.split_args(task.node.args)
        task.scope = ()
        for state in task.states:
            state.scope = ()
        task_by_node = ChainMap(dict(zip(op.carries, task.states, strict=True)), self.task_by_node)
        step_tasks = _build_tasks(op.partition_body(task.node)[0], task_by_node, (op.axis,))
        initialisers = []
        for state, initial_value, next_value in zip(task.states, initial_values, next_values, strict=True):
            assert state.buffer
            buffer, axes, direction = state.buffer, state.buffer.axes, -1 if op.reverse else 1
            initialisers.append(_make_copy_task(initial_value, axes[1:], task_by_node, buffer, -direction))
            step_tasks.append(_make_copy_task(next_value, axes, task_by_node, buffer, direction))
        self.schedule_tasks(body, (), initialisers)
        loop = Loop(op.axis, op.reverse)
        body.append(loop)
        self.schedule_tasks(loop.body, (loop,), step_tasks)

    def allocate_buffers(self) -> None:
        for task in self.scheduled_tasks:
            assert task.scope is not None
            for source, gather_axes in task.iterate_sources():
                assert source.scope is not None
                shared_depth = _count_common_loops(source.scope, task.scope)
                needs_buffer = gather_axes or source.reduction or shared_depth < len(source.scope)
                is_shallower = source.shared_depth is None or shared_depth < source.shared_depth
                if source.inputs and needs_buffer and not source.target and is_shallower:
                    source.shared_depth = shared_depth
        for task in self.scheduled_tasks:
            if task.shared_depth is not None and task.scope is not None:
                outer_axes = [loop.axis for loop in task.scope[: task.shared_depth]]
                task.buffer = Buffer(drop_axes(task.node.axes, outer_axes))
                if task.reduction and task.shared_depth < len(task.scope):
                    task.scope[task.shared_depth].accumulators.append(task)
