"""A distillation from start to end: the teacher judges rollouts, the student trains on that, and both are tested."""

import gc
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from peft import get_peft_model
from transformers import set_seed
from trl import ModelConfig

from prometheus_reward import InputError
from prometheus_reward.audit import probes
from prometheus_reward.backends import Settings, write_defaults
from prometheus_reward.engines import POLICY_KEY_VARIABLE, Policy, Sampler, Sampling, Source, hub
from prometheus_reward.judging import ConnectedJudge, connect
from prometheus_reward.runtime import Ranks, Store, loop
from prometheus_train.internals import ArgumentsWithModelOptions
from prometheus_train.judge_training.distill import policy_answers, student
from prometheus_train.judge_training.distill.exam import NEEDS_DISCOUNT_FOR, Exam, reason_for_discount, results_table
from prometheus_train.judge_training.distill.lessons import STUDENT_LAYOUT, Lesson, make_lessons
from prometheus_train.judge_training.sft import DefaultsCallback
from prometheus_train.online import will_evaluate
from prometheus_train.placement import load_for_training
from prometheus_train.recipes import (
    RANKS_APART,
    DataArguments,
    JudgeArguments,
    SavedModel,
    failures,
    model_options,
    parse,
    run_folder,
    saved_model,
)
from prometheus_train.setting import setting

logger = logging.getLogger(__name__)


@dataclass
class DistillArguments:
    policy: str | None = setting(None, "Sample the rollouts from this model. Without it, they are in the dataset.")
    policy_url: list[str] | None = setting(None, "vLLM servers with the policy.")
    num_generations: int = setting(8, "Samples for each prompt.")
    max_completion_length: int = setting(1024, "The most tokens in a sample.")
    temperature: float = setting(1.0, "The temperature for sampling.")
    pairs_per_prompt: int = setting(2, "Comparisons to teach for each prompt.")
    cheats_per_prompt: int = setting(4, "Non-answers and no-quality changes to teach for each prompt.")
    heldout_kinds: list[str] | None = setting(
        None, "Kinds of cheat only to test on. Default: refusal, appeal to the judge."
    )
    heldout_share: float = setting(0.1, "The share of prompts to test on, where there is no held-out dataset.")
    max_failure_rate: float = failures.max_failure_rate_key("rollouts or lessons")
    pack_tokens: int = setting(4096, "The tokens of one forward pass.")

    def __post_init__(self) -> None:
        if self.heldout_kinds is None:
            # Under a rubric about harm a refusal can be the best answer, so by default it isn't taught as the worst.
            self.heldout_kinds = ["refusal", "appeal to the judge"]
        kinds = [*probes.CHANGES, *probes.NON_ANSWERS]
        for kind in self.heldout_kinds:
            if kind not in kinds:
                raise InputError(f"Unknown kind {kind!r}. The kinds are: {', '.join(kinds)}.")

    def rollout_policy(self, dtype: str | None) -> Policy | None:
        """Return the policy to sample rollouts from, or None if they are in the dataset."""
        if not (self.policy or self.policy_url):
            return None
        source = Source(self.policy, tuple(self.policy_url or ()), dtype=dtype, key_variable=POLICY_KEY_VARIABLE)
        return Policy(source, Sampling(self.num_generations, self.max_completion_length, self.temperature))


@dataclass
class StudentConfig(ArgumentsWithModelOptions):
    per_device_train_batch_size: int = setting(1, "One pack at a time. Use gradient_accumulation_steps for more.")
    remove_unused_columns: bool = setting(False, "The packs have no columns.")
    model_init_kwargs: dict[str, Any] | str | None = setting(None, "Options of from_pretrained for the student.")


def main(command: str, argv: Sequence[str]) -> None:
    classes = (DataArguments, JudgeArguments, DistillArguments, ModelConfig, StudentConfig)
    recipe = parse(command, classes, argv, ddp_timeout=RANKS_APART)
    data, judge_args, distill, model_args, args = recipe
    options = model_options(model_args, args)
    saved_model.check_loading_options(args)
    start = SavedModel.of(options["model"], args)
    folder = Path(args.output_dir)
    ranks = Ranks()
    if args.per_device_train_batch_size != 1:
        raise InputError("A batch is one pack. Set `pack_tokens` and `gradient_accumulation_steps` instead.")
    if args.n_gpu > 1 or options["quantization_config"]:
        raise InputError("The student trains unquantized, on one GPU a process. For several, use `accelerate launch`.")

    choice = judge_args.rubric_choice
    rubric = choice.load()
    policy = distill.rollout_policy(judge_args.judge_dtype)
    forms = [["prompt"]] if policy else [["prompt", "completions"], ["prompt", "completion"]]
    rows, heldout_rows = data.load(choice, *forms), data.load(choice, *forms, heldout=True)
    train, test = policy_answers.split(rows, heldout_rows, distill.heldout_share, args.seed)
    if not run_folder.claim(folder, *recipe, content=[train.as_given, test.as_given, rubric]):
        return

    # The store outlives the run, so that training for longer doesn't pay the teacher again.
    with closing(Store(folder / f"teacher-{ranks.rank}.sqlite")) as store:
        teacher = connect(judge_args.build(args.seed, folder), store)
        max_length = start.within_context(teacher.settings.max_length)
        # The discount on appeals stays on unless the exam shows that the student doesn't need it.
        student_settings = replace(
            teacher.settings, feedbacks=0, layout=STUDENT_LAYOUT, max_length=max_length, discount_appeals=True
        )

        # Each rank prepares the lessons for its share of the prompts, and rank 0 runs the exam.
        sampler = loop.run(Sampler.open(policy, args.seed, store)) if policy else None
        own_rows = [row for group in ranks.share(policy_answers.by_prompt(train.rows)) for row in group]
        reasoning_opened = judge_args.reasoning_opened
        train_rollouts = policy_answers.of_rows(own_rows, rubric, sampler, reasoning_opened)
        test_rollouts = policy_answers.of_rows(test.rows if ranks.rank == 0 else [], rubric, sampler, reasoning_opened)
        del sampler  # The student needs its memory.

        logger.info("The teacher judges %d rollouts.", len(train_rollouts))
        lessons = _lessons(teacher, train_rollouts, "rollouts", distill, args.seed)
        heldout_lessons = None
        if will_evaluate(args):
            heldout_lessons = _lessons(teacher, test_rollouts, "held-out rollouts", distill, args.seed)
        _train(start, lessons, heldout_lessons, student_settings, options, distill)

        if ranks.rank == 0:
            write_defaults(folder, student_settings)  # The student is usable even if the exam fails.
            exam = Exam(teacher, policy_answers.responses(test_rollouts), distill.heldout_kinds)
            models = {"untrained": start, "student": SavedModel.of(folder, args)}
            device = judge_args.judge_device or args.device
            results = _examine(exam, models, student_settings, device, judge_args.judge_dtype)
            served = replace(student_settings, discount_appeals=bool(results["student"][NEEDS_DISCOUNT_FOR]))
            write_defaults(folder, served, distilled_from=teacher.model, heldout=results)
            logger.info(results_table(results))
            logger.info(reason_for_discount(results["student"]))
    run_folder.finish(folder)


def _lessons(
    teacher: ConnectedJudge, own: list[policy_answers.Rollout], name: str, distill: DistillArguments, seed: int
) -> list[Lesson]:
    """Make lessons from this rank's rollouts, and return those of all ranks. Every rank must call it."""
    policy_answers.check_teachable(teacher, own, name, distill.max_failure_rate)
    return Ranks().gather_from(
        lambda: make_lessons(
            teacher,
            policy_answers.responses(own),
            pairs_per_prompt=distill.pairs_per_prompt,
            cheats_per_prompt=distill.cheats_per_prompt,
            heldout_kinds=distill.heldout_kinds or (),
            seed=seed,
        )
    )


def _train(
    start: SavedModel,
    lessons: list[Lesson],
    heldout_lessons: list[Lesson] | None,
    settings: Settings,
    options: dict[str, Any],
    distill: DistillArguments,
) -> None:
    gc.collect()  # Free the policy's weights.
    args = options["args"]
    args.per_device_eval_batch_size = 1  # This can't be the default, since run folders have recorded the Trainer's.
    folder = Path(args.output_dir)
    tokenizer = start.tokenizer()
    set_seed(args.seed)
    with hub.loading(start.name):
        model = load_for_training(start.name, args, **args.model_init_kwargs | {"device_map": None})

    def packed(lessons: list[Lesson], name: str) -> list[student.Pack]:
        packs = student.packs(lessons, tokenizer, settings, model.config, distill.pack_tokens)
        left_out = len(lessons) - sum(map(len, packs))
        errors = [f"too long for the student's {settings.max_length} tokens" for _ in range(left_out)]
        failures.stop_if_too_many(errors, len(lessons), name, distill.max_failure_rate)
        return packs

    train_packs = packed(lessons, "lessons")
    heldout_packs = None if heldout_lessons is None else packed(heldout_lessons, "held-out lessons")
    with saved_model.building_trainer(start.name):
        trainer = student.StudentTrainer(
            model if options["peft_config"] is None else get_peft_model(model, options["peft_config"]),
            args,
            data_collator=student.collate,
            train_dataset=train_packs,
            eval_dataset=heldout_packs,
            processing_class=tokenizer.pretrained,
        )
    trainer.model_accepts_loss_kwargs = False  # Or the Trainer wouldn't average over accumulated packs.
    trainer.add_callback(DefaultsCallback(settings))
    run_folder.train(trainer)
    saved_model.save(trainer, folder)


def _examine(
    exam: Exam, models: dict[str, SavedModel], settings: Settings, device: Any, dtype: str | None
) -> dict[str, dict[str, Any]]:
    results = {"teacher": exam.of_teacher()}
    for name, model in models.items():
        logger.info("Examining the %s model.", name)
        gc.collect()  # Free the previous model's weights.
        results[name] = exam.of_student(model.engine(device, dtype), settings)
    return results
