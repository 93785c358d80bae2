"""The settings of the process take effect without a call."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

from egolap import process

PACKAGE = Path(process.__file__).parent


def run(program, home):
    """Runs a program with none of the settings inherited, and returns the JSON that it prints."""
    clean = {name: value for name, value in os.environ.items() if name not in process.environment()}
    clean |= {"HOME": str(home), "XDG_CACHE_HOME": str(home)}
    return json.loads(subprocess.check_output([sys.executable, "-c", program], env=clean))


def test_importing_the_package_changes_nothing(tmp_path):
    program = """
import json, os, sys
before = dict(os.environ)
import egolap
print(json.dumps([dict(os.environ) == before, sorted({"jax", "numpy"} & set(sys.modules))]))
"""
    assert run(program, tmp_path) == [True, []]


def test_the_settings_take_effect_even_after_jax_has_run(tmp_path):
    program = """
import json, os, jax
jax.numpy.ones(2).sum()
import egolap.model.trunk
seconds = jax.config.jax_persistent_cache_min_compile_time_secs
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.jit(lambda x: x + 2)(1.0)
print(json.dumps([seconds, os.environ["XLA_FLAGS"]]))
"""
    assert run(program, tmp_path) == [0.1, "--xla_gpu_deterministic_ops=true"]
    assert list(tmp_path.glob("**/egolap/jax/*lambda*"))


def test_what_the_user_has_told_jax_wins(tmp_path):
    program = """
import json, jax
jax.config.update("jax_compilation_cache_dir", "mine")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 7)
import egolap.model.trunk
print(json.dumps([jax.config.jax_compilation_cache_dir, jax.config.jax_persistent_cache_min_compile_time_secs]))
"""
    assert run(program, tmp_path) == ["mine", 7]


def test_every_module_that_imports_jax_brings_the_settings():
    imports, tuned = {}, set()
    for file in PACKAGE.rglob("*.py"):
        name = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        imports[name] = {name.rpartition(".")[0]}
        for statement in ast.parse(file.read_text()).body:
            if isinstance(statement, ast.Import):
                imports[name] |= {alias.name for alias in statement.names}
            elif isinstance(statement, ast.ImportFrom):
                imports[name] |= {statement.module, *(f"{statement.module}.{alias.name}" for alias in statement.names)}
            elif isinstance(statement, ast.Expr) and ast.unparse(statement) == "process.tune()":
                tuned.add(name)
    for _ in imports:
        tuned |= {name for name, imported in imports.items() if imported & tuned}
    using_jax = {name for name, imported in imports.items() if any(each.split(".")[0] == "jax" for each in imported)}
    assert "egolap.vla" in using_jax
    assert using_jax - tuned == {"egolap.conversion.openpi_config"}  # which runs in openpi's environment
