import ast

import pytest

from tests.tiny import ROOT


def imported_by(path):
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return names + [node.module for node in nodes if isinstance(node, ast.ImportFrom)]


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("cls_core", ("tune", "ray", "optuna", "mlflow")),
        ("cls_core/training", ("cls_core.tasks.text", "cls_core.tasks.graph")),
        ("tune", ("cls_core.tasks.text", "cls_core.tasks.graph")),
    ],
)
def test_imports_run_one_way(folder, forbidden):
    imports = [(path.name, name) for path in (ROOT / folder).rglob("*.py") for name in imported_by(path)]
    assert imports and not [pair for pair in imports if pair[1].startswith(forbidden)]
