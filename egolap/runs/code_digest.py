"""Identifies a user's function by its code, so that a resumed run notices an edit."""

import ast
import inspect
import pkgutil

import xxhash


def code_digest(name: str) -> str:
    """Hashes the function or class `module:name`, and all that it uses in that module. Comments do not count."""
    module_name, _, wanted = name.partition(":")
    try:
        statements = ast.parse(inspect.getsource(pkgutil.resolve_name(module_name))).body
    except (OSError, TypeError):  # a compiled module has no source
        return ""
    used: list[ast.stmt] = []
    names = {wanted}
    while more := [each for each in statements if each not in used and _defined_by(each) & names]:
        used += more
        names |= {node.id for each in more for node in ast.walk(each) if isinstance(node, ast.Name)}
    source = "\n".join(ast.unparse(each) for each in statements if each in used)
    return xxhash.xxh3_64_hexdigest(source.encode())


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name for alias in statement.names}
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
