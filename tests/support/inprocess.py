"""Trials of NumPy kernels with no worker process, for quick tests of the engine."""

from contextlib import nullcontext

import gate
from gate.engine.api.kernel import collecting
from gate.engine.api.launch import calling
from gate.engine.case import SMOKE
from gate.engine.cases.generate import plan
from gate.engine.cases.vectors import VectorFactory
from gate.engine.judging.kernel_under_test import Fault, KernelUnderTest, Output
from gate.engine.testing.trial import Trial
from gate.runners.backends.base import Call, KernelFault
from gate.runners.backends.cpu import CpuExecutor


class InProcess:
    def __init__(self, declared, on_restart=None):
        self.declared, self.executor = declared, CpuExecutor()
        self.device, self.missing_features = self.executor.device, self.executor.missing_features
        self.restart = on_restart or (lambda: None)
        self.start = self.expect = lambda *_: None

    def run(self, kernel, case, frame, *, timeout_s):
        data = frame.data.copy()
        try:
            with calling(self.device) as variants:
                self.executor.run(Call(self.declared, case, frame.buffers, data, nullcontext))
        except KernelFault as fault:
            return Fault(fault.kind, str(fault))
        return Output(data, tuple(variants))


def subject_of(function, op, type=None, *, on_restart=None, **declaration):
    with collecting() as suite:
        gate.kernel(op=op, backend="cpu", types=type, name="kernel", **declaration)(function)
    return _subject(suite, on_restart)


def _subject(suite, on_restart=None):
    (declared,) = suite.kernels.values()
    suite.probe(declared.kernel.op)
    vectors = VectorFactory(suite.catalog, declared.kernel.op, declared.kernel.types[0])
    return KernelUnderTest(declared.kernel, InProcess(declared, on_restart), vectors, timeout_s=20)


def _run(subject, seed=0, every=1, shrink_s=120):
    planned = plan(subject.vectors.op, subject.vectors.fmt, SMOKE, seed)
    return Trial(subject, shrink_s=shrink_s).run([], planned[::every])


def trial(function, op, type=None, *, seed=0, **declaration):
    """The result of the smoke profile."""
    return _run(subject_of(function, op, type, **declaration), seed).result


def check_subject(function, reference, **declaration):
    with collecting() as suite:
        gate.check(function, reference=reference, backend="cpu", **declaration)
    return _subject(suite)


def checked(function, reference, *, every=1, shrink=False, **declaration):
    """The result of a check with one dtype, on the smoke profile's cases or on one in `every`."""
    return _run(
        check_subject(function, reference, **declaration), every=every, shrink_s=120 if shrink else 0
    ).result


def declared_trial(declare):
    """The result of the one kernel that this function declares."""
    with collecting() as suite:
        declare()
    return _run(_subject(suite)).result
