"""The corpus's scores as Markdown."""

from collections.abc import Iterable, Iterator, Sequence

from detection_runs import METHODS, Score

TITLES = {
    "faulty": "Faulty kernels caught",
    "held_out": "Held-out faulty kernels caught",
    "correct": "False alarms on correct kernels",
}


def _flagged(score: Score) -> bool:
    return score.verdict in ("alarm", "noise")


def _on_every_seed(scores: Sequence[Score]) -> str:
    tests = {score.test for score in scores}
    return f"{len(tests - {score.test for score in scores if not _flagged(score)})} of {len(tests)}"


def _on_any_seed(scores: Sequence[Score]) -> str:
    return f"{len({score.test for score in scores if _flagged(score)})} of {len({s.test for s in scores})}"


def _share(scores: Sequence[Score]) -> str:
    flagged = sum(map(_flagged, scores))
    return f"{flagged} of {len(scores)} ({flagged / len(scores):.0%})" if scores else "not run"


def _noise(scores: Sequence[Score]) -> str:
    return str(len({score.test for score in scores if score.verdict == "noise"}))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _table(name: str, scores: Sequence[Score]) -> Iterator[str]:
    by_method = {method: [score for score in scores if score.method == method] for method in METHODS}
    methods = {method: group for method, group in by_method.items() if group}
    seeds = sorted({score.seed for score in scores})
    yield _row(["Kernels" if name == "correct" else "Kind, caught on every seed", *methods])
    yield _row(["---", *["---:"] * len(methods)])
    if name == "correct":
        yield _row([f"with an alarm on any of {len(seeds)} seeds", *map(_on_any_seed, methods.values())])
        yield _row(["runs with an alarm", *map(_share, methods.values())])
        return
    for kind in sorted({score.kind for score in scores}):
        of_kind = ([score for score in group if score.kind == kind] for group in methods.values())
        yield _row([kind, *map(_on_every_seed, of_kind)])
    yield _row(["**all kinds**", *map(_on_every_seed, methods.values())])
    for seed in seeds:
        of_seed = ([score for score in group if score.seed == seed] for group in methods.values())
        yield _row([f"seed {seed}", *map(_share, of_seed)])
    yield _row(["counted, though only on outputs within gate's bound", *map(_noise, methods.values())])


def _misses_and_errors(name: str, scores: Sequence[Score]) -> Iterator[str]:
    """gate's misses or false alarms, and whatever any method could not run."""
    wrong = "alarm" if name == "correct" else "pass"
    grouped: dict[tuple[str, str, str], list[Score]] = {}
    for score in scores:
        if score.verdict == "no_answer" or (score.method, score.verdict) == ("gate", wrong):
            grouped.setdefault((score.test, score.method, score.verdict), []).append(score)
    for (test, method, verdict), group in sorted(grouped.items()):
        what = {"alarm": "false alarm", "pass": "missed", "no_answer": "no answer"}[verdict]
        seeds = ", ".join(map(str, sorted(score.seed for score in group)))
        yield f"- `{test}`: {what} ({method}, seeds {seeds}): {' '.join(group[0].detail.split())}"


def markdown(scores: Sequence[Score]) -> str:
    parts = [f"Devices: {'; '.join(sorted({score.device for score in scores}))}"]
    for name, title in TITLES.items():
        if group := [score for score in scores if score.set == name]:
            table, notes = "\n".join(_table(name, group)), "\n".join(_misses_and_errors(name, group))
            parts += [f"### {title}", table, notes]
    return "\n\n".join(part for part in parts if part)
