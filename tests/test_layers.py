import ast

import pytest

from tests import rigs

LAYERS = {
    "reference": set(),
    "engine": {"reference"},
    "kernels": {"engine"},
    "runners": {"engine", "reference"},
    "db": {"engine"},
}


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_go_one_way(folder):
    imported = set()
    for path in (rigs.REPOSITORY / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) else []
            imported |= {name.split(".")[1] for name in names if name.startswith("gate.")}

    assert imported - {folder} <= LAYERS[folder]
