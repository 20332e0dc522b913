"""Every use that this package makes of another library's private names, such as TRL's `_generate`.

They can change in any release, so `tests/train/test_internals.py` checks what each of them is relied on to do. The rest
of the package uses only the public names that are defined here.
"""

import argparse
import atexit
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
import trl
from accelerate.state import AcceleratorState
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import Trainer, TrainingArguments
from trl.data_utils import prepare_multimodal_messages
from trl.models.utils import disable_gradient_checkpointing
from trl.trainer.utils import pad

from prometheus_reward.engines import PolicyPrompt

Row = Mapping[str, Any]
Batch = dict[str, Any]
"""The tensors of a rollout, under TRL's names."""
CallRewards = Callable[[list[Any], list[Any]], Tensor]
"""Calls each of the trainer's `reward_funcs` on prompts and completions. The result has the rows of all ranks."""


@contextmanager
def overridden(target: object, **attributes: Any) -> Iterator[None]:
    """Give an object other attributes for the length of a block, to steer a library's method that reads them."""
    usual = {name: getattr(target, name) for name in attributes}
    vars(target).update(attributes)
    try:
        yield
    finally:
        vars(target).update(usual)


class Generated(NamedTuple):
    """What TRL's generation returns, in GRPO's order. Checkpoints store it as a plain tuple."""

    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    tool_mask: list[list[int]] | None
    completions: list[Any]
    sampling_log_probs: Any = None
    sampling_mask: Any = None
    extra_columns: dict[str, Any] | None = None
    """What a `rollout_func` returned beside the tokens."""
    images: Any = None


class Progress(NamedTuple):
    """How far TRL has come in training on its current rollout."""

    micro_batches_done: int
    """Counted over the whole run."""
    micro_batches: list[Batch] | None


class OnlineHooks(Trainer):
    """Connects `OnlineTrainer` to TRL's `GRPOTrainer` or `RLOOTrainer`, which must come after it among the bases."""

    _shown: Sequence[PolicyPrompt] = ()
    _old_log_probs: Tensor | None = None

    # What a subclass implements

    def run_rollout(self, rows: list[Any]) -> Batch:
        raise NotImplementedError

    def completions_to_score(self, prompts: list[Any]) -> tuple[Generated, Tensor | None]:
        """Give `score_with_trl` the completions, and their log-probabilities under the old policy if they are known."""
        raise NotImplementedError

    def collect_rewards(self, call_rewards: CallRewards) -> Tensor:
        raise NotImplementedError

    def note_step_end(self) -> None:
        raise NotImplementedError

    def save_extra_state(self, checkpoint: str) -> None:
        raise NotImplementedError

    def load_extra_state(self, checkpoint: str) -> None:
        raise NotImplementedError

    # What a subclass calls

    def prompts_of(self, rows: Sequence[Row]) -> list[Any]:
        """Return the rows' prompts as TRL would give them to the policy, with any images inside the messages."""
        images = _images_of(rows)
        if images is None:
            return [row["prompt"] for row in rows]
        return [prepare_multimodal_messages(row["prompt"], images=own) for row, own in zip(rows, images, strict=True)]

    def generate_with_trl(self, prompts: list[Any], shown: Sequence[PolicyPrompt]) -> Generated:
        """Sample a completion for each prompt. If `shown` isn't empty, it has each one's tools and template options."""
        if self.use_vllm:
            # FSDP keeps the last layers whole until a backward pass, but TRL sends vLLM only weights that are sharded.
            for module in self.model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()
        if getattr(self, "tools", None) and not self.environment_factories:
            # TRL's tool loop looks each row's tools up here. TRL itself fills these in only in `score_with_trl`.
            is_async = {tool: inspect.iscoroutinefunction(tool) for tool in self._standalone_tools}
            self._sync_tool_dicts = [{tool.__name__: tool for tool in is_async if not is_async[tool]}] * len(prompts)
            self._async_tool_dicts = [{tool.__name__: tool for tool in is_async if is_async[tool]}] * len(prompts)
        with overridden(self, _shown=shown):
            generated = super()._generate(prompts)
        if isinstance(self, trl.RLOOTrainer):
            prompt_ids, completion_ids, completions = generated
            return Generated(prompt_ids, completion_ids, None, completions)
        return Generated(*generated)

    def policy_log_probs(self, rows: Sequence[Row], generated: Generated) -> Tensor:
        """Return the log-probability of each completion token under the policy, padded as in GRPO's batch."""

        def padded(sequences: Sequence[Any], value: int, side: str) -> Tensor:
            tensors = [torch.as_tensor(each) for each in sequences]
            return pad(tensors, value, side, self.pad_to_multiple_of).to(self.accelerator.device)

        pad_id = self._tokenizer.pad_token_id
        prompt_mask = padded([[1] * len(ids) for ids in generated.prompt_ids], 0, "left")
        is_kept = [
            not self.mask_truncated_completions or ids[-1] in (*self.eos_token_ids, pad_id)
            for ids in generated.completion_ids
        ]
        completion_mask = padded(
            [[int(kept)] * len(ids) for kept, ids in zip(is_kept, generated.completion_ids, strict=True)], 0, "right"
        )
        ids = [padded(generated.prompt_ids, pad_id, "left"), padded(generated.completion_ids, pad_id, "right")]
        sampling_mask = None
        if generated.sampling_mask is not None:
            candidates = [pad([torch.tensor(each) for each in row], -1) for row in generated.sampling_mask]
            sampling_mask = padded(candidates, -1, "right")

        args = self.args
        with torch.no_grad(), disable_gradient_checkpointing(self.model, args.gradient_checkpointing_kwargs):
            log_probs, _, _ = super()._get_per_token_logps_and_entropies(
                self.model,
                torch.cat(ids, dim=1),
                torch.cat([prompt_mask, completion_mask], dim=1),
                completion_mask.size(1),
                batch_size=args.per_device_train_batch_size if self.model.training else args.per_device_eval_batch_size,
                images=generated.images or _images_of(rows),
                sampling_mask=sampling_mask,
            )
        return log_probs

    def score_with_trl(self, rows: list[Any]) -> Batch:
        """Let TRL reset its environments, run the reference, and compute the advantages within each group.

        It gets the completions from `completions_to_score`, and the rewards from `collect_rewards`.
        """
        return super()._generate_and_score_completions(rows)

    def save_checkpoint(self) -> None:
        self._save_checkpoint(self.model, trial=None)

    def callable_tools_of(self, row: Row) -> list[Callable[..., Any]]:
        if getattr(self, "environment_factories", None):
            return self._env_tools.get(row.get("environment") if self._multi_environment else None, [])
        return getattr(self, "tools", [])  # RLOO has none.

    @property
    def progress(self) -> Progress:
        return Progress(self._step, self._buffered_inputs)

    @progress.setter
    def progress(self, progress: Progress) -> None:
        self._step, self._buffered_inputs = progress

    @property
    def fsdp_version(self) -> int | None:
        return self._dist.fsdp_version

    def gathered(self, parameters: list[Tensor]) -> AbstractContextManager[None]:
        """Make parameters whole for the length of a block. Under ZeRO-3 they are empty otherwise."""
        return self._dist.gather_params(parameters)

    def hide_from_vllm(self, prefix: str) -> None:
        """Never send vLLM the weights whose names start with `prefix`."""
        all_weights = self.vllm_generation._iter_model_params

        def other_weights() -> Iterator[tuple[str, Tensor]]:
            return ((name, weight) for name, weight in all_weights() if not name.startswith(prefix))

        self.vllm_generation._iter_model_params = other_weights

    def name_algorithm(self, name: str) -> None:
        """Set the algorithm that the model card names."""
        self._name, self._tag_names = name, ["trl", name.lower()]
        self._paper: dict[str, str] = {}

    def record_metric(self, name: str, value: Tensor) -> None:
        self._metrics["train" if self.model.training else "eval"][name].append(value.item())

    def clear_eval_metrics(self) -> None:
        self._metrics["eval"].clear()

    def replace_logged_advantages(self, of_all_ranks: Tensor) -> None:
        """Replace the advantages that TRL has just added to its table of completions."""
        logged = self._logs["advantages"]
        for _ in range(min(len(logged), len(of_all_ranks))):
            logged.pop()
        logged.extend(of_all_ranks.tolist())

    # What TRL and transformers call

    def _generate_and_score_completions(self, inputs: list[Any]) -> Batch:
        return self.run_rollout(inputs)

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        generated, old_log_probs = self.completions_to_score(prompts)
        if isinstance(self, trl.RLOOTrainer):
            return generated.prompt_ids, generated.completion_ids, generated.completions
        # Unless all of a rollout goes into one update, GRPO's next forward pass is the old policy's.
        if self.args.gradient_accumulation_steps % (self.args.steps_per_generation * self.num_iterations):
            self._old_log_probs = old_log_probs
        return generated

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        known, self._old_log_probs = self._old_log_probs, None
        if known is not None:
            return known, None, None
        return super()._get_per_token_logps_and_entropies(*args, **kwargs)

    def _calculate_rewards(self, inputs: list[Any], prompts: list[Any], completions: list[Any], ids: Any) -> Tensor:
        calculate = super()._calculate_rewards
        return self.collect_rewards(lambda prompts, completions: calculate(inputs, prompts, completions, ids))

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        """TRL renders every prompt with the trainer's tools and options, so each row's become the trainer's in turn."""
        if not self._shown:
            return super()._tokenize_prompts(prompts)
        prompt_ids = []
        images: list[Any] = []
        for prompt, shown in zip(prompts, self._shown, strict=True):
            attributes = {"tools": shown.tools, "chat_template_kwargs": shown.template_options}
            if isinstance(self, trl.RLOOTrainer):
                attributes = {"chat_template_kwargs": shown.template_arguments}
            with overridden(self, **attributes):
                [ids], own_images = super()._tokenize_prompts([prompt])
            prompt_ids.append(ids)
            images += own_images or [[]]
        return prompt_ids, images if any(images) else None

    def _set_signature_columns_if_needed(self) -> None:
        """These are the columns that `remove_unused_columns` keeps."""
        super()._set_signature_columns_if_needed()
        kept = [*self._signature_columns, "tools", "chat_template_kwargs"]  # type: ignore[has-type]
        self._signature_columns = list(dict.fromkeys(kept))

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self.note_step_end()  # Evaluation asks the judge too, which may fail.
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self.note_step_end()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        self.note_step_end()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self.save_extra_state(output_dir)
        super()._save_optimizer_and_scheduler(output_dir)
        self.accelerator.wait_for_everyone()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self.load_extra_state(checkpoint)


def _images_of(rows: Sequence[Row]) -> list[Any] | None:
    if "images" in rows[0]:
        images = [row["images"] for row in rows]
        return None if all(own == [] for own in images) else images
    if "image" in rows[0]:
        return [None if row["image"] is None else [row["image"]] for row in rows]
    return None


class DPOHooks(Trainer):
    """Lets a subclass decide on the tokens that TRL's `DPOTrainer`, which must come after it, trains on."""

    def tokenized_pairs(self, split: str, tokenize_with_trl: Callable[[Any], Any]) -> Any:
        """Return the dataset for the split "train" or "eval"."""
        raise NotImplementedError

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        prepare = super()._prepare_dataset
        return self.tokenized_pairs(dataset_name, lambda pairs: prepare(pairs, processing_class, args, dataset_name))


def tokenizer_of(trainer: Any) -> Any:
    """Return a TRL trainer's tokenizer, also where its `processing_class` is a processor that holds one."""
    return trainer._tokenizer


def prepared_inputs(trainer: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Move a batch to the trainer's device."""
    return trainer._prepare_inputs(inputs)


def use_one_gpu_for_batches(args: Any) -> None:
    """With several GPUs in sight and a model on one, the `Trainer` would use DataParallel, which TRL refuses."""
    args._n_gpu = min(args.n_gpu, 1)


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def save_model(trainer: Any, folder: str, push: bool) -> None:
    """Save the trainer's model. Without `push`, it doesn't go to the hub even if `push_to_hub` is set."""
    trainer.save_model(folder, _internal_call=not push)


class ArgumentsWithModelOptions(TrainingArguments):
    """A base for arguments that add the key `model_init_kwargs`, so that its flag takes JSON text."""

    _VALID_DICT_FIELDS: ClassVar[list[str]] = [*TrainingArguments._VALID_DICT_FIELDS, "model_init_kwargs"]


def leave_out_when_saving(model: Any, *names: str) -> None:
    model._keys_to_ignore_on_save = {*(model._keys_to_ignore_on_save or ()), *names}


def forget_accelerator_settings() -> None:
    """accelerate would otherwise refuse the next trainer's DeepSpeed config. The ranks stay connected."""
    AcceleratorState._reset_state()


def keys_that_take_lists(parser: argparse.ArgumentParser) -> set[str]:
    return {action.dest for action in parser._actions if action.nargs == argparse.ONE_OR_MORE}


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def dataset_fingerprint(dataset: Any) -> str:
    """Return the hash that `datasets` keeps of a dataset's content. Run folders of `sft` have recorded it."""
    return dataset._fingerprint
