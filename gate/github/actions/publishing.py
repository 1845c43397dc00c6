"""Saying how a commit stands: before its runs, which is the plan, and after them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gate.engine.errors import Outage
from gate.engine.gating import Decision, Owed, decide
from gate.engine.records import Run
from gate.github.actions.events import Subject
from gate.github.actions.keeping import Kept, Shelf
from gate.github.actions.run_files import Received, as_evidence
from gate.github.actions.terms import Terms, terms_of
from gate.github.actions.workflow import Patience, Workflow
from gate.github.checks import Check
from gate.github.client import GitHub
from gate.reports.pull_request import Links, Report, report

MOST_ROUNDS = 3


@dataclass(frozen=True)
class Statement:
    decision: Decision
    report: Report


def statement(
    subject: Subject,
    terms: Terms,
    runs: Sequence[Run],
    owed: Sequence[Owed],
    links: Links,
    trouble: Sequence[str] = (),
) -> Statement:
    if not terms.approved:
        runs, owed = [], [Owed("approval")]
    plain = ["a change needs `gate compare`, and a run file is from `gate run`"] * (
        subject.is_change and any(not run.comparison for run in runs)
    )
    decision = decide(
        subject.commit,
        terms.config.cards.required,
        runs,
        owed,
        accepted=[expression for _, expression in terms.accepted],
        problems=[*terms.problems, *plain, *trouble],
    )
    notes = [
        f"{who} accepted {what or 'every slowdown and all lost coverage'}" for who, what in terms.accepted
    ]
    wanted = terms.config.cards.wanted
    return Statement(
        decision, report(decision, links, wanted=wanted, notes=notes, commands=subject.kind == "pr")
    )


@dataclass
class Publisher:
    github: GitHub
    workflow: Workflow
    subject: Subject
    policy_file: str
    patiently: Patience
    dry_run: bool = False
    _trouble: list[str] = field(default_factory=list)

    def terms(self) -> Terms:
        return self.patiently(lambda: terms_of(self.github, self.subject, self.policy_file))

    def still_has(self, base: str) -> bool:
        subject, now = self.subject, self.terms().base
        return self.patiently(lambda: self.github.same_change(subject.repository, subject.commit, base, now))

    def plan(self, runners: Sequence[str]) -> dict[str, object]:
        """Returns the workflow's outputs."""
        subject, terms = self.subject, self.terms()
        pull = subject.pull if subject.kind == "pr" else None
        wanted = not pull or (
            pull.state == "open" and pull.head == subject.commit and not (pull.draft and not subject.asked)
        )
        if wanted and subject.asked != "accept":
            owed = [Owed("waiting", name=label) for label in runners] or [Owed("waiting")]
            self.post(statement(subject, terms, [], owed, self._links([])))
        return {
            "test": wanted and terms.approved and subject.asked != "accept",
            "publish": wanted and terms.approved,
            "head": subject.commit,
            "base": terms.base,
            "fork": bool(subject.pull and subject.pull.fork),
            "cards": max(len(runners), terms.config.compare.cards),
            "main": subject.kind == "main",
        }

    def publish(self, received: Received, shelf: Shelf | None) -> Statement | None:
        """None if an acceptance came before any run: the workflow that has the runs will honour it.

        Another workflow may be publishing too. Whichever writes last looks again, and so has the last word.
        """
        own = [Kept(as_evidence(run, self.subject), self.workflow.run_id) for run in received.runs]
        said = None
        for _ in range(MOST_ROUNDS):
            terms = self.terms()
            kept = self._with_kept(own, shelf, add=terms.approved and not (said or self.dry_run))
            if self.subject.asked == "accept" and not (kept or self._trouble):
                return None
            owed = [] if self.subject.asked == "accept" else received.unusable
            runs = [one.run for one in kept]
            now = statement(self.subject, terms, runs, owed, self._links(kept), self._trouble)
            if said and now.report == said.report:
                break
            self.post(said := now)
        return said

    def _with_kept(self, own: list[Kept], shelf: Shelf | None, *, add: bool) -> list[Kept]:
        """An earlier run may have failed, so nothing passes unless the shelf works."""
        earlier = []
        try:
            if shelf and add:
                shelf.add([one for one in own if one.run.commit == self.subject.commit])
            earlier = shelf.read(self.subject.commit) if shelf else []
        except Outage as error:
            self._trouble = self._trouble or [f"the runs could not be kept: {error}"]
        merged = {one.run.digest: one for one in (*own, *earlier)}
        return [merged[digest] for digest in sorted(merged)]

    def _links(self, kept: Sequence[Kept]) -> Links:
        pages = {one.run.id: self.workflow.page(self.subject.repository, one.workflow_run) for one in kept}
        return Links(
            case=lambda run, name: pages[run.id] and f"{pages[run.id]}#artifacts",
            run=lambda run: pages[run.id],
            pages={"Workflow": page} if (page := self._page) else {},
        )

    @property
    def _page(self) -> str:
        return self.workflow.page(self.subject.repository, self.workflow.run_id)

    def post(self, said: Statement) -> None:
        subject, words = self.subject, said.report
        if self.dry_run:
            return
        self.workflow.append("GITHUB_STEP_SUMMARY", words.comment)  # first, in case GitHub is down
        check = Check(said.decision.state, words.title, words.summary, details_url=self._page)
        self.patiently(lambda: self.github.set_check(subject.repository, subject.commit, check))
        if (pull := subject.pull) and subject.kind == "pr":
            self.patiently(
                lambda: self.github.set_comment(
                    subject.repository, pull.number, words.comment, commit=subject.commit
                )
            )
