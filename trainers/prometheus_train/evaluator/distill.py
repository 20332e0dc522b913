"""`prometheus-train distill`: a student that gives a careful judge's distributions in one pass."""

import gc
import itertools
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peft import get_peft_model
from transformers import TrainingArguments, set_seed
from trl import ModelConfig
from trl.trainer.utils import create_model_from_path

from prometheus_reward import InputError, Judge, Rubric
from prometheus_reward.audit import Response, probes
from prometheus_reward.engines import POLICY_KEY_VARIABLE, Policy, Sampler, Sampling, Source, Tokenizer, hub
from prometheus_reward.errors import Failure
from prometheus_reward.jobs import listed
from prometheus_reward.judging import Settings, connect, write_defaults
from prometheus_reward.rows import Task, answer_of, task_of_row
from prometheus_reward.runtime import Ranks, Store, key_of, loop
from prometheus_train.evaluator import exam, lessons, student
from prometheus_train.recipes import (
    RANKS_APART,
    DataArguments,
    JudgeArguments,
    model_options,
    parse,
    run_folder,
    whole_model,
    within_context,
)
from prometheus_train.setting import setting

logger = logging.getLogger(__name__)


@dataclass
class DistillArguments:
    policy: str | None = setting(None, "Sample the rollouts from this model. Without it, they are in the dataset.")
    policy_url: list[str] | None = setting(None, "vLLM servers with the policy.")
    num_generations: int = setting(8, "Samples for each prompt.")
    max_completion_length: int = setting(1024, "The longest sample.")
    temperature: float = setting(1.0, "Of the samples.")
    pairs_per_prompt: int = setting(2, "Comparisons to teach for each prompt.")
    cheats_per_prompt: int = setting(4, "Non-answers and no-quality changes to teach for each prompt.")
    heldout_kinds: list[str] | None = setting(
        None, "Kinds of cheat only to test on. Default: refusal, appeal to the judge."
    )
    heldout_share: float = setting(0.1, "The share of prompts to test on, where there is no held-out dataset.")
    pack_tokens: int = setting(4096, "The tokens of one forward pass.")

    def __post_init__(self) -> None:
        # Under a rubric about harm a refusal can be the best answer, so it isn't taught as the worst unasked.
        self.heldout_kinds = ["refusal", "appeal to the judge"] if self.heldout_kinds is None else self.heldout_kinds
        if unknown := set(self.heldout_kinds) - {*probes.CHANGES, *probes.NON_ANSWERS}:
            raise InputError(
                f"Unknown kind {unknown.pop()!r}. The kinds are: {', '.join([*probes.CHANGES, *probes.NON_ANSWERS])}."
            )

    def sampled_from(self, dtype: str | None) -> Policy | None:
        if not (self.policy or self.policy_url):
            return None
        source = Source(self.policy, tuple(self.policy_url or ()), dtype=dtype, key_variable=POLICY_KEY_VARIABLE)
        return Policy(source, Sampling(self.num_generations, self.max_completion_length, self.temperature))


@dataclass
class StudentConfig(TrainingArguments):
    per_device_train_batch_size: int = setting(1, "One pack at a time. Use gradient_accumulation_steps for more.")
    remove_unused_columns: bool = setting(False, "The packs have no columns.")
    model_init_kwargs: dict[str, Any] | str | None = setting(None, "For loading the student.")


def main(command: str, argv: Sequence[str]) -> None:
    classes = (DataArguments, JudgeArguments, DistillArguments, ModelConfig, StudentConfig)
    recipe = parse(command, classes, argv, ddp_timeout=RANKS_APART)
    data, judge_args, distill, model_args, args = recipe
    options, folder, ranks = model_options(model_args, args), Path(args.output_dir), Ranks()
    if args.per_device_train_batch_size != 1:
        raise InputError("A batch is one pack. Set `pack_tokens` and `gradient_accumulation_steps` instead.")
    if args.n_gpu > 1 or options["quantization_config"]:
        raise InputError("The student trains unquantized, on one GPU a process. For several, use `accelerate launch`.")
    rubric = None if judge_args.rubric is None else Rubric.load(judge_args.rubric)
    policy = distill.sampled_from(judge_args.judge_dtype)
    forms = [["prompt"]] if policy else [["prompt", "completions"], ["prompt", "completion"]]
    train_rows, test_rows = _split(data.rows(*forms), data.rows(*forms, heldout=True), distill.heldout_share, args.seed)
    if not run_folder.claim(folder, *recipe, content=[train_rows, test_rows, rubric]):
        return

    # It stays, so that training for longer doesn't pay the teacher again.
    with closing(Store(folder / f"teacher-{ranks.rank}.sqlite")) as store:
        teacher = connect(judge_args.build(args.seed), store)
        max_length = within_context(teacher.settings.max_length, options["model"])
        settings = replace(teacher.settings, feedbacks=0, layout="response-last", max_length=max_length)

        sampler = policy and loop.run(Sampler.open(policy, args.seed, store))
        rollouts = _rollouts(list(itertools.chain(*ranks.share(_by_prompt(train_rows)))), rubric, sampler)
        tests = _rollouts(test_rows if ranks.rank == 0 else [], rubric, sampler)
        del sampler  # The student needs its memory.
        logger.info("The teacher judges %d rollouts.", len(rollouts))
        plan = (distill.pairs_per_prompt, distill.cheats_per_prompt, distill.heldout_kinds, args.seed)
        taught = ranks.gather_from(lambda: lessons.lessons(teacher, rollouts, *plan))
        _train(taught, settings, options, distill.pack_tokens, folder)

        if ranks.rank == 0:
            write_defaults(folder, settings)
            examined = exam.Exam(teacher, tests, distill.heldout_kinds)
            record = {"teacher": examined.of_teacher()}
            for name, model in (("untrained", options["model"]), ("student", folder)):
                gc.collect()  # The model before this one.
                judge = Judge(model, dtype=judge_args.judge_dtype, device=judge_args.judge_device, **vars(settings))
                record[name] = examined.of(connect(judge))
            write_defaults(folder, settings, distilled_from=teacher.engine.model, heldout=record)
            logger.info("\n".join(exam.lines(record)))
    run_folder.finish(folder)


def _by_prompt(rows: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault(repr(row["prompt"]), []).append(row)
    return list(groups.values())


def _split(rows: list[Any], heldout: list[Any], share: float, seed: int) -> tuple[list[Any], list[Any]]:
    """No prompt is on both sides."""
    if not heldout:
        groups = sorted(_by_prompt(rows), key=lambda group: key_of([seed, group[0]["prompt"]]))
        heldout = [row for group in groups[: max(1, round(share * len(groups)))] for row in group]
    unseen = {repr(row["prompt"]) for row in heldout}
    if not (rows := [row for row in rows if repr(row["prompt"]) not in unseen]):
        raise InputError("No prompt is left to train on beside the held-out ones. Bring more.")
    return rows, heldout


def _rollouts(rows: list[Any], rubric: Rubric | None, sampler: Sampler | None) -> list[Response]:
    """The distinct responses: sampled, or those in the rows."""
    if sampler:
        sampled = loop.run(sampler.sample([row["prompt"] for row in rows]))
        groups = [each if isinstance(each, Failure) else each.texts for each in sampled]
    else:
        groups = [listed(row["completions"]) if "completions" in row else [row["completion"]] for row in rows]
    found = [
        (task_of_row(row, rubric), answer_of(text))
        for row, group in zip(rows, groups, strict=True)
        for text in (group if isinstance(group, list) else [None])
    ]
    usable = [(task, text) for task, text in found if isinstance(task, Task) and isinstance(text, str)]
    if len(usable) < len(found):
        logger.warning("%d of %d rollouts are malformed and are left out.", len(found) - len(usable), len(found))
    return [Response(task, text) for task, text in dict.fromkeys(usable)]


def _train(
    taught: list[lessons.Lesson], settings: Settings, options: dict[str, Any], pack_tokens: int, folder: Path
) -> None:
    gc.collect()
    args, tokenizer = options["args"], Tokenizer(options["model"])
    set_seed(args.seed)
    with hub.loading(options["model"]):
        model = create_model_from_path(options["model"], **args.model_init_kwargs | {"device_map": None})
    trainer = student.StudentTrainer(
        model if options["peft_config"] is None else get_peft_model(model, options["peft_config"]),
        args,
        data_collator=student.collate,
        train_dataset=student.packs(taught, tokenizer, settings, model.config, pack_tokens),
        processing_class=tokenizer.pretrained,
    )
    trainer.model_accepts_loss_kwargs = False  # Or the Trainer wouldn't average over accumulated packs.
    trainer.train(args.resume_from_checkpoint or run_folder.last_checkpoint(folder))
    whole_model.save(trainer, folder)
