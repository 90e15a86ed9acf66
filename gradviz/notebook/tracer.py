"""Follows the shell from cell to cell, and starts and finishes traces around them."""

import ast
import asyncio
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

from gradviz.notebook import history, registry, runs, syntax
from gradviz.notebook.faults import contained
from gradviz.notebook.last_error import LastError
from gradviz.notebook.syntax import Options
from gradviz.source.cells import Cell
from gradviz.tracebacks import hide_tracer_frames


@dataclass
class _Execution:
    raw_cell: str | None
    cell: Cell | None = None
    finish: runs.Finish | None = None
    is_aside: bool = False
    undo: ExitStack = field(default_factory=ExitStack)


class _Running(threading.local):
    """The cells that this thread is inside, outermost first. Subshells run cells on other threads."""

    def __init__(self) -> None:
        self.executions: list[_Execution] = []

    @property
    def cell(self) -> Cell | None:
        return self.executions[-1].cell if self.executions else None


class CellTracer:
    def __init__(self, shell: InteractiveShell, remember: runs.Remember) -> None:
        self._shell, self._remember = shell, remember
        self.running = _Running()
        self.last_error = LastError(shell, remember)
        self.watch: runs.Watch | None = None
        self.armed: Options | None = None  # how to trace the next cell
        self._busy: set[threading.Thread] = set()

    def attach(self) -> None:
        registry.register_history(self._shell)
        history.catch_up(self._shell)
        self._shell.input_transformers_cleanup.append(self._rewrite)
        self._shell.events.register("pre_run_cell", self._before_cell)
        self._shell.events.register("post_run_cell", self._after_cell)

    def detach(self) -> None:
        self._shell.input_transformers_cleanup.remove(self._rewrite)
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        while self.running.executions:
            _end(self.running.executions.pop(), None)

    def watch_with(self, options: Options | None) -> None:
        """Traces every later cell as one run, or with None stops doing so."""
        self.watch = runs.Watch(self._shell, self._remember, options) if options else None

    def run_nested(self, body: str, options: Options) -> object:
        """Trace code that is not a cell of its own: under another magic, or from `run_cell_magic`."""
        __tracebackhide__ = True
        shell = self._shell
        cell = registry.register_body(shell, body, self.running.cell)
        tree = shell.transform_ast(shell.compile.ast_parse(cell.code, cell.filename))
        last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        flags = shell.compile.flags & ~ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        statements = compile(tree, cell.filename, "exec", flags)
        value = last and compile(ast.Expression(last), cell.filename, "eval", flags)
        execution = _Execution(body, cell)
        if not any(outer.finish for outer in self.running.executions):
            with contained("this code runs untraced"):
                execution.finish = runs.trace_cell(shell, self._remember, cell, options)
                self.last_error.is_traced = True
        try:
            exec(statements, shell.user_global_ns, shell.user_ns)
            result = eval(value, shell.user_global_ns, shell.user_ns) if value else None
        except BaseException as error:
            _end(execution, error)
            raise
        _end(execution, None)
        return result

    def _rewrite(self, lines: list[str]) -> list[str]:
        # Other magics transform their bodies too, and no `pre_run_cell` follows to start the trace.
        if not self.running.executions:
            with contained("%%gradtrace runs this cell as a block of code"):
                traced_anyway = bool(self.armed or self.watch) and not self._is_aside()
                return syntax.rewrite(lines, traced_anyway=traced_anyway)
        return lines

    def _is_aside(self) -> bool:
        """Whether this is a subshell, and another cell is running.

        The history, the last error and `%gradtrace on` all follow one cell at a time.
        """
        thread = threading.current_thread()
        return thread is not threading.main_thread() and bool(self._busy - {thread})

    def _before_cell(self, info: ExecutionInfo) -> None:
        outer = self.running.executions
        execution = _Execution(info.raw_cell, is_aside=outer[0].is_aside if outer else self._is_aside())
        self._busy.add(threading.current_thread())
        with contained("this cell runs untraced"):
            execution.cell = registry.register_starting(self._shell, info, self.running.cell)
            if not outer:
                if not execution.is_aside:
                    history.cell_starts(execution.cell)
                    self.last_error.cell_starts(execution.cell)
                execution.finish = self._start_trace(execution.cell, is_aside=execution.is_aside)
            if execution.finish:
                self.last_error.is_traced |= not execution.is_aside
                execution.undo.enter_context(_ordinary_tracebacks(self._shell))
        outer.append(execution)

    def _start_trace(self, cell: Cell, *, is_aside: bool) -> runs.Finish | None:
        armed = None
        if not is_aside:
            armed, self.armed = self.armed, None
        if syntax.asks_for_trace(cell.text):
            options = syntax.requested_options(cell.text)
            options = (
                replace(options, deep=True, light=False) if options and armed and armed.deep else options
            )
            return runs.trace_cell(self._shell, self._remember, cell, options) if options else None
        if armed:
            return runs.trace_cell(self._shell, self._remember, cell, armed)
        return self.watch.trace_cell(cell) if self.watch and not is_aside else None

    def _after_cell(self, result: ExecutionResult | None) -> None:
        executions = self.running.executions
        # An empty cell, and the one that loads the extension, end without having been announced.
        if not executions or (result and result.info and result.info.raw_cell != executions[-1].raw_cell):
            return
        execution, error = executions.pop(), _error_of(result)
        _end(execution, error)
        if executions:
            return
        self._busy.discard(threading.current_thread())
        if not execution.is_aside:
            history.cell_ended(failed=error is not None)
            with contained("%gradtrace may not know of this cell's error"):
                self.last_error.cell_ended(error)
        elif self.watch and not execution.finish and _has_built_a_graph(execution.cell):
            print("gradviz: this ran beside another cell, and was not traced", file=sys.stderr)


def _has_built_a_graph(cell: Cell | None) -> bool:
    return cell is not None and registry.next_node_number() != cell.first_node


def _end(execution: _Execution, error: BaseException | None) -> None:
    with contained("the trace of this cell cannot be shown"), execution.undo:
        if execution.finish:
            execution.finish(error)
            hide_tracer_frames(error)


def _error_of(result: ExecutionResult | None) -> BaseException | None:
    """A kernel interrupts a cell with top-level `await` by cancelling it, which may leave no result."""
    if result is None or isinstance(result.error_in_exec, asyncio.CancelledError):
        return KeyboardInterrupt()
    return result.error_in_exec if result.error_before_exec is None else result.error_before_exec


@contextmanager
def _ordinary_tracebacks(shell: InteractiveShell) -> Iterator[None]:
    """IPython has no event between an error and its display; `set_custom_exc` would evict the user's."""
    show, replaced = shell.showtraceback, vars(shell).get("showtraceback")

    def showtraceback(*args: Any, **kwargs: Any) -> None:
        with contained("the traceback includes gradviz's own frames"):
            hide_tracer_frames(sys.exception())
        show(*args, **kwargs)

    vars(shell)["showtraceback"] = showtraceback
    try:
        yield
    finally:
        if vars(shell).get("showtraceback") is showtraceback:
            del vars(shell)["showtraceback"]
            if replaced is not None:
                vars(shell)["showtraceback"] = replaced
