"""From a kernel's PTX to its Program. Every call is inlined."""

from quantbench.errors import InputError, Unsupported
from quantbench.simulator.ptx.flags import mark_flags
from quantbench.simulator.ptx.instructions.wgmma import let_pairs_move_before_their_wait  # and every translation
from quantbench.simulator.ptx.lanewise import choose_lanewise_handlers
from quantbench.simulator.ptx.lowering import FLOAT_TRANSLATIONS, TRANSLATIONS, Label, Lowering, SymbolTable
from quantbench.simulator.ptx.program import GUARD_NEGATED, Instruction, Program, Symbol
from quantbench.simulator.ptx.registers import share_registers
from quantbench.simulator.ptx.repeated_loads import merge_repeated_loads
from quantbench.simulator.ptx.syntax import Function, Line, PtxModule, PtxScope, Statement, variable
from quantbench.simulator.ptx.types import FLOATS, Unknown

_FLOAT_TYPES = frozenset((*FLOATS, "f32x2"))
_MOST_INSTRUCTIONS = 2_000_000


def translate(module: PtxModule, entry: str) -> Program:
    if entry not in module.functions:
        raise InputError(f"the PTX has no kernel called {entry}: it has {', '.join(module.functions) or 'none'}")
    translator, kernel = _Translator(module), module.functions[entry]
    try:
        parameters = [variable(text) for text in kernel.parameters]
    except Unknown as error:
        raise Unsupported(f"the PTX executor does not know the parameter `{error}`") from None
    symbols = {parameter.name: translator.program.place_parameter(parameter) for parameter in parameters}
    translator.inline(entry, symbols, ())
    translator.program.instructions.append(Instruction("exit", (), Statement("exit", ())))
    let_pairs_move_before_their_wait(translator.program)
    mark_flags(translator.program)
    merge_repeated_loads(translator.program)
    choose_lanewise_handlers(translator.program)
    share_registers(translator.program)
    return translator.program


class _Translator:
    def __init__(self, module: PtxModule) -> None:
        self.program, self._module = Program(), module
        self._globals = SymbolTable(self.program, PtxScope(variables=module.variables), None)
        self._returns: dict[str, Label] = {}  # of the functions that are being inlined, innermost last

    def inline(self, name: str, parameters: dict[str, Symbol], callers: tuple[Line, ...]) -> None:
        if len(self.program.instructions) > _MOST_INSTRUCTIONS:
            raise Unsupported(f"it has more than {_MOST_INSTRUCTIONS} instructions once its calls are inlined")
        names = SymbolTable(self.program, PtxScope(), self._globals)
        names.known.update(parameters)
        end = self._returns[name] = Label()
        self._scope(self._module.functions[name].body, names, callers)
        end.pc = len(self.program.instructions)
        _aim(self._returns.pop(name))

    def _scope(self, scope: PtxScope, outer: SymbolTable, callers: tuple[Line, ...]) -> None:
        names = SymbolTable(self.program, scope, outer)
        for item in scope.items:
            if isinstance(item, Statement):
                self._statement(Statement(item.text, item.lines + callers) if callers else item, names)
            elif isinstance(item, PtxScope):
                self._scope(item, names, callers)
            else:
                names.label(item).pc = len(self.program.instructions)
        for named in names.known.values():
            if isinstance(named, Label):
                _aim(named)

    def _statement(self, statement: Statement, names: SymbolTable) -> None:
        """One that is unknown stops the kernel only if a thread comes to it."""
        start, op = len(self.program.instructions), None
        try:
            op = Lowering(self.program, statement, names, is_in_kernel=len(self._returns) == 1)
            if op.opcode == "call":
                self._call(op)
            elif op.opcode == "ret":
                self._return(op)
            elif op.opcode in FLOAT_TRANSLATIONS and op.has(_FLOAT_TYPES):
                FLOAT_TRANSLATIONS[op.opcode](op)
            else:
                op.require(op.opcode in TRANSLATIONS)
                TRANSLATIONS[op.opcode](op)
            op.require(not op.modifiers)
        except Unknown:
            del self.program.instructions[start:]
            guard, flags = (op.guard, op.guard_flags) if op else (0, 0)
            self.program.instructions.append(Instruction("stop", (), statement, guard=guard, flags=flags))
            self.program.stops[start] = "unknown"
        if len(self.program.instructions) == start:  # a hint is work too
            self.program.instructions.append(Instruction("nothing", (), statement))
        self.program.instructions[start].is_first = True

    def _return(self, op: Lowering) -> None:
        op.take("uni")
        op.operands(0)
        if op.is_in_kernel:
            op.emit("exit", ())
        else:
            op.branch(next(reversed(self._returns.values())))

    def _call(self, op: Lowering) -> None:
        op.take("uni")
        texts = list(op.operands(1, 2, 3))
        results = op.vector(texts.pop(0)) if texts[0].startswith("(") else []
        op.require(len(texts) in (1, 2))
        name, arguments = texts[0], op.vector(texts[1]) if texts[1:] else []
        if name == "__assertfail":
            op.stop("assert")
        elif name != "vprintf":  # prints nothing
            op.require(name in self._module.functions and name not in self._returns)
            bound = _bind(op, self._module.functions[name], [*results, *arguments])
            skip = Label()
            if op.guard:
                op.branch(skip).flags ^= GUARD_NEGATED
            self.inline(name, bound, op.statement.lines)
            skip.pc = len(self.program.instructions)
            _aim(skip)


def _bind(op: Lowering, function: Function, given: list[str]) -> dict[str, Symbol]:
    """A function's parameters are its caller's variables, under other names."""
    declared = [variable(text).name for text in (*function.results, *function.parameters)]
    symbols = [found for name in given if isinstance(found := op.names.find(name), Symbol)]
    op.require(len(declared) == len(given) == len(symbols))
    return dict(zip(declared, symbols, strict=True))


def _aim(label: Label) -> None:
    for branch in label.branches:
        branch.mode = label.pc
