"""Records the work that the traced thread hands to others, as `nn.DataParallel` does with its forward pass.

A *job* is a function that a thread or a pool is given together with a tensor or a module. It is recorded
from its first call that can build a graph. While any is under way, the threads take turns at the records,
and make their ordinary calls side by side. A backward pass shows that the traced thread is not waiting for
its jobs, which from then on run unseen.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from gradviz import operators
from gradviz.capture.clock import Clock
from gradviz.capture.compat import api, layers, streams, workers
from gradviz.capture.compat.modes import OwnMode
from gradviz.capture.compat.storages import tensors_within
from gradviz.capture.compat.workers import Copies, Work
from gradviz.capture.intercept import routes
from gradviz.capture.intercept.calls import Calls
from gradviz.capture.intercept.guard import Guard
from gradviz.capture.intercept.mode import Handler, Mode
from gradviz.capture.intercept.routes import Route
from gradviz.capture.record import Call, Modules, Sites, Values, asks_to_write
from gradviz.capture.record.sites import Origin
from gradviz.capture.record.threads import WorkerNodes
from gradviz.model.operators import Operator

_IGNORED = (Route.READ_GRADIENT, Route.SET_GRADIENT)


@dataclass(eq=False)
class _Job(OwnMode):
    """It is the mode of its thread. It can outlive its trace, and has no `handle` once it runs unseen."""

    handle: Callable[["_Job", Call], Any] | None
    origin: Origin
    nodes: WorkerNodes
    has_module: bool
    is_recorded: bool = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or (handle := self.handle) is None:
            return func(*args, **(kwargs or {}))
        return handle(self, Call(func, args, kwargs or {}))

    def step_aside(self, module: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A mode would turn off a transformer layer's fast path."""
        if (position := self.position()) is None:
            return forward(*args, **kwargs)
        try:
            self.remove(position)
            return forward(*args, **kwargs)
        finally:
            self.restore(position)


@dataclass(eq=False)
class Workers:
    _guard: Guard
    _mode: Mode
    _clock: Clock
    _sites: Sites
    _modules: Modules
    _values: Values
    _calls: Calls
    _handlers: dict[Route, Handler]

    def __post_init__(self) -> None:
        self._jobs: set[_Job] = set()
        self._turn = threading.RLock()
        self._listeners: list[tuple[Any, Any]] = [
            (workers.THREAD_START, self._employ),
            (workers.POOL_SUBMIT, self._employ),
            (workers.REPLICATE, self._note_replica),
            *((patch, self._note_copies) for patch in workers.COPYING),
        ]

    def install(self) -> None:
        for patch, listener in self._listeners:
            patch.install(listener)

    def remove(self) -> None:
        self._release(*self._jobs)
        for patch, listener in self._listeners:
            patch.uninstall(listener)

    def _is_recording(self) -> bool:
        is_on = self._guard.is_active and api.modes_are_on() and self._mode.position() is not None
        return is_on and self._clock.is_home and not self._clock.backward_depth and not _must_step_aside()

    def _employ(self, work: Work, given: list[Any]) -> Work:
        if not self._is_recording():
            return work
        given = [work.__self__ if type(work) is MethodType else work, *given]
        has_module = any(issubclass(type(each), Module) for each in given)
        if not has_module and next(tensors_within(given), None) is None:
            return work
        job = self._guard.run(self._enrol, has_module, may_stop=False)
        return work if job is None else partial(self._run, job, work)

    def _enrol(self, has_module: bool) -> _Job:
        with self._turn:
            self._clock.expect_threads()
            job = _Job(self._on_worker, self._sites.origin(), WorkerNodes(self._clock), has_module)
            self._jobs.add(job)
            self._guard.shield, self._mode.in_company = self._shield, self._at_home
            return job

    def _run(self, job: _Job, work: Work, /, *args: Any, **kwargs: Any) -> Any:
        if job.handle is None:
            return work(*args, **kwargs)
        try:
            self._in_turn(job, job.nodes.begin)
            layers.install(job.step_aside)
            job.push()
            return work(*args, **kwargs)
        finally:
            job.remove()
            layers.uninstall(job.step_aside)
            self._in_turn(job, job.nodes.end)
            self._release(job)

    def _release(self, *jobs: _Job) -> None:
        with self._turn:
            for job in jobs:
                job.handle = None
                self._jobs.discard(job)
            if not self._jobs:
                self._guard.shield, self._mode.in_company = api.without_functions, None

    @contextmanager
    def _shield(self) -> Iterator[None]:
        with self._turn, api.without_functions():
            yield

    def _in_turn(self, job: _Job | None, action: Callable[..., None], *args: Any) -> None:
        with self._turn:
            if job is None:
                self._guard.run(action, *args)
            elif job.handle is not None:
                with self._sites.beneath(job.origin):
                    self._guard.run(action, *args, may_stop=False)

    def _at_home(self, op: Operator, route: Route | None, call: Call) -> Any:
        if route is Route.BACKWARD:
            self._release(*self._jobs)
            return self._handlers[route](op, call)
        return self._make(None, op, route, call)

    def _on_worker(self, job: _Job, call: Call) -> Any:
        op, route = routes.find(call.func)
        if route is Route.BACKWARD:
            self._in_turn(job, job.nodes.end)
            self._release(job)
        elif op is not None and route not in _IGNORED and not _must_step_aside():
            if not job.is_recorded and is_grad_enabled():
                with api.without_functions():
                    job.is_recorded = job.has_module or any(each.requires_grad for each in call.tensors())
            if job.is_recorded:
                self._values.threads.note_recorded()
                self._in_turn(job, job.nodes.before_call, call, self._values.known)
                return self._make(job, op, route, call)
        return call.func(*call.args, **call.kwargs)

    def _make(self, job: _Job | None, op: Operator, route: Route | None, call: Call) -> Any:
        if route is Route.ASSERTING:
            self._in_turn(job, self._calls.before_assert, op, call)
            route = Route.WRITE if op.in_place else None
        route = Route.WRITE if route is None and asks_to_write(op, call.kwargs) else route
        if route is not None:
            return self._make_in_turn(job, op, route, call)
        first = api.next_node_number()
        try:
            result = call.func(*call.args, **call.kwargs)
        except Exception as error:
            self._in_turn(job, self._calls.note_failure, op, call, error, [])
            raise
        self._in_turn(job, self._record, job, op, call, result, first)
        return result

    def _make_in_turn(self, job: _Job | None, op: Operator, route: Route, call: Call) -> Any:
        """For the calls that have a handler, which makes them itself."""
        with self._turn:
            if job is None:
                return self._handlers[route](op, call)
            if job.handle is not None:
                with self._sites.beneath(job.origin):
                    result = self._handlers[route](op, call)
                self._in_turn(job, job.nodes.after_call, [result, *call.written(op)])
                return result
        return call.func(*call.args, **call.kwargs)

    def _record(self, job: _Job | None, op: Operator, call: Call, result: Any, first: int) -> None:
        """The clock is read only now, as other threads may have made nodes since the call began."""
        began = self._clock.now() - (api.next_node_number() - first)
        if job is not None:
            job.nodes.after_call([result])
        self._calls.record(op, call, result, began)

    def _note_replica(self, replica: Module, original: Module) -> None:
        if self._is_recording():
            self._guard.run(self._modules.note_replica, replica, original, may_stop=False)

    def _note_copies(self, copies: Copies) -> None:
        if self._is_recording():
            self._guard.run(self._record_copies, copies, may_stop=False)

    def _record_copies(self, copies: Copies) -> None:
        for sources, copy in copies:
            if isinstance(copy, Tensor) and self._values.known(copy) is None:
                op = operators.JOINED if len(sources) > 1 else operators.COPIED
                self._calls.record(op, Call(None, (*sources,), {}), copy, self._clock.now())


def _must_step_aside() -> bool:
    is_rewritten = api.in_functorch() or api.in_jit_trace() or api.in_graph_capture()
    return is_rewritten or (streams.HAS_CUDA and streams.is_making_graph())


api.never_compile(_Job.__torch_function__.__code__)
