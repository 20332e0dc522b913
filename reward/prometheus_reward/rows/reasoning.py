"""Telling a policy's reasoning from its answer.

Whatever counts as reasoning is hidden from the judge, so only a block at the very start of a reply counts. A tag
anywhere else is part of the answer.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Markup:
    """How one family of models marks its reasoning."""

    opener: str
    closer: str
    # Some families write a reply as several messages, which these markers open and close.
    next_message: str = ""
    answer_opener: str = ""
    answer_closer: str = ""

    @property
    def markers(self) -> list[str]:
        return [marker for marker in vars(self).values() if marker]

    def split(self, reply: str) -> tuple[str | None, str]:
        """Return a reply's reasoning (None if it starts with none) and its answer (empty if the block never closes)."""
        blocks = []
        rest = reply
        while rest.lstrip().startswith(self.opener):
            block, _, rest = rest.lstrip().removeprefix(self.opener).partition(self.closer)
            blocks.append(block.strip())
            rest = rest.lstrip().removeprefix(self.next_message).lstrip()
            if not self.next_message:
                break  # Servers show a second block to the user, unless it is a message of its own.
        return "\n\n".join(blocks) if blocks else None, self._without_headers(rest)

    def _without_headers(self, answer: str) -> str:
        if not self.answer_opener:
            return answer
        start = answer.lstrip()
        if start.startswith(self.answer_opener):
            return start.removeprefix(self.answer_opener).removesuffix(self.answer_closer)
        is_cut_off_header = any(marker.startswith(start) for marker in self.markers)
        return "" if is_cut_off_header else answer


THINK = Markup("<think>", "</think>")
MARKUPS = (
    THINK,  # Qwen3, DeepSeek, GLM, SmolLM3 and most others
    Markup("[THINK]", "[/THINK]"),  # Mistral
    Markup("<|channel>thought", "<channel|>"),  # Gemma 4
    Markup(  # gpt-oss
        "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>", "<|return|>"
    ),
    Markup("to=self<|message|>", "<|eom|>", "<|start|>assistant", "to=user<|message|>", "<|eot|>"),  # Muse
    Markup(
        "<|content_thinking|>", "<|end_message|>", "<|message_model|>", "<|content_text|>", "<|end_message|>"
    ),  # Inkling
)


def markup_at_start(reply: str) -> Markup | None:
    """Return the markup that a reply starts with, if any. This serves where the policy's chat template is unknown."""
    start = reply.lstrip()
    for markup in MARKUPS:
        if start.startswith(markup.opener) or (markup.answer_opener and start.startswith(markup.answer_opener)):
            return markup
    return None


def markup_left_open(prompt: str) -> Markup | None:
    """Return the markup of a block that the prompt's last characters open, so that the completion starts inside it."""
    end = prompt.rstrip()
    return next((markup for markup in MARKUPS if end.endswith(markup.opener)), None)


def markup_of_template(template: str) -> Markup | None:
    """Return the markup that a chat template uses. If it uses none, the policy has no reasoning mode."""
    for markup in MARKUPS:
        # Some templates only open a block, and some only close one. A closer that ends any message is no evidence.
        opener = markup.opener.removesuffix("<|message|>")
        if opener in template or (not markup.next_message and markup.closer in template):
            return markup
    return None
