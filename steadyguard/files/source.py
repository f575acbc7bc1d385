"""The code that an output depends on, read so that comments, docstrings and layout do not count."""

import ast
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

Code = Path | ModuleType | Callable[..., Any]


def read(code: Iterable[Code]) -> list[str]:
    """A path, a module or a package counts whole.

    A top-level function counts with the functions, classes and constants that it uses, however indirectly, from its
    own file and from any file beside it that is imported by its bare name (as the scripts import common.py).
    """
    texts = []
    for part in code:
        if isinstance(part, ModuleType):
            file = Path(inspect.getfile(part))
            part = file.parent if file.name == "__init__.py" else file
        if isinstance(part, Path):
            files = sorted(part.rglob("[!.]*.py")) if part.is_dir() else [part]
            texts += [ast.unparse(_parse(file)) for file in files]
        else:
            file = Path(inspect.getfile(inspect.unwrap(part)))
            texts += _definitions(file, part.__qualname__.partition(".")[0])
    return texts


def _parse(file: Path) -> ast.Module:
    tree = ast.parse(file.read_bytes(), file)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def _definitions(file: Path, name: str) -> list[str]:
    trees: dict[Path, ast.Module] = {}
    found: dict[tuple[Path, str], list[str]] = {}
    waiting = [(file, name)]
    while waiting:
        file, name = waiting.pop()
        if (file, name) in found or not file.exists():
            continue
        if file not in trees:
            trees[file] = _parse(file)
        statements = [statement for statement in trees[file].body if name in _defines(statement)]
        found[file, name] = [ast.unparse(statement) for statement in statements]
        for node in (node for statement in statements for node in ast.walk(statement)):
            if isinstance(node, ast.Name):
                waiting.append((file, node.id))
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):  # common.set_target
                waiting.append((file.with_name(f"{node.value.id}.py"), node.attr))
        for node in ast.walk(trees[file]):
            if isinstance(node, ast.ImportFrom):  # from common import set_target
                names = [alias.name for alias in node.names if (alias.asname or alias.name) == name]
                waiting += [(file.with_name(f"{node.module}.py"), imported) for imported in names]
    return [text for texts in found.values() for text in texts]


def _defines(statement: ast.stmt) -> set[str]:
    """The names that a top-level statement binds, or changes as `STYLES["x"] = ...` and `STYLES.update(...)` do."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    names.sort(key=lambda node: (node.lineno, node.col_offset))
    return {node.id for node in names if node is names[0] or isinstance(node.ctx, ast.Store)}
