import threading
import time

import pytest

from rl_prep.core.tasks import tick, waiting_for_disk
from rl_prep.jobs.engine import Threads


def test_a_task_starts_only_when_the_one_before_waits_for_the_disk():
    events, second_ran = [], threading.Event()

    def first():
        assert not second_ran.wait(0.1)
        with waiting_for_disk():
            assert second_ran.wait(60)
        events.append("first")
        return 1

    def second():
        events.append("second")
        second_ran.set()
        return 2

    progress = []
    assert Threads(1).map([(first, 3), (second, 4)], progress.append) == [1, 2]
    assert events == ["second", "first"]
    assert sorted(progress) == [3, 4]


@pytest.mark.parametrize("first_fails", [False, True])
def test_an_error_stops_the_tasks_that_follow(first_fails):
    """The second task fails while the first, which has lent it its turn, is still under way."""
    second_failed, third_started = threading.Event(), threading.Event()

    def first():
        with waiting_for_disk():
            assert second_failed.wait(60)
            third_started.wait(0.1)  # it only gives a faulty engine the time to go on
        if first_fails:
            raise OSError("first")

    def second():
        second_failed.set()
        raise OSError("second")

    with pytest.raises(OSError, match="first" if first_fails else "second"):
        Threads(1).map([(first, 1), (second, 1), (third_started.set, 1)], lambda amount: None)
    assert not third_started.is_set()


def test_an_error_stops_a_task_that_is_under_way():
    second_started, outcome = threading.Event(), []

    def first():
        assert second_started.wait(60)
        raise OSError("first")

    def second():
        second_started.set()
        for _ in range(60_000):
            tick()
            time.sleep(0.001)
        outcome.append("finished")

    with pytest.raises(OSError, match="first"):
        Threads(2).map([(first, 1), (second, 1)], lambda amount: None)
    assert not outcome
