import pytest

from gate.db.connection import Database, database_url
from gate.db.runs import load, store
from gate.engine.errors import UsageError
from gate.engine.gating.shards import merged
from tests.support.runs import broken, compared, decided


def shard(number, outcome="pass", **fields):
    return compared({f"test{number}": outcome}, shard=(number, 2), **fields)


def test_a_check_passes_only_with_every_shard():
    assert decided([shard(1)]).state == "no_answer"
    assert decided([shard(1), shard(1)]).state == "no_answer"
    assert decided([shard(1), shard(2, "error")]).state == "no_answer"
    assert decided([shard(1), shard(2, complete=False)]).state == "no_answer"
    assert decided([shard(1), shard(2)]).state == "success"


def test_a_shard_that_is_run_again_erases_no_failure():
    assert decided([broken(shard=(1, 2)), shard(1), shard(2)]).state == "failure"


@pytest.mark.parametrize(
    "other",
    [
        {"card": "RTX 3090"},
        {"driver": "550.1"},
        {"seed": 5},
        {"base": "c" * 40},
        {"shard_options": ["cuda"]},
        {"env": {"GGML_X": "1"}},
    ],
)
def test_unlike_shards_are_not_merged(other):
    shards = [shard(1), shard(2, **other)]

    assert decided(shards).state == "no_answer"
    with pytest.raises(UsageError, match="the shards"):
        merged(shards)


def test_a_refusal_says_what_is_wrong_with_the_shards(snapshot):
    mistakes = {
        "missing": [shard(2)],
        "twice": [shard(1), shard(1), shard(2)],
        "not a shard": [shard(1), compared({"test": "pass"})],
        "other options": [shard(1), shard(2, seed=5, selection="silu")],
        "other cards": [shard(1), shard(2, card="RTX 3090")],
    }
    messages = {}
    for name, shards in mistakes.items():
        with pytest.raises(UsageError) as refusal:
            merged(shards)
        messages[name] = str(refusal.value)

    assert messages == snapshot


def test_the_database_adds_the_whole_once_it_has_every_shard(tmp_path):
    database, shards = Database(database_url(str(tmp_path / "gate.db"))), [shard(1), shard(2)]
    whole = merged(shards)

    store(database, shards[0])
    assert load(database, whole.id) is None
    store(database, shards[1])
    assert load(database, whole.id) == whole
    assert not store(database, whole)
