"""`gate run --model`: judging each node of a model's graphs, from the inputs that it really had."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter
from threadpoolctl import threadpool_limits

from gate.engine.api.declaration import Kernel
from gate.engine.api.kernel import collecting
from gate.engine.benchmark.sweeps import ModelShapes
from gate.engine.cases.generate import plan
from gate.engine.cases.vectors import TestVector, VectorFactory, VectorSeries
from gate.engine.errors import InfrastructureError, Interrupted, UsageError
from gate.engine.judging.judge import Finding, wrong_values
from gate.engine.judging.kernel_under_test import Fault, KernelUnderTest
from gate.engine.ops.base import Shape
from gate.engine.ops.registry import Catalog
from gate.engine.records import Outcome, Result
from gate.engine.selection import matcher
from gate.engine.testing.reproduce import outcome_of
from gate.engine.testing.trial import Trial
from gate.engine.text import counted
from gate.reference.block_formats import GGUF_TYPES
from gate.reference.floats import Array
from gate.runners.backends import ggml_folders
from gate.runners.backends.ggml.model import ModelNode
from gate.runners.backends.ggml.ops.matching import Match, match
from gate.runners.backends.ggml.suite import add_node_ops
from gate.runners.job import Job, Observer, Part
from gate.runners.run.case_store import CaseStore
from gate.runners.run.plan import plan_suite
from gate.runners.system import stacks
from gate.runners.system.environment import WorkerContext
from gate.runners.worker.backend import WorkerBackend

ANY_TEST = "/mul_mat_4d[F32]"  # each backend that can run a model has it
USED_EXPERTS = 4  # in the cases that have a model's shapes, unless it has fewer
_NODE = TypeAdapter(ModelNode)


def shapes_in(path: Path) -> ModelShapes:
    """The shapes of the weights that the model multiplies by."""
    import gguf

    try:
        tensors = gguf.GGUFReader(path).tensors
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, IndexError) as error:
        raise UsageError(
            f"{path} is cut short, or is not a GGUF model that gate can read ({error})"
        ) from None
    shapes: dict[str, dict[str, list[Shape]]] = {"matmul": {}, "moe": {}}
    for tensor in tensors:
        type, (cols, *rest) = tensor.tensor_type.name, map(int, tensor.shape)
        if type not in GGUF_TYPES or not tensor.name.endswith(".weight") or len(rest) not in (1, 2):
            continue
        shape = {"rows": rest[0], "cols": cols}
        if len(rest) == 2:
            shape |= {"experts": rest[1], "used": min(rest[1], USED_EXPERTS)}
        listed = shapes["moe" if len(rest) == 2 else "matmul"].setdefault(type, [])
        if shape not in listed and min(cols, rest[0]) >= 32:  # smaller ones belong to other ops
            listed.append(shape)
    return shapes


def judge_model(job: Job, suite: str, path: Path, context: WorkerContext, observer: Observer) -> Part:
    planned = plan_suite(replace(job, selection=ANY_TEST), suite, context)
    if not ggml_folders(planned.declarations.kernels):
        raise UsageError("--model needs a llama.cpp build: name it with --ggml DIR")
    with collecting() as own:
        add_node_ops()
    kernels = {k.test_id(type): k for k in planned.declarations.kernels for type in k.types}
    store, part = CaseStore(job.project, suite, observer.warn), Part(untested=planned.untested)
    for backend in planned.backends:
        test = f"{backend.device.backend}/model/" + re.sub(r"[^\w.+-]", "_", path.stem)
        if not matcher(job.selection)(test):
            continue
        observer.note(f"{backend.device.id}: judging each node of {path.name}")
        part.devices.append(stacks.identify(backend.device, extra_env=context.extra_env, card_name=job.card))
        try:
            with threadpool_limits(1):
                part.results.append(_ModelTest(test, job, backend, own.catalog, kernels, store).run(path))
        except Interrupted:
            return replace(part, complete=False)
        finally:
            backend.finish()
    return part


@dataclass
class _ModelTest:
    test: str
    job: Job
    backend: WorkerBackend
    catalog: Catalog
    kernels: Mapping[str, Kernel]  # by test id
    store: CaseStore
    _judged: Counter[str] = field(default_factory=Counter)  # by op
    _unjudged: Counter[str] = field(default_factory=Counter)  # by the reason
    _loose: int = 0
    _last: ModelNode | None = None
    _layer: str = ""  # of the latest node whose name says
    _began: float = field(default_factory=time.monotonic)

    def run(self, path: Path) -> Result:
        try:
            for batch in self.backend.model_nodes(path):
                if isinstance(batch, Fault):
                    after = f" after {_describe(self._last, self._layer)}" if self._last else ""
                    return self._result(outcome_of(batch.kind), f"{batch.message}{after}")
                for fields, arrays in batch:
                    self._reach(node := _NODE.validate_python(fields))
                    if failure := self._judge(node, arrays):
                        return failure
        except InfrastructureError as error:
            return self._result("error", str(error))
        if self._unjudged or not self._judged:
            reasons = "; ".join(f"{count} of {why}" for why, count in self._unjudged.items())
            return self._result("error", f"{counted(self._unjudged.total(), 'node')} not judged: {reasons}")
        return self._result("pass", None)

    def _reach(self, node: ModelNode) -> None:
        """llama.cpp names some nodes, as in "ffn_up-3". The others belong to the layer of the one before."""
        if node.name.startswith("result_") or (self._last and node.step != self._last.step):
            self._layer = ""
        if layer := re.search(r"(?:-|_l)(\d+)\b", node.name):
            self._layer = f" in layer {layer[1]}"
        self._last = node

    def _judge(self, node: ModelNode, arrays: dict[str, Array]) -> Result | None:
        found = None if node.problem else match(node, arrays)
        kernel = found and self._kernel(found, "ggml-cpu" if node.on_host else self.backend.device.backend)
        if not (found and kernel):
            why = node.problem or f"gate has no reference for {', '.join(node.types.values())} in this form"
            self._unjudged[f"{node.op}, since {why}"] += 1
            return None
        vectors = VectorFactory(self.catalog, found.case.op, found.case.type)
        vector, output = vectors.given(found.case, found.inputs), found.output
        if found.op.canonical:
            output = found.op.canonical(*found.inputs.values(), output)
        precision, got = kernel.precision(found.case), vector.output_values([output])
        allowed = vector.accepts(precision)
        if not allowed.contains(got).all():
            allowed = vector.accepts(replace(precision, thorough=True))
        if finding := wrong_values(vector, allowed, got):
            return self._failure(
                node, finding, KernelUnderTest(kernel, self.backend, vectors, self.job.limits.case_s), vector
            )
        if allowed.tightness or (allowed.is_bounded and not np.nan_to_num(allowed.answer).any()):
            self._judged[node.op] += 1
        else:
            self._loose += 1
        return None

    def _kernel(self, found: Match, backend: str) -> Kernel | None:
        return self.kernels.get(f"{backend}/{found.op.ggml_op.lower()}/{found.op.name}[{found.case.type}]")

    def _failure(
        self, node: ModelNode, finding: Finding, subject: KernelUnderTest, vector: TestVector
    ) -> Result:
        """Run the node alone, so that it is shrunk and saved like any case."""
        reason = f"the first wrong node is {_describe(node, self._layer)}\n{finding.message}"
        self.backend.restart()
        if subject.kernel.backend != self.backend.device.backend:
            return self._result(
                "fail", f"{reason}\nThe CPU computed it: run the model on ggml-cpu to save it"
            )
        profile, vectors = self.job.profile, subject.vectors
        trial = Trial(subject, shrink_s=profile.shrink_s, max_causes=1)
        series = (VectorSeries([each]) for each in _attempts(node, vector, subject))
        verdict = trial.begin(list(series), plan(vectors.op, vectors.fmt, profile, self.job.seed))
        if not (verdict and verdict.result.failure):
            return self._result(
                "fail", f"{reason}\nAlone it passes, so the fault depends on its strides or on other nodes"
            )
        alone = self.store.keep(verdict, self.backend.device).result
        result = self._result("fail", f"{reason}\nAlone, as {subject.test_id}: {alone.reason}")
        return result.model_copy(update={"failure": alone.failure})

    def _result(self, outcome: Outcome, reason: str | None) -> Result:
        note = f"the bounds of {counted(self._loose, 'node')} would accept zeros" if self._loose else ""
        return Result(
            test=self.test,
            backend=self.backend.device.backend,
            device=self.backend.device.id,
            outcome=outcome,
            cases=self._judged.total(),
            reason=reason,
            note=note,
            variants=dict(self._judged),
            duration_s=round(time.monotonic() - self._began, 3),
        )


def _attempts(node: ModelNode, vector: TestVector, subject: KernelUnderTest) -> Iterator[TestVector]:
    """The node as it was judged. If its rows were sampled, then also its whole shape, with other values."""
    yield vector
    if "rows" in vector.case.shape:
        whole = vector.case.resized(rows=node.shapes["0"][2])
        if whole != vector.case and subject.has_room(whole):
            yield subject.vectors.of(whole)


def _describe(node: ModelNode, layer: str) -> str:
    """Shapes are in ggml's order."""

    def tensor(key: str) -> str:
        return f"{node.types[key]} {node.shapes[key][::-1]}"

    step = f"decode step {node.step}" if node.step else "the prompt"
    sources = ", ".join(tensor(key) for key in node.types if key != "out")
    return f"{node.name}{layer}, during {step}: {node.op}({sources}) -> {tensor('out')}"
