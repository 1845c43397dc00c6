"""Timing behind a full queue, on a simulated card with its own clock."""

from types import SimpleNamespace

import pytest

from gate.runners.backends.ggml import queue_timer
from gate.runners.backends.ggml.queue_timer import QueueTimer, quiet_cores

US = 1e-6


class SimulatedCard:
    """Runs what is queued in order. The host's time passes as it queues and waits."""

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.set_at = {}
        self.flag_s = 0.0
        self.hold_ups = []  # the host loses so long in each of the next launches

    def queue(self, *, host_s, card_s):
        self.now += host_s
        self.busy_until = max(self.busy_until, self.now) + card_s

    def copy(self, count):
        for _ in range(count):
            self.queue(host_s=5 * US, card_s=40 * US)

    def set_flag(self, flag):
        self.queue(host_s=5 * US, card_s=self.flag_s)
        self.set_at[flag] = self.busy_until

    def has_set(self, flag):
        return self.set_at[flag] <= self.now

    def spin(self, flag):
        self.now = max(self.now, self.set_at[flag])
        return self.now

    def wait(self):
        self.now = max(self.now, self.busy_until)
        return self.now


@pytest.fixture
def card(monkeypatch):
    card = SimulatedCard()
    monkeypatch.setattr(queue_timer, "time", SimpleNamespace(perf_counter=lambda: card.now))
    return card


def timer_of(card, *, kernel_s, waits=False):
    def launch():
        card.now += card.hold_ups.pop(0) if card.hold_ups else 0
        for _ in range(32):
            card.queue(host_s=10 * US, card_s=kernel_s)
            if waits:
                card.wait()

    return QueueTimer(card, launch, repeats=32)


@pytest.mark.parametrize("kernel_s", [2 * US, 2.2 * US, 500 * US])
def test_a_kernel_is_timed_even_if_its_launch_takes_longer(card, kernel_s):
    timer = timer_of(card, kernel_s=kernel_s)

    assert timer.can_queue()
    assert timer.seconds([range(1), range(4)]) == pytest.approx([kernel_s, 4 * kernel_s])


@pytest.mark.parametrize("kernel_s", [2 * US, 1000 * US])
def test_an_op_that_waits_for_the_card_cannot_be_queued(card, kernel_s):
    """It would run while it is launched, and so before the clock starts."""
    assert not timer_of(card, kernel_s=kernel_s, waits=True).can_queue()


def test_a_host_that_is_held_up_never_makes_a_kernel_look_faster(card):
    timer = timer_of(card, kernel_s=2 * US)
    assert timer.can_queue()

    card.hold_ups = [1.0]
    (once,) = timer.seconds([range(1)])
    card.hold_ups = [1.0] * queue_timer.TRIES
    (always,) = timer.seconds([range(1)])

    assert once == pytest.approx(2 * US)
    assert always > 10 * US


def test_the_core_that_serves_the_cards_interrupts_is_avoided(card, monkeypatch):
    allowed = {0, 1, 2, 3}
    system = SimpleNamespace(cores=allowed, sched_getaffinity=lambda _: system.cores)
    system.sched_setaffinity = lambda _, cores: setattr(system, "cores", cores)
    monkeypatch.setattr(queue_timer, "os", system)
    spin = card.spin

    def interrupted(flag):
        late_s = 50 * US if system.cores == {2} else 10 * US
        return spin(flag) + (late_s if flag == queue_timer.ENDED else 0)

    card.spin, card.flag_s = interrupted, 2 * US

    assert quiet_cores(card) == {0, 1, 3}
    assert system.cores == allowed
