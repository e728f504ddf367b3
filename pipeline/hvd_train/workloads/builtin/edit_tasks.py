"""Edit tasks made from short functions in the standard library's source, which is never run."""

import ast
import hashlib
import random
import sysconfig
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from string import Formatter

from hvd.base.errors import HVDError
from hvd_train.workloads.conversation import Conversation, user_message

_FUNCTION_CHARS = range(220, 521)  # about 60 to 140 tokens
_TASKS_PER_FUNCTION = 3
_FILES_PER_BATCH = 40
# Tests and extras that many installations leave out, and generated tables.
_SKIPPED_FOLDERS = {
    "__pycache__",
    "dist-packages",
    "encodings",
    "ensurepip",
    "idlelib",
    "lib2to3",
    "pydoc_data",
    "site-packages",
    "test",
    "tests",
    "tkinter",
    "turtledemo",
    "venv",
}


@dataclass(frozen=True)
class _Function:
    source: str
    code: str
    blanks: dict[str, str]  # what an instruction may refer to


def edit_tasks(prompt: str, instructions: list[str]) -> Iterator[Conversation]:
    """Every function once, in a seeded order, before any gets a second instruction."""
    functions = []
    for function in _library_functions():
        functions.append(function)
        yield _task(function, 0, prompt, instructions)
    if not functions:
        raise HVDError(
            "builtin: edit needs the standard library's .py files, which this Python lacks; "
            "use another workload"
        )
    for attempt in range(1, _TASKS_PER_FUNCTION):
        for function in functions:
            yield _task(function, attempt, prompt, instructions)


def _task(function: _Function, attempt: int, prompt: str, instructions: list[str]) -> Conversation:
    fitting = [each for each in instructions if _blanks_in(each) <= function.blanks.keys()]
    random.Random(function.code).shuffle(fitting)
    instruction = fitting[attempt].format_map(function.blanks)
    text = prompt.format(instruction=instruction, code=function.code)
    return Conversation(function.source, [user_message(text)], group=function.source)


def _blanks_in(instruction: str) -> set[str]:
    return {name for _, name, _, _ in Formatter().parse(instruction) if name}


def _library_functions() -> Iterator[_Function]:
    """Shuffled within batches of files, so that a small limit need not parse the whole library."""
    library = Path(sysconfig.get_path("stdlib"))
    names = [path.relative_to(library).as_posix() for path in _source_files(library)]
    names.sort(key=lambda name: hashlib.sha256(name.encode()).digest())
    seen = set()
    for start in range(0, len(names), _FILES_PER_BATCH):
        files = names[start : start + _FILES_PER_BATCH]
        batch = [function for name in files for function in _short_functions(library, name)]
        random.Random(start).shuffle(batch)
        for function in batch:
            if function.code not in seen:
                seen.add(function.code)
                yield function


def _source_files(folder: Path) -> Iterator[Path]:
    for path in folder.glob("*"):
        # Names with a hyphen, and the two below, differ between builds of one version.
        if "-" in path.name or path.name.startswith(("_sysconfigdata", "sitecustomize")):
            continue
        if path.suffix == ".py":
            yield path
        elif path.is_dir() and path.name not in _SKIPPED_FOLDERS:
            yield from _source_files(path)


def _short_functions(library: Path, name: str) -> Iterator[_Function]:
    try:
        text = (library / name).read_text(encoding="utf-8")
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
    except (OSError, SyntaxError, ValueError):
        return
    lines = text.split("\n")
    members = [node.body if isinstance(node, ast.ClassDef) else [node] for node in module.body]
    for node in (node for body in members for node in body):
        if not isinstance(node, ast.FunctionDef):
            continue
        code = textwrap.dedent("\n".join(lines[node.lineno - 1 : node.end_lineno]))
        has_body = len(node.body) > bool(ast.get_docstring(node))
        if len(code) in _FUNCTION_CHARS and code.startswith("def ") and has_body:
            yield _Function(f"stdlib/{name}:{node.lineno}", code, _blanks(node))


def _blanks(function: ast.FunctionDef) -> dict[str, str]:
    blanks = {"name": function.name}
    arguments = [each.arg for each in function.args.args if each.arg not in ("self", "cls")]
    if arguments:
        blanks["argument"] = arguments[0]
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            blanks.setdefault("variable", node.id)
    return blanks
