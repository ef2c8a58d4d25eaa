import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter
from importlib.metadata import packages_distributions
from pathlib import Path

from cls_core.exports.mlflow_export import _REQUIREMENTS, _RUNTIMES
from tests.tiny import ROOT


def test_every_package_that_the_source_imports_is_declared():
    def plain(requirement):
        return re.sub(r"[-_.]", "", re.match(r"[\w.-]+", requirement)[0].lower())

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = set(map(plain, project["dependencies"] + extras["hub"] + extras["onnx"]))
    imported = set()
    for path in [*ROOT.glob("cls_core/**/*.py"), *ROOT.glob("tune/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            imported.update(name.partition(".")[0] for name in [*names, getattr(node, "module", None)] if name)
    providers = packages_distributions()
    others = imported - sys.stdlib_module_names - {"cls_core", "tune"}
    assert not [name for name in others if not declared & set(map(plain, providers[name]))]


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_bytes()) for path in [*ROOT.glob("cls_core/**/*.py"), *ROOT.glob("tune/**/*.py")])
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_an_mlflow_model_requires_every_library_that_predicting_imports():
    script = (
        "import sys, cls_core; cls_core.load(sys.argv[1]).predict(['owl']);"
        "print(*(m.__file__ for name, m in sys.modules.items() if name.startswith('cls_core')), sep='\\n')"
    )
    model = ROOT / "tests/stored/v3/mlruns/studies/space/model"
    files = subprocess.check_output([sys.executable, "-c", script, model], text=True, cwd=ROOT).splitlines()
    source = "\n".join(Path(file).read_text() for file in files)
    imported = set(re.findall(r"^(?:from|import) (\w+)", source, re.MULTILINE)) - sys.stdlib_module_names
    assert "torch" in imported and imported - {"cls_core"} <= {
        name.partition(".")[0] for name in (*_REQUIREMENTS, *_RUNTIMES["load"])
    }
