"""The direction of imports, the kinds' faces, and what a wheel holds."""

import ast
import importlib
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.launch import ROOT

KINDS = {"ratings", "clicks", "sentences", "graphs", "regression"}
MAY_IMPORT = {
    "core": set(),
    "kernels": {"kernels"},
    "tables": {"tables"},
    "upstream": {"upstream", "kernels", "tables", *KINDS},
    **{kind: {kind, "kernels", "tables"} for kind in KINDS},
}
SCRIPTS = sorted(ROOT.glob("*.py"))
MODULES = sorted(ROOT.glob("common/**/*.py"))


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    wrong = []
    for path in SCRIPTS + MODULES:
        place = "core" if path.parent.name == "common" else path.parent.name
        allowed = MAY_IMPORT.keys() if path in SCRIPTS else MAY_IMPORT[place]
        forbidden = MAY_IMPORT.keys() - allowed
        for name in imports_of(path):
            top, _, rest = name.partition(".")
            is_script = top in [script.stem for script in SCRIPTS]
            if is_script or (top == "common" and rest.partition(".")[0] in forbidden):
                wrong.append(f"{path.relative_to(ROOT)} imports {name}")
    assert wrong == []


@pytest.mark.parametrize("kind", sorted(KINDS))
def test_each_kind_of_data_has_the_same_face_and_scripts_import_only_that(kind):
    face = importlib.import_module(f"common.{kind}")
    assert {"add_flags", "load", "evaluate", "close", "predictor"} <= set(face.__all__)
    for script in ROOT.glob("train_*.py"):
        assert [name for name in imports_of(script) if name.startswith(f"common.{kind}.")] == []


def test_a_wheel_holds_every_module_and_the_gp_network(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    source = tmp_path / "source"
    shutil.copytree(ROOT / "common", source / "common")
    for path in [*SCRIPTS, *(ROOT / name for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE"))]:
        shutil.copy(path, source)
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith((".py", ".pt"))}
    modules = {str(path.relative_to(ROOT)) for path in [*SCRIPTS, *ROOT.glob("common/**/*.py")]}
    assert packed == {*modules, "common/regression/network.pt"}
