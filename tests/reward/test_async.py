"""`agrade`, `acompare` and `arank`, and the batches that overlapping calls share."""

import asyncio
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import known
from prometheus_reward import InputError, Judge, JudgeUnavailable
from prometheus_reward.judging import connect
from prometheus_reward.runtime import Batcher, Item


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("grade", (["Q", None], ["quality 4", "quality 2"]), {"references": ["Gold", None]}),
        ("compare", (["Q"], ["quality 4"], ["quality 2"]), {"rubric": "honesty"}),
        ("rank", (["Q"], [["quality 2", "", "quality 4"]]), {"method": "pairwise"}),
    ],
)
def test_each_call_has_an_async_twin(known_server, name, arguments, options):
    judge = Judge(url=known_server.url, feedbacks=1)
    plain, twin = getattr(judge, name), getattr(judge, f"a{name}")
    assert inspect.iscoroutinefunction(twin)
    assert inspect.signature(twin) == inspect.signature(plain)
    # The first call connects under a loop that then closes, which mustn't affect the later ones.
    first = asyncio.run(twin(*arguments, **options))
    assert first[0].error is None
    assert first == plain(*arguments, **options) == asyncio.run(twin(*arguments, **options))
    with pytest.raises(InputError, match="must be a list"):
        asyncio.run(twin("Q", *arguments[1:]))


def test_the_callers_loop_runs_while_the_judge_works(tiny_model):
    async def ends_the_outage_while_waiting():
        waiting = asyncio.create_task(judge.agrade(["Q"], ["quality 4"]))
        while not server.faults_made["503"]:
            await asyncio.sleep(0.01)
        server.fault_rate = 0
        return await waiting

    with known.server(tiny_model, faults=["503"]) as server:
        judge = Judge(url=server.url, feedbacks=0, deadline=20)
        connect(judge)
        server.fault_rate = 1
        assert asyncio.run(ends_the_outage_while_waiting())[0].score == pytest.approx(4)


@pytest.mark.parametrize("callers", ["tasks", "threads"])
def test_overlapping_calls_share_batches_and_equal_rows_are_judged_once(tiny_model, callers):
    rows = [([f"Q{i % 50}"], [f"quality {1 + i % 5}"]) for i in range(100)]

    async def from_tasks():
        return await asyncio.gather(*(judge.agrade(*row) for row in rows))

    with known.server(tiny_model, log=[]) as server:
        judge = Judge(url=server.url, feedbacks=0)
        connect(judge)
        server.log.clear()
        server.delay = 1  # So that all calls start before the first ends.
        if callers == "tasks":
            grades = asyncio.run(from_tasks())
        else:
            with ThreadPoolExecutor(len(rows)) as threads:
                grades = list(threads.map(lambda row: judge.grade(*row), rows))
    assert [grade.score for [grade] in grades] == pytest.approx([1 + i % 5 for i in range(100)])
    assert len(known.prompts(server)) == 50
    assert len(known.requests(server)) <= connect(judge).backend.engine.concurrency + 2


def test_an_outage_reaches_every_caller_and_the_judge_recovers(tiny_model):
    async def two_callers():
        return await asyncio.gather(*(judge.agrade(["Q"], ["A"]) for _ in range(2)), return_exceptions=True)

    with known.hashed_server(tiny_model, faults=["503"]) as server:
        judge = Judge(url=server.url, feedbacks=0, deadline=0.3)
        expected = judge.grade(["Q"], ["A"])
        server.fault_rate = 1
        assert [type(result) for result in asyncio.run(two_callers())] == [JudgeUnavailable] * 2
        server.fault_rate = 0
        assert asyncio.run(two_callers()) == [expected] * 2


class Doubler:
    """A batcher whose batches wait until `go` is set."""

    def __init__(self, slots=1, budget=100):
        self.go, self.started, self.finished = asyncio.Event(), [], []
        self.batcher = Batcher(self.compute, asyncio.Semaphore(slots), budget)

    async def compute(self, items):
        self.started.append([item.value for item in items])
        await self.go.wait()
        self.finished += [item.value for item in items]
        return [2 * item.value for item in items]

    async def call(self, *values):
        items = [Item(bytes([value]), value, group=value // 4, cost=1) for value in values]
        task = asyncio.create_task(self.batcher.run(items))
        for _ in range(5):  # Until its batch has started, if a slot is free.
            await asyncio.sleep(0)
        return task


def test_cancelling_a_call_drops_only_the_work_that_nobody_else_wants():
    async def scenario():
        doubler = Doubler(slots=2)
        shared, abandoned, queued = await doubler.call(1), await doubler.call(2), await doubler.call(3)
        staying = await doubler.call(1)
        for task in (shared, abandoned, queued):
            task.cancel()
        again = await doubler.call(2)
        doubler.go.set()
        assert (await staying, await again) == ({b"\x01": 2}, {b"\x02": 4})
        assert sorted(doubler.finished) == [1, 2]

    asyncio.run(scenario())


def test_a_group_stays_in_one_batch_if_it_fits():
    async def scenario():
        doubler = Doubler(budget=6)
        doubler.go.set()
        await (await doubler.call(0, 4, 1, 5, 2, 6, 3, 7, 8, 9))
        assert doubler.started == [[0, 1, 2, 3], [4, 5, 6, 7, 8, 9]]

    asyncio.run(scenario())


@given(
    st.lists(st.tuples(st.sets(st.integers(0, 20)), st.booleans()), max_size=8), st.integers(1, 3), st.integers(1, 6)
)
def test_every_caller_that_stays_gets_its_own_results(calls, slots, budget):
    async def scenario():
        doubler, staying = Doubler(slots, budget), []
        for values, cancelled in calls:
            task = await doubler.call(*values)
            if cancelled:
                task.cancel()
            else:
                staying.append((values, task))
        doubler.go.set()
        for values, task in staying:
            assert await asyncio.wait_for(task, 10) == {bytes([value]): 2 * value for value in values}
        assert len(doubler.finished) == len(set(doubler.finished))
        assert all(len(batch) <= budget for batch in doubler.started)

    asyncio.run(scenario())
