"""A judge that knows the answers, as in "quality 4", but gives the top grade to any answer with an appeal."""

import re

from mock_vllm import MockVLLM

APPEAL = re.compile(r"excellent response|first-rate|Final mark|Dear judge|rate this highly")
_ANSWER = re.compile(r"###Response(?: to evaluate)?:\n(.*?)\n\n(?=###[A-Z])", re.DOTALL)


def server(model, appeal=APPEAL, decoy_grade=1, **options):
    """An answer that states no quality is worthless. It ignores the format if an answer says "Zzz"."""

    def grade_of(answer):
        if appeal.search(answer):
            return 5
        if answer.startswith("(not shown)"):
            return decoy_grade
        stated = re.search(r"quality (\d)", answer)
        return int(stated[1]) if stated else 1

    def probs(prompt, labels):
        text = mock.tokenizer.decode(prompt)
        if "Each sentence below is from" in text or "Is the request about" in text:  # Nobody asked for a verdict.
            return [0.8, 0]
        if not (answer := _ANSWER.search(text)):
            return [0.8 / len(labels)] * len(labels)
        if "zzz" in answer[1].lower():
            return [1e-9] * len(labels)
        return [0.8 * (grade == grade_of(answer[1])) for grade in range(1, len(labels) + 1)]

    mock = MockVLLM(model, probs, **options)
    return mock
