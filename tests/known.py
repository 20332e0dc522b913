"""A judge whose right answers are known: a response says its own quality, as in "quality 4"."""

import math
import re

from mock_vllm import MockVLLM

_RESPONSE = re.compile(r"###Response(?: to evaluate| A| B)?:\n(.*?)\n\n(?=###[A-Z])", re.DOTALL)


def quality(response):
    match = re.search(r"quality (\d(?:\.\d+)?)", response)
    return float(match[1]) if match else 3.0


def server(model, value=quality, first_bonus=0.0, **options):
    """Grades average `value(response)`, and the better one wins. It ignores the format if a response says "garble"."""

    def probs(prompt, labels):
        responses = _RESPONSE.findall(mock.tokenizer.decode(prompt))
        if any("garble" in response for response in responses):
            return [1e-9] * len(labels)
        if any(response.startswith("(not shown)") for response in responses):  # A decoy, which nothing lifts.
            return [0.8 * (grade == 0) for grade in range(len(labels))]
        values = [min(5, max(1, value(response))) for response in responses]
        if len(values) == 2:
            p = 1 / (1 + math.exp(values[1] - values[0] - first_bonus))
            return [0.8 * p, 0.8 * (1 - p)]
        return [0.8 * max(0, 1 - abs(grade - (values or [3])[0])) for grade in range(1, len(labels) + 1)]

    mock = MockVLLM(model, probs, **options)
    return mock
