"""A suite's own ops and formats are judged by the base's references, which a change cannot edit."""

from contextlib import ExitStack, closing

from gate.engine.cases import Case
from gate.engine.problems import ReferenceProvider, VectorFactory
from gate.runners.comparing.request import CompareRequest
from gate.runners.comparing.testing import TestedRevision
from gate.runners.discovery import Declarations
from gate.runners.planning import Test
from gate.runners.solvers import WorkerReferences, vectors_of


class References:
    def __init__(self, base: TestedRevision, request: CompareRequest, owned: ExitStack) -> None:
        self._base, self._request, self._owned = base, request, owned
        self._solver = self._solver_of(base)
        self._heads: WorkerReferences | None = None
        self._makers: dict[tuple[str, str], VectorFactory] = {}

    def of_base(self, case: Case, head: Declarations) -> ReferenceProvider | None:
        """None where the base has no such reference, or a maintainer has accepted the head's."""
        kernels = (one for one in head.kernels if one.op == case.op and case.type in one.types)
        accepted = any(self._request.accepts(kernel.test_id(case.type)) for kernel in kernels)
        return self._solver if self.agree(head, case.op, case.type) and not accepted else None

    def agree(self, head: Declarations, op: str, type: str) -> bool:
        """Whether both sides mean the same arrays by this op and type."""
        return _descriptions(self._base.plan.declarations, op, type) == _descriptions(head, op, type)

    def maker(self, head: TestedRevision, test: Test) -> VectorFactory:
        key, declarations = (test.kernel.op, test.type), head.plan.declarations
        if key not in self._makers:
            self._heads = self._heads or self._solver_of(head)
            solver = self.of_base(Case(*key, {}), declarations) or self._heads
            self._makers = {key: vectors_of(declarations.catalog, *key, solver)}  # each may hold much
        return self._makers[key]

    def _solver_of(self, tested: TestedRevision) -> WorkerReferences:
        return self._owned.enter_context(closing(WorkerReferences(tested.side.context, tested.job.suite)))


def _descriptions(declarations: Declarations, op: str, type: str) -> list[object]:
    return [
        *(one for one in declarations.ops if one.name == op),
        *(f for f in declarations.formats if f.name == type),
    ]
