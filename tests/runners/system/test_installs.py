"""An install of the project that does not follow the commit must not pass it."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gate.runners.system.installs import package_names, pythons_activated_in, sites_of
from gate.runners.system.startup.sitecustomize import ProjectPackages

PIP = f"{sys.executable} -m pip --quiet"
OFFLINE = "--no-deps --no-build-isolation"
PYPROJECT = "[project]\nname = 'My.Kernels'\nversion = '1'\n"
TEST = "import mine\ndef test_answer(): assert mine.ANSWER == 1\n"
IMPORTS_LATE = "def test_other(): pass\ndef test_answer():\n    import mine\n    assert mine.ANSWER == 1\n"
SETTINGS = f"""
[[test]]
name = "unit"
command = "{sys.executable} -m pytest --junitxml=results.xml"
format = "junit"
result_file = "results.xml"
"""
WHEEL = f"{PIP} wheel {OFFLINE} -w {{other}}/dist ."
INSTALLS = {
    "a copy": "{install} .",
    "a wheel": WHEEL + " && {install} {other}/dist/*.whl",
    "an index": WHEEL + " && {install} --no-index -f {other}/dist my-kernels",
    "a copy of another clone": "{install} {other}",
    "another clone": "{install} --editable {other}",
    "this clone": "{install} --editable .",
}


def installed_then_broken(project, tmp_path, how, *, builds=False, test=TEST):
    """Returns the variables under which Python finds the install."""
    site, other = tmp_path / "env/site-packages", tmp_path / "other"
    install = INSTALLS[how].format(install=f"{PIP} install {OFFLINE} --upgrade --target {site}", other=other)
    project.write("pyproject.toml", PYPROJECT)
    project.write(".gitignore", "*.egg-info\nbuild\n__pycache__\nresults.xml\n")
    project.write("gate.toml", f"build = 'rm -rf build && {install}'{SETTINGS}" if builds else SETTINGS)
    project.write("tests/test_mine.py", test)
    project.write("src/mine/__init__.py", "ANSWER = 1")
    project.commit()
    shutil.copytree(project.root, other)
    subprocess.run(install, shell=True, cwd=project.root, check=True, capture_output=True)
    (site / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(site)!r})")
    project.write("src/mine/__init__.py", "ANSWER = 22")
    project.commit()
    return {"PYTHONPATH": str(site)}


@pytest.mark.slow
@pytest.mark.parametrize("how", [how for how in INSTALLS if how != "this clone"])
def test_an_install_of_an_earlier_commit_passes_neither_a_run_nor_a_comparison(project, tmp_path, how):
    env = installed_then_broken(project, tmp_path, how)

    ran, compared = project.run(env=env), project.compare(env=env)

    assert (ran.code, ran.run["dirty"]) == (0, True), ran
    assert "does not reach the installed my_kernels" in " ".join(ran.out.split())
    assert compared.code == 3, compared
    assert "comes from outside the checkout" in " ".join(compared.out.split())


@pytest.mark.slow
def test_a_test_whose_import_is_refused_on_both_sides_is_not_already_failing(project, tmp_path):
    compared = project.compare(env=installed_then_broken(project, tmp_path, "a copy", test=IMPORTS_LATE))

    assert (compared.code, list(compared.changes.values())) == (3, ["undecided"]), compared


@pytest.mark.slow
def test_an_editable_install_of_this_clone_is_judged_as_the_commit(project, tmp_path):
    env = installed_then_broken(project, tmp_path, "this clone")

    ran, compared = project.run(env=env), project.compare(env=env)

    assert (ran.code, ran.run["dirty"], compared.code) == (1, False, 1), (ran, compared)


@pytest.mark.slow
def test_a_copy_that_a_build_step_installs_again_is_judged_as_the_commit(project, tmp_path):
    ran = project.run(env=installed_then_broken(project, tmp_path, "a copy", builds=True))

    assert (ran.code, ran.run["dirty"]) == (1, False), ran


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("\ufeff[project]\r\nname = 'Liger-Kernel'\r\n", ["liger_kernel"]),
        ("[tool.poetry]\nname = 'fla'", ["fla"]),
        ("[tool.ruff]", []),
        ("project = 1", []),
        ("[project", []),
    ],
)
def test_the_projects_name_comes_from_pyproject(tmp_path, text, names):
    (tmp_path / "pyproject.toml").write_text(text, encoding="utf-8")

    assert package_names(tmp_path, tmp_path / "missing") == names


@pytest.mark.parametrize(
    ("file", "text", "names"),
    [
        ("setup.cfg", "[metadata]\nname = My-Kernels", ["my_kernels"]),
        ("setup.py", "setup(ext_modules=[Extension(name='_C')], name='my-kernels')", ["my_kernels"]),
        ("setup.py", "NAME = 'my_kernels'\nsetuptools.setup(name=NAME)", ["my_kernels"]),
        ("setup.py", "setup(name=computed())", []),
        ("setup.py", "setup(", []),
        ("setup.cfg", "no section", []),
    ],
)
def test_setuptools_files_name_the_project(tmp_path, file, text, names):
    (tmp_path / file).write_text(text)

    assert package_names(tmp_path) == names


@pytest.mark.parametrize(
    ("package", "modules", "is_ours"),
    [
        ("kernels", "__init__ rope norm", True),
        ("kernels", "__init__ rope removed_since", True),
        ("kernels", "__init__ hub lockfile", False),
        ("tests", "__init__", False),
        ("other", "__init__ rope norm", False),
    ],
)
def test_an_install_with_another_name_is_known_by_its_modules(tmp_path, package, modules, is_ours):
    ours = [f"tree/python/kernels/{name}.py" for name in ("__init__", "rope", "norm")]
    for name in (*ours, "tree/tests/__init__.py", *(f"site/{package}/{m}.py" for m in modules.split())):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (dist_info := tmp_path / "site/nightly-1.dist-info").mkdir()
    (dist_info / "top_level.txt").write_text(f"{package}\n_C\n")

    assert ProjectPackages(["mine"], [tmp_path / "tree"]).owns(dist_info) == is_ours


@pytest.mark.parametrize("sees_its_base", [False, True])
def test_a_venv_has_debians_folders_only_if_it_includes_the_systems(tmp_path, sees_its_base):
    own, base = (
        tmp_path / "env/lib/python3.12/site-packages",
        tmp_path / "usr/local/lib/python3.12/dist-packages",
    )
    for folder in (own, base, tmp_path / "env/bin"):
        folder.mkdir(parents=True)
    (python := tmp_path / "env/bin/python").symlink_to(tmp_path / "usr/bin/python3")
    (tmp_path / "env/pyvenv.cfg").write_text(f"include-system-site-packages = {str(sees_its_base).lower()}")

    assert sites_of(python, {}) == ({own, base} if sees_its_base else {own})


def scripted_then_broken(project, tmp_path, setting, how):
    """A script activates an environment that has the project, whose name setup.py computes."""
    environment, other = tmp_path / "env", tmp_path / "other"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    [site] = environment.glob("lib/python*/site-packages")
    (site / "pytest.pth").write_text(str(Path(pytest.__file__).parents[1]))
    project.write("setup.py", "import setuptools\nsetuptools.setup(name='-'.join(['my', 'kernels']))")
    project.write(".gitignore", "*.egg-info\nbuild\n__pycache__\nresults.xml\n")
    run = f"{setting} PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest --junitxml=results.xml"
    project.write("test.sh", f". {environment}/bin/activate\n{run}")
    project.write("gate.toml", re.sub("command = .*", 'command = "sh test.sh"', SETTINGS))
    project.write("tests/test_mine.py", TEST)
    project.write("src/mine/__init__.py", "ANSWER = 1")
    project.commit()
    shutil.copytree(project.root, other)
    install = INSTALLS[how].format(install=f"{PIP} install {OFFLINE} --target {site}", other=other)
    subprocess.run(install, shell=True, cwd=project.root, check=True, capture_output=True)
    project.write("src/mine/__init__.py", "ANSWER = 22")
    project.commit()


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["", "PYTHONPATH=tests"])
@pytest.mark.parametrize("how", ["a wheel", "another clone"])
def test_a_stale_install_is_found_behind_a_script_and_a_computed_name(project, tmp_path, setting, how):
    scripted_then_broken(project, tmp_path, setting, how)

    ran, compared = project.run(), project.compare()

    assert (ran.code, ran.run["dirty"], compared.code) == (0, True, 3), (ran, compared)
    assert "comes from outside the checkout" in " ".join(compared.out.split())


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "code"), [("", 1), ("PYTHONPATH=tests", 3)])
def test_an_editable_install_behind_a_script_is_redirected_or_refused(project, tmp_path, setting, code):
    scripted_then_broken(project, tmp_path, setting, "this clone")

    ran, compared = project.run(), project.compare()

    assert (ran.code, ran.run["dirty"], compared.code) == (1, False, code), (ran, compared)


@pytest.mark.parametrize(
    ("command", "activates"),
    [
        (". ~/envs/gpu/bin/activate && pytest", True),
        ("conda run -n gpu pytest", True),
        ('micromamba run --prefix="$HOME/envs/gpu" pytest', True),
        ("pytest -m gpu", False),
    ],
)
def test_an_environment_that_a_command_activates_is_found(tmp_path, monkeypatch, command, activates):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "envs/gpu/conda-meta").mkdir(parents=True)
    (tmp_path / ".conda").mkdir()
    (tmp_path / ".conda/environments.txt").write_text(f"{tmp_path}/envs/other\n{tmp_path}/envs/gpu\n")

    assert pythons_activated_in(command) == ([tmp_path / "envs/gpu/bin/python"] if activates else [])


@pytest.mark.slow
def test_a_stale_copy_in_an_activated_environment_makes_the_run_dirty(project):
    environment = project.root.parent / "env"
    (environment / "bin").mkdir(parents=True)
    (environment / "bin/activate").touch()
    project.write("setup.py", "setup(name='my-kernels')")
    project.write(
        "log",
        "running 1 test\ntest t ... ok\n\ntest result: ok. 1 passed; 0 failed; "
        "0 ignored; 0 measured; 0 filtered out\n",
    )
    project.write(
        "gate.toml",
        f'[[test]]\nname = "t"\nformat = "cargo"\ncommand = ". {environment}/bin/activate && cat log"',
    )
    project.commit()
    assert project.run().run["dirty"] is False

    (environment / "lib/python3.11/site-packages/my_kernels-1.0.dist-info").mkdir(parents=True)

    assert project.run().run["dirty"] is True


@pytest.mark.slow
def test_a_stale_copy_beside_a_programs_python_makes_the_run_dirty(project):
    (python := project.root.parent / "env/bin/python").parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    project.write("setup.py", "setup(name='my-kernels')")
    project.write("kernel.py", "import mine")
    declared = f"gate.program(command=[{str(python)!r}, 'kernel.py'], op='silu', backend='cpu')"
    project.write("gate_suite.py", f"import gate\n{declared}")
    project.commit()
    assert project.run().run["dirty"] is False

    (python.parents[1] / "lib/python3.11/site-packages/my_kernels-1.0.dist-info").mkdir(parents=True)

    assert project.run().run["dirty"] is True
