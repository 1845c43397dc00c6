"""Sending small cases to a device a few at a time. One by one, most of their time is spent on waking up."""

from collections.abc import Iterable, Iterator

from gate.engine.attempts import KernelUnderTest
from gate.engine.errors import InfrastructureError
from gate.engine.problems import VectorSeries

MAX_BATCH = 24


def announced(subject: KernelUnderTest, all_series: Iterable[VectorSeries]) -> Iterator[VectorSeries]:
    """The same series, of which the subject is told ahead. The next batch is made while the device works."""
    batches = _batches(all_series)
    batch = next(batches, [])
    while batch:
        if _is_small(batch[0]):
            subject.expect([vector for series in batch for vector in series.vectors * series.repeats])
        try:
            upcoming = next(batches, [])
        except InfrastructureError:
            yield from batch  # a failure among these outranks a later reference's error
            raise
        yield from batch
        batch = upcoming


def _batches(all_series: Iterable[VectorSeries]) -> Iterator[list[VectorSeries]]:
    """A large series stands alone. Batches start short, since a broken kernel mostly fails at once."""
    batch: list[VectorSeries] = []
    length = 1
    try:
        for series in all_series:
            if batch and (len(batch) >= length or not (_is_small(series) and _is_small(batch[0]))):
                yield batch
                batch, length = [], min(2 * length, MAX_BATCH)
            batch.append(series)
    except InfrastructureError:
        yield from filter(None, [batch])
        raise
    yield from filter(None, [batch])


def _is_small(series: VectorSeries) -> bool:
    return all(vector.is_small for vector in series.vectors)
