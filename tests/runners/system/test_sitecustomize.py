import pytest

from gate.engine.errors import InfrastructureError
from gate.runners.backends.base import KernelFault, users_code
from gate.runners.system.startup import sitecustomize


def test_a_refused_import_is_no_kernel_fault_whatever_its_words_and_however_it_is_wrapped(
    tmp_path, monkeypatch
):
    (working_tree := tmp_path / "project").mkdir()
    (working_tree / "built_module.py").touch()
    monkeypatch.setattr(sitecustomize, "OUTSIDE", "was reworded")
    packages = sitecustomize.ProjectPackages([], [])
    redirect = sitecustomize._Redirect(tmp_path / "checkouts/head/checkout", working_tree, packages)

    with pytest.raises(InfrastructureError), users_code():
        try:
            redirect.find_spec("built_module", [str(working_tree)])
        except ImportError as error:
            raise RuntimeError("build the extension first") from error


def test_a_kernels_own_error_in_the_same_words_is_its_crash():
    with pytest.raises(KernelFault), users_code():
        raise ImportError(f"built_module {sitecustomize.OUTSIDE}")
