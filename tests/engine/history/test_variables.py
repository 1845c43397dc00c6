import pytest

from gate.db import queries
from gate.db.connection import Database, database_url
from gate.db.runs import store
from gate.engine.history.card import card_reports
from gate.engine.history.summary import relevant_variables
from tests.support.records import on, run_of

STACKS = {
    "cuda": {"backend": "ggml-cuda", "vendor": "NVIDIA"},
    "rocm": {"backend": "hip", "vendor": "AMD"},
    "sycl": {"backend": "sycl", "vendor": "Intel"},
    "radv": {"backend": "vulkan", "vendor": "AMD"},
    "nvidia-vulkan": {"backend": "vulkan", "vendor": "NVIDIA"},
    "lavapipe": {"backend": "vulkan", "vendor": "software", "kind": "software"},
    "unknown": {"backend": "taichi", "vendor": "NVIDIA"},
    "cpu": {"backend": "cpu", "kind": "cpu"},
}


@pytest.mark.parametrize(
    ("name", "affected"),
    [
        ("https_proxy", ""),
        ("PIP_INDEX_URL", ""),
        ("OPENBLAS_CORETYPE", "cpu"),
        ("OMP_NUM_THREADS", "cpu"),
        ("OMP_TARGET_OFFLOAD", "cuda rocm sycl unknown cpu"),
        ("MKL_BLAS_COMPUTE_MODE", "sycl cpu"),
        ("CUDA_LAUNCH_BLOCKING", "cuda rocm unknown cpu"),
        ("HSA_OVERRIDE_GFX_VERSION", "rocm unknown cpu"),
        ("GGML_VK_DISABLE_F16", "radv nvidia-vulkan lavapipe unknown cpu"),
        ("RADV_DEBUG", "radv unknown cpu"),
        ("LP_NATIVE_VECTOR_WIDTH", "lavapipe unknown cpu"),
        *((name, " ".join(STACKS)) for name in ("CXXFLAGS", "LD_PRELOAD", "MY_FLAG", "USE_PROXY")),
    ],
)
def test_a_variable_counts_wherever_it_can_have_an_effect(name, affected):
    stacks = {label: on(env={name: "1"}, **fields)[0].stack for label, fields in STACKS.items()}

    assert [label for label, stack in stacks.items() if relevant_variables(stack)] == affected.split()


@pytest.mark.parametrize(
    ("name", "settings"), [("OPENBLAS_CORETYPE", [[]]), ("GGML_VK_X", [[], ["GGML_VK_X=1"]])]
)
def test_only_a_variable_that_can_affect_a_card_splits_its_history(tmp_path, name, settings):
    database = Database(database_url(str(tmp_path / "gate.db")))
    store(database, run_of({"a": "fail"}, commit=1))
    store(database, run_of({"a": "pass"}, commit=2, env={name: "1"}))

    with queries.history(database) as history:
        (report,) = card_reports(history)

    assert sorted(row.setting for row in report.drivers) == settings
    assert len(report.stacks) == len(settings)
    assert len(report.open_failures) == len(settings) - 1
