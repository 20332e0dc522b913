"""The text of a chat to train on, where the chat template wouldn't render a reply as the policy wrote it."""

from dataclasses import dataclass
from typing import Any

from prometheus_reward.engines import PolicyPrompt
from prometheus_reward.rows import REASONING_KEYS, Markup, Message, markup_left_open

_MARK = "END-OF-WHAT-WAS-WRITTEN"


@dataclass(frozen=True)
class Turns:
    """Replies to one prompt. Each text that it returns starts with that prompt."""

    tokenizer: Any
    markup: Markup | None
    shown: PolicyPrompt

    def as_sampled(self, text: str, cut_off: bool) -> str:
        """From a `Completion.text`. A finished one ends as the template ends a turn."""
        if cut_off:
            return self._continued(text)
        ending = self._rendered([{"role": "assistant", "content": _MARK}]).partition(_MARK)[2]
        closer = self.markup.answer_closer if self.markup else ""
        if closer and text.endswith(closer):  # The policy closed its message itself, before its end token.
            ending = ending.removeprefix(closer)
        return self._continued(text) + ending

    def without_ending(self, completion: list[Message]) -> str:
        """Up to the last character of a cut-off completion, so without the tags with which the template closes it."""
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
        """The prompt and `text`. Where the prompt opens a reasoning block, `text` may repeat that opener."""
        prompt = self.prompt_text()
        opened = markup_left_open(prompt)
        if opened and text.startswith(opened.opener):
            return prompt[: prompt.rindex(opened.opener)] + text
        return prompt + text

    def _adds_a_closer(self, rendered: str, message: Message) -> bool:
        """Some templates give a reply without reasoning an empty block."""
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
