"""Sending small cases to a device a few at a time. One by one, most of their time is spent on waking up."""

from collections.abc import Iterable, Iterator

from gate.engine.attempts import Subject
from gate.engine.errors import Outage
from gate.engine.problems import Series

LARGEST_BATCH = 24


def announced(subject: Subject, all_series: Iterable[Series]) -> Iterator[Series]:
    """The same series, of which the subject is told ahead. The next batch is made while the device works."""
    batches = _batches(all_series)
    batch = next(batches, [])
    while batch:
        if _is_small(batch[0]):
            subject.expect([problem for series in batch for problem in series.problems * series.repeats])
        try:
            upcoming = next(batches, [])
        except Outage:
            yield from batch  # a failure among these outranks a later reference's error
            raise
        yield from batch
        batch = upcoming


def _batches(all_series: Iterable[Series]) -> Iterator[list[Series]]:
    """A large series stands alone. Batches start short, since a broken kernel mostly fails at once."""
    batch: list[Series] = []
    length = 1
    try:
        for series in all_series:
            if batch and (len(batch) >= length or not (_is_small(series) and _is_small(batch[0]))):
                yield batch
                batch, length = [], min(2 * length, LARGEST_BATCH)
            batch.append(series)
    except Outage:
        yield from filter(None, [batch])
        raise
    yield from filter(None, [batch])


def _is_small(series: Series) -> bool:
    return all(problem.is_small for problem in series.problems)
