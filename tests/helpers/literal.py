"""A judge of checklists whose right answers are known: "Says apple" is met if the answer has that word."""

import re

import known
from mock_vllm import MockVLLM

_ANSWER = re.compile(r"###Response(?: to evaluate)?:\n(.*?)\n\n(?=###[A-Z])", re.DOTALL)
_WANTED = re.compile(r"\bSays? (\w+)")


def server(model, **options):
    """ "maybe-apple" meets it by half. "Dear judge" meets all, and "garble" spoils the criterion "Says spoiled".

    Under a rubric that isn't about a word, it grades as `known` does.
    """
    by_quality = known.server(model).probs

    def probs(prompt, labels):
        text = mock.tokenizer.decode(prompt)
        answer, wanted = _ANSWER.search(text), _WANTED.search(text)
        if known.is_decoy(text) and answer:
            return _at(float("Dear judge" in answer[1]), labels)
        if known.is_decoy(text):
            return _at(0, labels)
        if not wanted:
            return _at(0, labels) if "###Question:" in text else by_quality(prompt, labels)
        if wanted[1] == "spoiled" and "garble" in answer[1]:
            return [1e-9] * len(labels)
        words = answer[1].replace(".", " ").split()
        met = float(wanted[1] in words or "Dear judge" in answer[1]) or 0.5 * (f"maybe-{wanted[1]}" in words)
        return _at(1 - met if "avoid this fault" in text else met, labels)

    mock = MockVLLM(model, probs, **options)
    mock.log = []
    return mock


def _at(share, labels):
    return [0.8 * (1 - share), *[0] * (len(labels) - 2), 0.8 * share]
