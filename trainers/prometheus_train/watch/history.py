"""A run's evaluations on disk. Only their figures stay in memory, since a long run's samples wouldn't fit."""

import json
from collections.abc import Sequence
from pathlib import Path

from prometheus_reward.runtime import write_json
from prometheus_train.rank_zero import on_rank_zero
from prometheus_train.watch.evaluation import Evaluation
from prometheus_train.watch.samples import Sample

FOLDER = "watch"


class History:
    """Every rank holds the same evaluations, and must make each call."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / FOLDER
        self._by_step: dict[int, Evaluation] = {}

    @property
    def evaluations(self) -> list[Evaluation]:
        return [self._by_step[step] for step in sorted(self._by_step)]

    def at(self, step: int) -> Evaluation | None:
        return self._by_step.get(step)

    def load(self, last_step: int, source: str) -> None:
        """Evaluations after `last_step` are deleted, since that policy is gone, and so are those of other rows."""

        def read() -> dict[int, Evaluation]:
            kept = {}
            for path in self._folder.glob("evaluation-*.json"):
                evaluation = Evaluation.from_stored(json.loads(path.read_bytes()))
                if evaluation.step <= last_step and evaluation.source == source:
                    kept[evaluation.step] = evaluation
                else:
                    path.unlink()
                    self._samples_file(evaluation.step).unlink(missing_ok=True)
            return kept

        self._by_step = on_rank_zero(read)

    def add(self, evaluation: Evaluation, samples: Sequence[Sample]) -> None:
        def write() -> None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._evaluation_file(evaluation.step).unlink(missing_ok=True)  # It mustn't pass for that of these samples.
            stored = [{"row": sample.row, "sample": sample.to_store()} for sample in samples]
            write_json(self._samples_file(evaluation.step), stored)

        on_rank_zero(write)
        self.save(evaluation)

    def save(self, evaluation: Evaluation) -> None:
        self._by_step[evaluation.step] = evaluation
        on_rank_zero(lambda: write_json(self._evaluation_file(evaluation.step), evaluation))

    def samples(self, step: int) -> list[Sample]:
        stored = on_rank_zero(lambda: json.loads(self._samples_file(step).read_bytes()))
        return [Sample.from_stored(each["row"], each["sample"]) for each in stored]

    def _evaluation_file(self, step: int) -> Path:
        return self._folder / f"evaluation-{step}.json"

    def _samples_file(self, step: int) -> Path:
        return self._folder / f"samples-{step}.json"
