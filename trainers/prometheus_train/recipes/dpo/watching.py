"""Watching a DPO run. `DPOTrainer` doesn't sample, so a policy is evaluated once it is saved: after each round."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from prometheus_reward.runtime import write_json
from prometheus_train.rank_zero import on_rank_zero
from prometheus_train.recipes import run_length
from prometheus_train.recipes.arguments import Rows
from prometheus_train.recipes.dpo.pairs import SIDES
from prometheus_train.recipes.prompts import in_trl_form
from prometheus_train.watch import HISTORY_FOLDER, Sample, Watch, id_of

_MOST_SAMPLES = 512


@dataclass(eq=False)
class LogCallback(TrainerCallback):
    """Each round has a trainer of its own, which counts its steps from 0. This joins their logs."""

    watch: Watch
    folder: Path
    log: list[dict[str, Any]] = field(default_factory=list)
    """Of the rounds that have been trained."""

    def read_finished_rounds(self, rounds: int) -> None:
        files = [self._file_of(run_length.round_folder(self.folder, number)) for number in range(1, rounds + 1)]
        for of_one_round in on_rank_zero(lambda: [json.loads(file.read_bytes()) for file in files if file.exists()]):
            self.log = self._joined(of_one_round)
        self.watch.training_logged(self.log, "Sampling and judging.")

    @property
    def steps(self) -> int:
        return self.log[-1]["step"] if self.log else 0

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        status = f"At step {state.global_step:,} of {state.max_steps:,} in {Path(args.output_dir).name}."
        self.watch.training_logged(self._joined(state.log_history), status)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.log = self._joined(state.log_history)
        if state.is_world_process_zero and Path(args.output_dir) != self.folder:
            (self.folder / HISTORY_FOLDER).mkdir(exist_ok=True)
            write_json(self._file_of(Path(args.output_dir)), state.log_history)

    def _joined(self, of_one_round: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return self.log + [entry | {"step": self.steps + entry["step"]} for entry in of_one_round]

    def _file_of(self, round_folder: Path) -> Path:
        return self.folder / HISTORY_FOLDER / f"log-{round_folder.name}.json"


def samples_in_pairs(round_folder: Path, rows: Rows) -> list[Sample]:
    """They show the policy as that round began, for a run without held-out prompts. `rows` have the rubrics."""

    def of_each_prompts_first_pair() -> list[Sample]:
        unseen = {id_of(in_trl_form(row)["prompt"]): row for row in rows}
        samples: list[Sample] = []
        with (round_folder / "pairs.jsonl").open("rb") as lines:
            for pair in map(json.loads, lines):
                if row := unseen.pop(id_of(pair["prompt"]), None):
                    samples += [Sample.of(row, pair[side]) for side in SIDES]
                if len(samples) >= _MOST_SAMPLES:
                    break
        return samples

    return on_rank_zero(of_each_prompts_first_pair)
