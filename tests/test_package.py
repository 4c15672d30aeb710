"""The package as a whole: its names, its layers and what importing it costs."""

import ast
import subprocess
import sys
from pathlib import Path

import beam_llm

LAYERS = [
    *("cli", "job", "planning", "dataflow", "connectors", "handlers", "generate", "inference", "tasks"),
    *("batching", "engine", "models", "schemas", "user_code", "core"),
]
PACKAGE = Path(beam_llm.__file__).parent


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_every_public_name_loads_and_has_a_docstring():
    assert [name for name in beam_llm.__all__ if not getattr(beam_llm, name).__doc__] == []


def test_imports_point_down_and_never_at_vllm_or_torch():
    for file in PACKAGE.glob("*/**/*.py"):
        allowed = LAYERS[LAYERS.index(file.relative_to(PACKAGE).parts[0]) :]
        for name in imports(file):
            assert name[0] not in ("vllm", "torch", "transformers"), file
            assert name[0] != "beam_llm" or name[1] in (*allowed, "__version__"), file


def test_the_command_starts_without_loading_beam():
    code = "import sys, beam_llm.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert {"apache_beam", "deltalake", "pandas", "mlflow"}.isdisjoint(loaded)
