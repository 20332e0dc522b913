"""The tokens that DPO trains on: TRL's own, except where those would hold what the policy didn't write."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
import trl
from datasets import Dataset, IterableDataset
from trl.data_utils import common_prefix_length

from prometheus_reward import InputError
from prometheus_reward.engines import CompletionReader, PolicyPrompt
from prometheus_reward.jobs import CUT_OFF, SAMPLED_TEXT
from prometheus_reward.rows import REASONING_KEYS, Markup, Message, markup_left_open
from prometheus_train.internals import DPOHooks, tokenizer_of
from prometheus_train.placement import Placement
from prometheus_train.recipes.arguments import Rows
from prometheus_train.recipes.dpo.pair_rows import PAIR, SIDES, shown_to_policy

logger = logging.getLogger(__name__)

Pair = dict[str, Any]
_MARK = "END-OF-WHAT-WAS-WRITTEN"  # It shows where a completion ends in the rendered chat.


class PairsTrainer(Placement, DPOHooks, trl.DPOTrainer):
    """A `DPOTrainer` that takes a list of pairs, since Arrow would add, move and retype keys of messages and tools."""

    def __init__(self, pairs: Rows, heldout_pairs: Rows, **options: Any) -> None:
        self._pairs = {"train": pairs, "eval": heldout_pairs}
        stand_in = Dataset.from_dict({"prompt": ["Replaced in `tokenized_pairs`"]})
        super().__init__(train_dataset=stand_in, eval_dataset=stand_in if heldout_pairs else None, **options)

    def tokenized_pairs(self, split: str, tokenize_with_trl: Callable[[Any], Any]) -> Dataset:
        self._markup = CompletionReader(tokenizer_of(self)).markup
        all_pairs = self._pairs[split]
        # TRL decides by a dataset's first row whether to add end tokens, so plain pairs and chats go separately.
        streams = {}
        for plain in (False, True):
            if pairs := [pair for pair in all_pairs if _is_plain(pair) == plain]:
                stream = _stream_of(pairs, tokenizer_of(self))
                streams[plain] = iter(tokenize_with_trl(stream))

        rows, without_reasoning = [], 0
        for number, pair in enumerate(all_pairs, 1):
            try:
                rows.append(self._corrected(pair, next(streams[_is_plain(pair)])))
                without_reasoning += self._loses_reasoning(pair)
            except (jinja2.TemplateError, TypeError, ValueError) as error:
                which = "pair" if split == "train" else "held-out pair"
                raise InputError(f"The policy's chat template can't render {which} {number}: {error}") from error
        if without_reasoning:
            logger.warning(
                "The policy's chat template drops the reasoning of %d of %d pairs, so they are trained without it. "
                "To train on it, give the policy a template that keeps it.",
                without_reasoning,
                len(rows),
            )
        return Dataset.from_list(rows)

    def _corrected(self, pair: Pair, by_trl: Pair) -> Pair:
        ids = {name: by_trl[f"{name}_ids"] for name in PAIR}
        if _is_plain(pair):
            for side in SIDES:
                if pair.get(f"{side}_{CUT_OFF}"):
                    ids[side] = ids[side][:-1]  # Drop the end token that TRL added.
        elif texts := self._texts_to_train_on(pair):
            whole = {side: ids["prompt"] + ids[side] for side in SIDES}
            whole |= {side: self._encode(text) for side, text in texts.items()}
            prompt = self._encode(self._turns(pair).prompt_text())
            start = min(common_prefix_length(prompt, each) for each in whole.values())
            ids = {"prompt": prompt[:start]} | {side: each[start:] for side, each in whole.items()}
        return {f"{name}_ids": np.array(each, dtype=np.int32) for name, each in ids.items()}

    def _texts_to_train_on(self, pair: Pair) -> dict[str, str]:
        """Return the whole chat's text for each side of a pair on which TRL's tokens can't be trusted."""
        turns, texts = self._turns(pair), {}
        for side in SIDES:
            sampled, cut_off = pair.get(f"{side}_{SAMPLED_TEXT}"), bool(pair.get(f"{side}_{CUT_OFF}"))
            # A sample has `tool_calls` only if the template renders them as written. It knows their end token too.
            if sampled is not None and "tool_calls" not in pair[side][-1]:
                texts[side] = turns.as_sampled(sampled, cut_off)
            elif cut_off:
                texts[side] = turns.without_ending(pair[side])
        return texts

    def _loses_reasoning(self, pair: Pair) -> bool:
        if _is_plain(pair) or f"chosen_{SAMPLED_TEXT}" in pair:
            return False
        return any(self._turns(pair).drops_reasoning(pair[side]) for side in SIDES)

    def _turns(self, pair: Pair) -> "Turns":
        return Turns(tokenizer_of(self), self._markup, shown_to_policy(pair))

    def _encode(self, text: str) -> list[int]:
        return list(tokenizer_of(self)(text, add_special_tokens=False)["input_ids"])


@dataclass(frozen=True)
class Turns:
    """Renders completions of one prompt with the chat template. Each text that it returns starts with the prompt."""

    tokenizer: Any
    markup: Markup | None
    shown: PolicyPrompt

    def as_sampled(self, text: str, cut_off: bool) -> str:
        """Render a sampled `Completion.text`. Unless it was cut off, it ends as the template ends a turn."""
        if cut_off:
            return self._continued(text)
        ending = self._rendered([{"role": "assistant", "content": _MARK}]).partition(_MARK)[2]
        closer = self.markup.answer_closer if self.markup else ""
        if closer and text.endswith(closer):  # The policy closed its message itself, before its end token.
            ending = ending.removeprefix(closer)
        return self._continued(text) + ending

    def without_ending(self, completion: list[Message]) -> str:
        """Render a cut-off completion up to its last character, without the tags that the template closes it with."""
        *earlier, last = completion
        key = "content" if last["content"] else _reasoning_key(last) or "content"
        rendered = self._rendered([*earlier, last | {key: last[key] + _MARK}])
        text = rendered.partition(_MARK)[0]
        is_dropped = _MARK not in rendered
        if not earlier and (is_dropped or self._adds_a_closer(text, last)):
            return self._continued(last["content"])
        return text

    def drops_reasoning(self, completion: list[Message]) -> bool:
        reasonings = [reasoning for message in completion if (reasoning := self._reasoning_in(message))]
        if not reasonings:
            return False
        rendered = self._rendered(completion)
        return any(reasoning not in rendered for reasoning in reasonings)

    def prompt_text(self) -> str:
        return self._rendered([], add_generation_prompt=True)

    def _continued(self, text: str) -> str:
        """Return the prompt followed by `text`. If both open the same reasoning block, keep one opener."""
        prompt = self.prompt_text()
        opened = markup_left_open(prompt)
        if opened and text.startswith(opened.opener):
            return prompt[: prompt.rindex(opened.opener)] + text
        return prompt + text

    def _adds_a_closer(self, rendered: str, message: Message) -> bool:
        """Return whether the template closed a reasoning block itself, as some do for a reply without reasoning."""
        if self.markup is None or _reasoning_key(message):
            return False
        return rendered.count(self.markup.closer) > self._continued(message["content"]).count(self.markup.closer)

    def _reasoning_in(self, message: Message) -> str:
        if key := _reasoning_key(message):
            return str(message[key]).strip()
        if self.markup and self.markup.closer in message["content"]:
            block: str = message["content"].partition(self.markup.closer)[0]
            return block.strip().removeprefix(self.markup.opener).strip()
        return ""

    def _rendered(self, completion: list[Message], **options: Any) -> str:
        chat = [*self.shown.prompt, *completion]
        arguments = self.shown.template_arguments | self.shown.options_and_clock(self.tokenizer) | options
        return str(self.tokenizer.apply_chat_template(chat, tokenize=False, **arguments))


def _reasoning_key(message: Message) -> str | None:
    return next((key for key in REASONING_KEYS if isinstance(message.get(key), str)), None)


def _stream_of(pairs: Rows, tokenizer: Any) -> IterableDataset:
    def copies() -> Iterator[Pair]:  # TRL adds the end token in place.
        return (pair | {"chat_template_kwargs": shown_to_policy(pair).options_and_clock(tokenizer)} for pair in pairs)

    return IterableDataset.from_generator(copies)


def _is_plain(pair: Pair) -> bool:
    return isinstance(pair["prompt"], str)
