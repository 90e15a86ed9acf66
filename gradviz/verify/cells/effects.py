"""Which of the notebook's variables a cell reads, binds and may change, going by its syntax."""

import ast
import re
from contextlib import suppress
from dataclasses import dataclass, field

from IPython.core.inputtransformer2 import TransformerManager

from gradviz.verify.cells.magics import is_skipped, without_wrappers

# Calls that show or save their arguments and leave them as they are.
_LOOKS = re.compile(
    r"(print|pprint|display|len|repr|str|type|dir|help|(plt|sns|gradviz)\..*|(torch|np|numpy)\.save\w*"
    r"|.*\.(verify|head|describe|plot|hist|to_csv|savefig))"
)
# Calls that change the process, though they bind no name.
_SETTING = re.compile(
    r"(?!plt)(.*\.)?(?!\w*seed)(set_\w+|use_\w+|enable_\w+|chdir|putenv|load_dotenv|register\w*)"
    r"|sys\.path\.\w+|os\.environ\.\w+|exec|globals"
)
_IN_PLACE = re.compile(
    r"\w*[^_]_|append|extend|insert|update|add|pop|remove|clear|sort|reverse|shuffle|fill|set_\w+"
)
_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


@dataclass
class Effects:
    """`reads` are used before the cell binds them, and `overwrites` are bound whichever way it goes.
    `uses` are those that it looks up as it runs, which leaves out the bodies of its functions.

    `later` gives, for each function or class, the names that its body reads when it is called.
    `calls` are called or passed to a call, and `stores` get an attribute or item assigned, or are given
    to a call that works in place. `writers` are the functions that do that to their arguments.
    `constants` are bound to what no call changes: modules, functions, classes, numbers and strings.
    `functions` are those that it calls, as written, and `seeds` those that seed a random generator.
    `settings` are the variables through which it calls something like `set_default_dtype`.
    It `trains` if it calls `backward`, and `trainers` are the functions that do.
    """

    reads: set[str] = field(default_factory=set)
    uses: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    overwrites: set[str] = field(default_factory=set)
    constants: set[str] = field(default_factory=set)
    later: dict[str, set[str]] = field(default_factory=dict)
    calls: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)
    functions: set[str] = field(default_factory=set)
    writers: set[str] = field(default_factory=set)
    trainers: set[str] = field(default_factory=set)
    settings: set[str] = field(default_factory=set)
    affects_all: bool = False
    loops: bool = False
    trains: bool = False

    @property
    def seeds(self) -> set[str]:
        return {function for function in self.functions if "seed" in function.rpartition(".")[2]}


def effects_of(text: str) -> Effects:
    """A cell that does not parse never ran, so it has none."""
    reader = _Reader()
    for statement in statements_of(text):
        reader.certain = isinstance(
            statement, ast.Assign | ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
        )
        reader.visit(statement)
    return reader.effects


def statements_of(text: str) -> list[ast.stmt]:
    with suppress(SyntaxError, ValueError, RecursionError):
        return ast.parse(TransformerManager().transform_cell(without_wrappers(text))).body
    return []


class _Reader(ast.NodeVisitor):
    """Visits in the order of execution: values before their targets."""

    def __init__(self) -> None:
        self.effects = Effects()
        self.certain = False
        self._looking = False
        self._hidden: set[str] = set()

    def visit_Name(self, node: ast.Name) -> None:
        if node.id in self._hidden:
            return
        if isinstance(node.ctx, ast.Store):
            self._bind(node.id)
        elif node.id not in self.effects.binds:
            self.effects.reads.add(node.id)
            self.effects.uses.add(node.id)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign | ast.NamedExpr) -> None:
        if node.value is not None:
            self.visit(node.value)
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self.visit(target)
                if isinstance(node.value, ast.Lambda) and isinstance(target, ast.Name):
                    self.effects.later[target.id] = _free_names(node.value)
                if _is_constant(node.value):
                    self.effects.constants |= _names(target) - self.effects.stores

    visit_AnnAssign = visit_NamedExpr = visit_Assign

    def visit_Expr(self, node: ast.Expr) -> None:
        # A line such as `net.weight.norm(), loss.item()` is there to be displayed.
        was_looking = self._looking
        self._looking |= isinstance(node.value, ast.Tuple | ast.Attribute | ast.Subscript | ast.BinOp)
        self.generic_visit(node)
        self._looking = was_looking

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.effects.reads |= _names(node.target) - self.effects.binds
        self.effects.uses |= _names(node.target) - self.effects.binds
        self.visit(node.value)
        self.visit(node.target)

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        # The loop's variable is a way to change what the loop goes over.
        self.effects.calls |= _names(node.iter)
        self.effects.loops = True
        for child in (node.iter, node.target, *node.body, *node.orelse):
            self.visit(child)

    visit_AsyncFor = visit_For

    def visit_ListComp(self, node: _Comprehension) -> None:
        outer = self._hidden
        self._hidden = outer.union(*(_names(generator.target) for generator in node.generators))
        self.generic_visit(node)
        self._hidden = outer

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> None:
        if not isinstance(node.ctx, ast.Load):
            self.effects.stores |= _names(node.value)
            self.effects.affects_all |= ast.unparse(node.value) in ("os.environ", "sys", "sys.path")
        self.generic_visit(node)

    visit_Subscript = visit_Attribute

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            self.effects.affects_all |= name == "*"
            self.effects.constants.add(name)
            if alias.asname or "." not in alias.name:
                self._bind(name)
            else:  # `import a.b` adds to what an earlier `import a.c` loaded
                self.effects.binds.add(name)

    visit_ImportFrom = visit_Import

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        self.effects.later[node.name] = _free_names(node)
        signatures = (each for each in (node, *node.body) if isinstance(each, _Function))
        defaults = (each for f in signatures for each in (*f.args.defaults, *f.args.kw_defaults) if each)
        for eager in (*node.decorator_list, *getattr(node, "bases", ()), *defaults):
            self.effects.uses |= _names(eager) - self.effects.binds
        self.effects.reads |= _free_names(node) - self.effects.binds
        self.effects.constants.add(node.name)
        arguments = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)} - {"self"}
        if any(not arguments.isdisjoint(_written_by(each)) for each in ast.walk(node)):
            self.effects.writers.add(node.name)
        if isinstance(node, _Function) and any(map(_trains, ast.walk(node))):
            self.effects.trainers.add(node.name)
        self._bind(node.name)

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def visit_Lambda(self, node: ast.Lambda) -> None:
        self.effects.later.setdefault("<lambda>", set()).update(_free_names(node))

    def visit_Call(self, node: ast.Call) -> None:
        function, was_looking = ast.unparse(node.func), self._looking
        if function.startswith("get_ipython()."):
            self._visit_magic(function.removeprefix("get_ipython()."), node)
            return
        if _SETTING.fullmatch(function):
            self.effects.settings.add(function.partition(".")[0])
        self.effects.stores |= _written_by(node) - self._hidden
        self.effects.functions.add(function)
        self.effects.trains |= _trains(node)
        self._looking |= bool(_LOOKS.fullmatch(function))
        if not self._looking:
            self.effects.calls |= _names(node)
        self.generic_visit(node)
        self._looking = was_looking

    def _visit_magic(self, method: str, node: ast.Call) -> None:
        name, line, *_ = [str(a.value) for a in node.args if isinstance(a, ast.Constant)] + ["", ""]
        if method == "system" or (method.endswith("_magic") and is_skipped(name, line)):
            return
        if method == "run_line_magic" and name == "time":
            for statement in statements_of(line):
                self.visit(statement)
            return
        # Such as `%run` or `%cd`: what it does is unknown, and any word in it may be a variable.
        self.effects.affects_all |= method != "getoutput"
        self.effects.reads |= set(re.findall(r"\w+", ast.unparse(node))) - self.effects.binds

    def _bind(self, name: str) -> None:
        self.effects.binds.add(name)
        if self.certain:
            self.effects.overwrites.add(name)


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _written_by(node: ast.AST) -> set[str]:
    """The variables whose contents a call or an assignment changes."""
    match node:
        case ast.Call(ast.Attribute(owner, name), arguments, keywords):
            if _IN_PLACE.fullmatch(name) or any(each.arg == "inplace" for each in keywords):
                is_function = ast.unparse(owner).endswith(("init", "random", "utils", "torch"))
                return set().union(*map(_names, arguments[:1])) if is_function else _root(owner)
        case ast.AugAssign(target):
            return _root(target)
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return _root(node)
    return set()


def _trains(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "backward"


def _root(node: ast.AST) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _is_constant(node: ast.expr) -> bool:
    match node:
        case ast.Tuple(parts):
            return all(map(_is_constant, parts))
        case ast.IfExp(_, one, other):
            return _is_constant(one) and _is_constant(other)
        case ast.Call(function):
            return ast.unparse(function) == "torch.device"
    return isinstance(node, ast.Constant) and node.value is not None


def _free_names(node: ast.AST) -> set[str]:
    """The names that code looks up outside the functions that it is in."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    if not isinstance(node, _Function):
        return set().union(*map(_free_names, ast.iter_child_nodes(node)))
    body = node.body if isinstance(node.body, list) else [node.body]
    inside = [each for part in body for each in ast.walk(part)]
    local = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    local |= {each.id for each in inside if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    local -= {name for each in inside if isinstance(each, ast.Global) for name in each.names}
    outside = (child for child in ast.iter_child_nodes(node) if child not in body)
    return (set().union(*map(_free_names, body)) - local).union(*map(_free_names, outside))
