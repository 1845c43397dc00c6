"""Each of ggml's ops that gate declares, on a few cases, against conda-forge's CPU backend."""

from itertools import islice

import numpy as np
import pytest

from gate.engine.api.kernel import collecting
from gate.engine.case import SMOKE, Case
from gate.engine.cases.generate import edges
from gate.engine.cases.vectors import VectorFactory
from gate.engine.judging.kernel_under_test import KernelUnderTest
from gate.reference.precision import Precision
from gate.runners.backends.ggml.ops import NODE_OPS
from gate.runners.backends.ggml.suite import add_node_ops
from gate.runners.config.project import Project, ggml_suite
from gate.runners.job import Job
from gate.runners.run.plan import plan_suite
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import Limits
from tests.support import toolchains

# These came after that build.
NEWER = {"lightning_indexer", "top_k_mask", "set_rows_halves", "sigmoid_back", "swiglu_clamp"}
NEWER |= {"dsv4_hc_pre", "dsv4_hc_pre_gated", "dsv4_hc_post", "dsv4_hc_comb"}


@pytest.mark.ggml
def test_each_op_passes_and_would_fail_if_it_were_off(tmp_path):
    suite = ggml_suite(toolchains.llama_cpp())
    job = Job(
        project=Project.containing(tmp_path),
        suite=suite,
        profile=SMOKE,
        limits=Limits(),
        backends=("ggml-cpu",),
    )
    plan = plan_suite(job, suite, WorkerContext(tmp_path))
    with collecting() as own:
        add_node_ops()
    tests = {test.kernel.name: test for type in ("F16", "F32") for test in plan.tests if test.type == type}
    wrong, unjudged = {}, set(NODE_OPS)
    try:
        for name in NODE_OPS:
            test = tests[name]
            vectors = VectorFactory(own.catalog, test.kernel.op, test.type)
            subject = KernelUnderTest(test.kernel, test.backend, vectors, Limits().case_s)
            cases = filter(
                None, (subject.fit(edge.case) for edge in edges(vectors.op, vectors.fmt, SMOKE, 0))
            )
            for vector in map(vectors.of, islice(cases, 0, None, 16)):
                finding, allowed = subject.attempt(vector), subject.allowed(vector)
                if finding and finding.kind != "unsupported":
                    wrong[name] = finding.message
                elif not finding and not np.all(allowed.contains(1.1 * allowed.answer + 0.01)):
                    unjudged.discard(name)
    finally:
        for backend in plan.backends:
            backend.finish()

    assert (wrong, unjudged) == ({}, NEWER)


def test_attention_may_hold_its_float16_sums_scaled_down():
    """As ggml-vulkan does on an H200. A sum that is subnormal then loses 8 times as much."""
    with collecting() as own:
        add_node_ops()
    vectors = VectorFactory(own.catalog, NODE_OPS["flash_attn_4d"].key, "F32")
    params = {name: values[0] for name, values in vectors.op.params.items()} | {"has_mask": False}
    shape = {"n3": 1, "group": 4, "kv_heads": 3, "batch": 5, "keys": 6}
    vector = vectors.of(Case(vectors.op.name, "F32", shape, params, profile="zero_blocks:v", seed=3893829253))
    q, k, v = (vector.inputs[name].astype(np.float64) for name in "qkv")

    logits = q @ k.repeat(4, axis=1).swapaxes(-1, -2) * params["scale"]
    weights = np.exp(logits - logits.max(-1, keepdims=True)) / 8
    sums = (weights @ v.repeat(4, axis=1)).astype(np.float16)
    out = (sums / weights.sum(-1, keepdims=True)).swapaxes(1, 2)

    allowed = vector.accepts(Precision(compute="f16", fast_math=True))
    assert allowed.contains(out).all()
    assert allowed.contains(1.1 * out).mean() < 0.6
