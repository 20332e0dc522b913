"""The tokens that DPO trains on: TRL's own, except where those would hold what the policy didn't write."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import jinja2
import numpy as np
import trl
from datasets import Dataset, IterableDataset
from trl.data_utils import common_prefix_length

from prometheus_reward import InputError
from prometheus_reward.engines import CompletionReader
from prometheus_reward.jobs import CUT_OFF, SAMPLED_TEXT
from prometheus_train.internals import DPOHooks, tokenizer_of
from prometheus_train.placement import Placement
from prometheus_train.recipes.arguments import Rows
from prometheus_train.recipes.dpo.pairs import PAIR, SIDES, shown_to_policy
from prometheus_train.recipes.dpo.turns import Turns

logger = logging.getLogger(__name__)
Pair = dict[str, Any]


class PairsTrainer(Placement, DPOHooks, trl.DPOTrainer):
    """Takes its pairs as a list, since Arrow would fill in, reorder and retype the keys of messages and tools."""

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
                    ids[side] = ids[side][:-1]  # The end token that TRL added.
        elif texts := self._texts_to_train_on(pair):
            whole = {side: ids["prompt"] + ids[side] for side in SIDES}
            whole |= {side: self._encode(text) for side, text in texts.items()}
            prompt = self._encode(self._turns(pair).prompt_text())
            start = min(common_prefix_length(prompt, each) for each in whole.values())
            ids = {"prompt": prompt[:start]} | {side: each[start:] for side, each in whole.items()}
        return {f"{name}_ids": np.array(each, dtype=np.int32) for name, each in ids.items()}

    def _texts_to_train_on(self, pair: Pair) -> dict[str, str]:
        """For each side of a chat pair on which TRL's tokens can't be trusted, the text of the whole chat."""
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

    def _turns(self, pair: Pair) -> Turns:
        return Turns(tokenizer_of(self), self._markup, shown_to_policy(pair))

    def _encode(self, text: str) -> list[int]:
        return list(tokenizer_of(self)(text, add_special_tokens=False)["input_ids"])


def _stream_of(pairs: Rows, tokenizer: Any) -> IterableDataset:
    def copies() -> Iterator[Pair]:  # TRL adds the end token in place.
        return (pair | {"chat_template_kwargs": shown_to_policy(pair).options_and_clock(tokenizer)} for pair in pairs)

    return IterableDataset.from_generator(copies)


def _is_plain(pair: Pair) -> bool:
    return isinstance(pair["prompt"], str)
