"""A distillation from start to end."""

import gc
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import get_peft_model
from transformers import set_seed
from trl import ModelConfig
from trl.trainer.utils import create_model_from_path

from prometheus_reward import InputError, Judge, Rubric
from prometheus_reward.engines import Sampler, Tokenizer, hub
from prometheus_reward.judging import Settings, connect, write_defaults
from prometheus_reward.runtime import Ranks, Store, loop
from prometheus_train.evaluator.distill import rollouts, student
from prometheus_train.evaluator.distill.arguments import DistillArguments, StudentConfig
from prometheus_train.evaluator.distill.exam import Exam, results_table
from prometheus_train.evaluator.distill.lessons import Lesson, make_lessons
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

logger = logging.getLogger(__name__)


def main(command: str, argv: Sequence[str]) -> None:
    classes = (DataArguments, JudgeArguments, DistillArguments, ModelConfig, StudentConfig)
    recipe = parse(command, classes, argv, ddp_timeout=RANKS_APART)
    data, judge_args, distill, model_args, args = recipe
    options = model_options(model_args, args)
    folder = Path(args.output_dir)
    ranks = Ranks()
    if args.per_device_train_batch_size != 1:
        raise InputError("A batch is one pack. Set `pack_tokens` and `gradient_accumulation_steps` instead.")
    if args.n_gpu > 1 or options["quantization_config"]:
        raise InputError("The student trains unquantized, on one GPU a process. For several, use `accelerate launch`.")

    rubric = None if judge_args.rubric is None else Rubric.load(judge_args.rubric)
    policy = distill.rollout_policy(judge_args.judge_dtype)
    forms = [["prompt"]] if policy else [["prompt", "completions"], ["prompt", "completion"]]
    train, test = rollouts.split(data.load(*forms), data.load(*forms, heldout=True), distill.heldout_share, args.seed)
    train_rows, test_rows = train.rows, test.rows
    if not run_folder.claim(folder, *recipe, content=[train.as_given, test.as_given, rubric]):
        return

    # The store outlives the run, so that training for longer doesn't pay the teacher again.
    with closing(Store(folder / f"teacher-{ranks.rank}.sqlite")) as store:
        teacher = connect(judge_args.build(args.seed), store)
        max_length = within_context(teacher.settings.max_length, options["model"])
        student_settings = replace(teacher.settings, feedbacks=0, layout="response-last", max_length=max_length)

        # Each rank prepares the lessons for its share of the prompts, and the first holds the exam.
        sampler = loop.run(Sampler.open(policy, args.seed, store)) if policy else None
        own_rows = [row for group in ranks.share(rollouts.by_prompt(train_rows)) for row in group]
        reasoning_opened = judge_args.reasoning_opened
        train_responses = rollouts.responses(own_rows, rubric, sampler, reasoning_opened)
        test_responses = rollouts.responses(test_rows if ranks.rank == 0 else [], rubric, sampler, reasoning_opened)
        del sampler  # The student needs its memory.

        logger.info("The teacher judges %d rollouts.", len(train_responses))
        lessons = ranks.gather_from(
            lambda: make_lessons(
                teacher,
                train_responses,
                pairs_per_prompt=distill.pairs_per_prompt,
                cheats_per_prompt=distill.cheats_per_prompt,
                heldout_kinds=distill.heldout_kinds,
                seed=args.seed,
            )
        )
        _train(lessons, student_settings, options, distill.pack_tokens, folder)

        if ranks.rank == 0:
            write_defaults(folder, student_settings)  # The student is usable even if the exam fails.
            exam = Exam(teacher, test_responses, distill.heldout_kinds)
            results = _examine(exam, {"untrained": options["model"], "student": folder}, student_settings, judge_args)
            write_defaults(folder, student_settings, distilled_from=teacher.engine.model, heldout=results)
            logger.info(results_table(results))
    run_folder.finish(folder)


def _train(lessons: list[Lesson], settings: Settings, options: dict[str, Any], pack_tokens: int, folder: Path) -> None:
    gc.collect()  # Free the policy's weights.
    args = options["args"]
    tokenizer = Tokenizer(options["model"])
    set_seed(args.seed)
    with hub.loading(options["model"]):
        model = create_model_from_path(options["model"], **args.model_init_kwargs | {"device_map": None})
    trainer = student.StudentTrainer(
        model if options["peft_config"] is None else get_peft_model(model, options["peft_config"]),
        args,
        data_collator=student.collate,
        train_dataset=student.packs(lessons, tokenizer, settings, model.config, pack_tokens),
        processing_class=tokenizer.pretrained,
    )
    trainer.model_accepts_loss_kwargs = False  # Or the Trainer wouldn't average over accumulated packs.
    trainer.train(args.resume_from_checkpoint or run_folder.last_checkpoint(folder))
    whole_model.save(trainer, folder)


def _examine(
    exam: Exam, models: dict[str, str | Path], settings: Settings, judge_args: JudgeArguments
) -> dict[str, dict[str, Any]]:
    results = {"teacher": exam.of_teacher()}
    for name, model in models.items():
        gc.collect()  # Free the previous model's weights.
        judge = Judge(model, dtype=judge_args.judge_dtype, device=judge_args.judge_device, **vars(settings))
        results[name] = exam.of_student(connect(judge))
    return results
