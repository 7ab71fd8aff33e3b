"""The rules that make single changes to Python, Triton, C++ and CUDA source. No change moves a line."""

import ast
import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

_OPERATORS = {
    "relational": {"<": "<=", "<=": "<", ">": ">=", ">=": ">", "==": "!=", "!=": "=="},
    "arithmetic": {"+": "-", "-": "+", "*": "+", "/": "*", "//": "%", "%": "//", "+=": "=", "-=": "+=", "*=": "="},
    "bitwise": {"&": "|", "|": "&", "^": "|", "<<": ">>", ">>": "<<", "|=": "="},
    "logical": {"&&": "||", "||": "&&", "and": "or", "or": "and"},
}
_RULE_OF = {old: (rule, new) for rule, pairs in _OPERATORS.items() for old, new in pairs.items()}
_OPPOSITES = {"min": "max", "minimum": "maximum", "fminf": "fmaxf", "amin": "amax"}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}
_NARROWER = {"int64": "int32", "int32": "int16", "float32": "bfloat16", "float": "bfloat16", "double": "half"}
# These could change only speed, or which sizes are refused.
_LEFT_ALONE = re.compile(r"prefetch|PREFETCH|static_assert|alignas|__align__|__launch_bounds__|\brequire_|\brefuse_")
_LEFT_ALONE_FUNCTIONS = re.compile(r"require_.*|_launch_settings|_splits|qb_read|qb_has_threads")

_NOT_CODE = re.compile(r'//.*|"(?:\\.|[^"\\])*"|^[ \t]*#.*', re.MULTILINE)
_NUMBER = re.compile(r"(?<![\w.])(0x[\dA-Fa-f]+(?![.\w])|\d+\.\d+(?:e-?\d+)?|\d+(?![.\dxe]))")
_WAIT = re.compile(
    r"(?:__syncthreads|__syncwarp|sync_splits|commit_copies|await_\w+(?:<.*>)?)\(\);"
    r'|asm volatile\("(?:bar|griddepcontrol\.wait).*\);'
)
_STATEMENT = re.compile(r"^ +(?!return|else)([\w.:*]+(?:<[\w, ]+>)?(?:\(.*\)|(?:\[.*\])* [-+*|]?= .*);) *$", re.M)

Edit = tuple[str, int, int, str]  # the rule, the start and end of the old text, and the new


@dataclass(frozen=True)
class Mutation:
    file: str
    rule: str
    line: int
    block: range  # the lines of the innermost block around it
    is_jitted: bool
    before: str  # the line
    after: str
    twin: int  # tells apart equal changes of equal lines
    edit: tuple[int, int, str]

    @property
    def key(self) -> str:
        """It stays the same when the line moves."""
        return hashlib.sha256(repr((self.file, self.before, self.after, self.twin)).encode()).hexdigest()[:8]

    def applied_to(self, source: str) -> str:
        start, end, new = self.edit
        return source[:start] + new + source[end:]


def mutations_of(file: str, source: str) -> list[Mutation]:
    edits, blocks, left_alone, jitted = (_in_python if file.endswith(".py") else _in_c)(source)
    lines, seen, found = source.splitlines(), Counter[tuple[str, str]](), []
    for rule, start, end, new in sorted(edits, key=lambda edit: edit[1:]):
        number, first = source.count("\n", 0, start) + 1, source.rfind("\n", 0, start) + 1
        line = lines[number - 1]
        if "\n" in source[start:end] or _LEFT_ALONE.search(line) or any(number in span for span in left_alone):
            continue
        texts = line.strip(), (line[: start - first] + new + line[end - first :]).strip()
        block = min((span for span in blocks if number in span), key=len, default=range(1, len(lines) + 1))
        is_jitted = any(number in span for span in jitted)
        found.append(Mutation(file, rule, number, block, is_jitted, *texts, seen[texts], (start, end, new)))
        seen[texts] += 1
    return found


def _other_number(text: str) -> str:
    """A mask loses its lowest bit, a fraction grows by a sixteenth, and a whole number by one."""
    if text.startswith("0x"):
        return hex(int(text, 16) & int(text, 16) - 1)
    return str(int(text) + 1) if text.isdigit() else repr(float(text) * 17 / 16 or 1.0)


def _in_c(source: str) -> tuple[list[Edit], list[range], list[range], list[range]]:
    """Our style puts spaces around a binary operator, and around no other `<`, `*` or `&`."""
    code = _NOT_CODE.sub(lambda match: " " * len(match[0]), source)
    edits: list[Edit] = []
    for match in re.finditer(r"(?<=\S )[-+*/%&|^<>=!]+(?= |$)", code, re.MULTILINE):
        if match[0] in _RULE_OF:
            rule, new = _RULE_OF[match[0]]
            edits.append((rule, *match.span(), new.replace("//", "/")))
    edits += [("constant", *match.span(), _other_number(match[0])) for match in _NUMBER.finditer(code)]
    for match in re.finditer(r"\w+", code):
        if match[0] in _OPPOSITES and code[match.end()] in "(<":
            edits.append(("min and max", *match.span(), _OPPOSITES[match[0]]))
        elif match[0] in ("int64_t", "size_t") and code[match.start() - 1] != "<":
            edits.append(("narrowed type", *match.span(), "int"))
    waits = [match.span() for match in _WAIT.finditer(source) if code[match.start()] != " "]
    edits += [("dropped wait", *span, ";") for span in waits]
    statements = (match.span(1) for match in _STATEMENT.finditer(code) if match[1].count("(") == match[1].count(")"))
    edits += [("dropped statement", *span, ";") for span in statements if span not in waits]
    for start, end in _pairs(code, "()"):
        if code.endswith("if ", 0, start):
            leaves = re.match(r"\s*(return|continue)", code[end + 1 :])
            edits.append(("dropped mask", start + 1, end, "false" if leaves else "true"))

    blocks, left_alone = [], []
    for start, end in _pairs(code, "{}"):
        span = range(code.count("\n", 0, start) + 1, code.count("\n", 0, end) + 2)
        blocks += [span] if len(span) > 2 else []
        names = re.findall(r"(\w+)\(", code[code.rfind("\n", 0, start) : start])
        left_alone += [span] if any(map(_LEFT_ALONE_FUNCTIONS.fullmatch, names)) else []
    return edits, blocks, left_alone, []


def _pairs(code: str, brackets: str) -> Iterator[tuple[int, int]]:
    opened = []
    for place, character in enumerate(code):
        if character == brackets[0]:
            opened.append(place)
        elif character == brackets[1] and opened:
            yield opened.pop(), place


def _in_python(source: str) -> tuple[list[Edit], list[range], list[range], list[range]]:
    starts = [0, 0, *(match.end() for match in re.finditer("\n", source))]  # by line number

    def span(node: ast.AST) -> tuple[int, int]:
        return starts[node.lineno] + node.col_offset, starts[node.end_lineno] + node.end_col_offset

    def text(node: ast.AST) -> str:
        return source[slice(*span(node))]

    def between(left: ast.AST, right: ast.AST) -> Iterator[Edit]:
        match = re.compile(r"[^\s()]+").search(source, span(left)[1], span(right)[0])
        if match and match[0] in _RULE_OF:
            rule, new = _RULE_OF[match[0]]
            yield rule, *match.span(), new

    def edits_of(node: ast.AST) -> Iterator[Edit]:
        match node:
            case ast.BinOp(left, _, right) | ast.Compare(left, _, [right, *_]) | ast.BoolOp(_, [left, right, *_]):
                yield from between(left, right)
            case ast.AugAssign(left, _, right):
                yield from between(left, right)
                yield "dropped statement", *span(node), "pass"
            case ast.Expr(ast.Call()) | ast.Assign([ast.Subscript()]):
                yield "dropped wait" if "barrier" in text(node) else "dropped statement", *span(node), "pass"
            case ast.Constant(value) if type(value) in (int, float):
                yield "constant", *span(node), _other_number(text(node))
            case ast.Attribute(_, name) if name in _NARROWER:
                yield "narrowed type", span(node)[1] - len(name), span(node)[1], _NARROWER[name]
            case ast.Call(function, arguments, keywords):
                name, end = text(function).rpartition(".")[2], span(function)[1]
                if name in _OPPOSITES:
                    yield "min and max", end - len(name), end, _OPPOSITES[name]
                masks = [keyword.value for keyword in keywords if keyword.arg == "mask"]
                masks += {"tl.where": arguments[:1], "tl.load": arguments[1:2], "tl.store": arguments[2:3]}.get(
                    text(function), []
                )
                yield from (("dropped mask", *span(mask), f"({text(mask)}) | True") for mask in masks)

    def lines(first: ast.AST, last: ast.AST) -> range:
        return range(first.lineno, last.end_lineno + 1)

    nodes = list(ast.walk(ast.parse(source)))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    hints = [getattr(node, field, None) for node in nodes for field in ("annotation", "returns")]
    in_hints = {part for hint in hints if hint for part in ast.walk(hint)}
    bodies = [getattr(node, field, None) for node in nodes for field in ("body", "orelse")]
    refusals = [node for node in nodes if isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)]
    left_alone = refusals + [function for function in functions if _LEFT_ALONE_FUNCTIONS.fullmatch(function.name)]
    return (
        [edit for node in nodes if node not in in_hints for edit in edits_of(node)],
        [lines(body[0], body[-1]) for body in bodies if body and isinstance(body, list)],
        [lines(node, node) for node in left_alone],
        [lines(node, node) for node in functions if any("jit" in text(mark) for mark in node.decorator_list)],
    )
