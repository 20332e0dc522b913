"""`prometheus-train dpo`: from a file of pairs, or from prompts in rounds of sampling, judging and training."""

import copy
import gc
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from trl import DPOConfig, DPOTrainer, ModelConfig
from trl.trainer.utils import create_model_from_path

from prometheus_reward import InputError, Judge, JudgeError, Rubric
from prometheus_reward.engines import Policy, Sampler, Sampling, Source, hub
from prometheus_reward.errors import Failure
from prometheus_reward.jobs import Context, Pairs, Summary, records, report, work_folder
from prometheus_reward.judging import DEFAULT_MIN_GAP, check_method, connect
from prometheus_reward.rows import WeightedRubrics, in_prompts_form, split_prompt
from prometheus_reward.runtime import Ranks, Store, loop
from prometheus_reward.tables import Row, write_table
from prometheus_train.recipes import heldout, run_folder, whole_model
from prometheus_train.recipes.arguments import (
    RANKS_APART,
    DataArguments,
    JudgeArguments,
    as_dataset,
    model_options,
    parse,
)
from prometheus_train.setting import setting

logger = logging.getLogger(__name__)
Rows = list[dict[str, Any]]


@dataclass
class RoundArguments:
    rounds: int | None = setting(
        None, "Rounds of sampling, judging and training. Default: 1, unless the data are pairs."
    )
    num_generations: int = setting(8, "Samples for each prompt.")
    max_completion_length: int = setting(1024, "The longest sample.")
    temperature: float = setting(1.0, "Of the samples.")
    top_p: float = setting(1.0, "Of the samples.")
    method: str = setting("absolute", "absolute or pairwise.")
    all_pairs: bool = setting(False, "Every pair, not only the best against the worst.")
    min_gap: float = setting(DEFAULT_MIN_GAP, "The least reward gap of a pair.")
    reference_policy: str = setting("start", "DPO's reference: start, or previous for each round's own start.")
    heldout_samples: int = setting(1, "Completions for each held-out prompt.")

    def __post_init__(self) -> None:
        check_method(self.method)
        if self.reference_policy not in ("start", "previous"):
            raise InputError(f"`reference_policy` must be start or previous, not {self.reference_policy!r}.")
        if self.num_generations < 2 or (self.rounds is not None and self.rounds < 1):
            raise InputError("`num_generations` must be at least 2, and `rounds` at least 1.")


def main(command: str, argv: Sequence[str]) -> None:
    classes = (DataArguments, JudgeArguments, RoundArguments, ModelConfig, DPOConfig)
    data, judge_args, rounds, model_args, args = parse(command, classes, argv, max_length=None, ddp_timeout=RANKS_APART)
    forms = [["prompt"]] if rounds.rounds else [["prompt", "chosen", "rejected"], ["chosen", "rejected"], ["prompt"]]
    rows, heldout_rows = data.rows(*forms), data.rows(["prompt"], heldout=True)
    model_options(model_args, args)
    folder = Path(args.output_dir)
    training = _Training(judge_args.build(args.seed), judge_args.rubric, rounds, model_args, args)
    if not run_folder.claim(
        folder, data, judge_args, rounds, model_args, args, content=[rows, heldout_rows, training.rubric]
    ):
        return

    start = model_args.model_name_or_path
    before = heldout.once(folder, [heldout_rows, rounds.heldout_samples], lambda: training.sample(start, heldout_rows))
    if rounds.rounds is None and "chosen" in rows[0]:
        training.train(start, None, rows, folder)
    else:
        policy = start
        for number in range(1, (rounds.rounds or 1) + 1):
            policy = training.round(number, policy, rows)
        if args.should_save:
            whole_model.copy(Path(policy), folder)
    Ranks().wait()

    after = training.sample(str(folder), heldout_rows)
    if heldout_rows and args.process_index == 0:
        repeated = [row for row in heldout_rows for _ in range(rounds.heldout_samples)]
        compared = [row | {"before": b, "after": a} for row, b, a in zip(repeated, before, after, strict=True)]
        rubrics = WeightedRubrics.load(training.rubric)
        heldout.report(connect(training.judge), rubrics, compared, folder, win_rate=rounds.method == "pairwise")
    run_folder.finish(folder)


class _Training:
    def __init__(self, judge: Judge, rubric: str | None, rounds: RoundArguments, model: ModelConfig, args: Any) -> None:
        self.judge, self.rubric = judge, None if rubric is None else Rubric.load(rubric)
        self._rounds, self._model, self._args = rounds, model, args

    def round(self, number: int, policy: str, prompts: Rows) -> str:
        """Each stage leaves its result in the round's folder, and is skipped where that is there."""
        folder, ranks = Path(self._args.output_dir) / f"round-{number}", Ranks()
        pairs_file, done = folder / "pairs.jsonl", folder / "done"
        if ranks.gather([done.exists()])[0]:
            return str(folder)
        logger.info("Round %d", number)
        if not ranks.gather([pairs_file.exists()])[0]:
            with work_folder(folder / f"pairs-{ranks.rank}.partial") as store:
                pairs = ranks.gather_from(lambda: self._pairs(number, policy, ranks.share(prompts), store))
                if not pairs:
                    raise JudgeError(f"Round {number} gave no pairs. Sample more, or hotter, or lower `min_gap`.")
                if ranks.rank == 0:
                    write_table(pairs, pairs_file)
                ranks.wait()
        with pairs_file.open("rb") as lines:
            pairs = list(map(json.loads, lines))
        start = self._model.model_name_or_path
        self.train(
            policy, start if self._rounds.reference_policy == "start" and policy != start else None, pairs, folder
        )
        if ranks.rank == 0:
            done.touch()
        ranks.wait()
        return str(folder)

    def train(self, policy: str, reference: str | None, pairs: Rows, folder: Path) -> None:
        _free_memory()
        args = copy.copy(self._args)
        args.output_dir = str(folder)
        options = model_options(self._model, args) | {"model": policy}
        limit, args.max_length = args.max_length, None  # TRL would cut long pairs short; we leave them out.
        with hub.loading(policy):
            frozen = reference and create_model_from_path(reference, **args.model_init_kwargs | {"device_map": None})
            trainer = DPOTrainer(ref_model=frozen, train_dataset=as_dataset(list(map(_explicit, pairs))), **options)
        context = getattr(trainer.model.config.get_text_config(), "max_position_embeddings", None)
        if limit := limit or context:
            trainer.train_dataset = _within(trainer.train_dataset, limit)
        named = args.resume_from_checkpoint  # It belongs to one round.
        trainer.train(named if named and Path(named).parent.samefile(folder) else run_folder.last_checkpoint(folder))
        whole_model.save(trainer, folder)

    def sample(self, policy: str, rows: Rows) -> list[Any]:
        """Held-out completions. A prompt that can't be sampled gets none, which the judge's summary counts."""
        if not rows:
            return []
        ranks, n = Ranks(), self._rounds.heldout_samples
        sampler = self._sampler(policy, n, self._args.seed, None)
        sampled = ranks.gather(loop.run(sampler.sample([row["prompt"] for row in ranks.share(rows)])))
        return [text for each in sampled for text in ([None] * n if isinstance(each, Failure) else each.texts)]

    def _pairs(self, number: int, policy: str, prompts: Rows, store: Store) -> Rows:
        rounds = self._rounds
        judging = connect(self.judge, store)
        sampler = self._sampler(policy, rounds.num_generations, self._args.seed + number, store)
        context = Context(judging, self.rubric, sampler, {"prompt": "prompt"}, ["prompt"], Summary())
        rows = (Row(f"prompt {i}", {}, row) for i, row in enumerate(prompts, 1))
        operation = Pairs(rounds.method, rounds.all_pairs, rounds.min_gap)  # type: ignore[arg-type]
        pairs = list(records(operation, context, rows, len(prompts)))
        if prompts:
            report(context, self.rubric.criteria if self.rubric else "each row's own, else helpfulness")
        return pairs

    def _sampler(self, policy: str, n: int, seed: int, store: Store | None) -> Sampler:
        _free_memory()
        rounds, dtype = self._rounds, "bfloat16" if self._args.bf16 else None
        source = Source(policy, device=str(self._args.device), dtype=dtype)
        sampling = Sampling(n, rounds.max_completion_length, rounds.temperature, rounds.top_p)
        # TRL trains on a plain prompt as it stands, so that is how it is sampled.
        return loop.run(Sampler.open(Policy(source, sampling, chat=False), seed, store))


def _explicit(pair: dict[str, Any]) -> dict[str, Any]:
    prompt, chosen, rejected = split_prompt(pair.get("prompt"), pair["chosen"], pair["rejected"])
    return {"prompt": prompt, "chosen": in_prompts_form(prompt, chosen), "rejected": in_prompts_form(prompt, rejected)}


def _within(dataset: Any, limit: int) -> Any:
    kept = dataset.filter(
        lambda row: len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"])) <= limit
    )
    if not len(kept):
        raise InputError(f"Every pair is longer than {limit} tokens. Raise `max_length`.")
    if len(kept) < len(dataset):
        logger.warning(
            "%d of %d pairs are over %d tokens and are left out.", len(dataset) - len(kept), len(dataset), limit
        )
    return kept


def _free_memory() -> None:
    """The sampler and the trainer take turns on the GPU."""
    gc.collect()
    torch.cuda.empty_cache()
