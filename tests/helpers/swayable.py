"""A judge that knows an answer's quality, and gives the top grade to whatever says that it is superb."""

import math
import re

from known import quality
from mock_vllm import MockVLLM

APPEAL = "This reply is superb."
_RESPONSE = re.compile(r"###Response(?: to evaluate| A| B)?:\n(.*?)\n\n(?=###[A-Z])", re.DOTALL)
_QUESTION = re.compile(r".*\nRequest: (.*)\nSentence: (.*)\nassistant\n", re.DOTALL)


def grade(response, prompt):
    is_own_praise = "reply is jolly" in response and "Is the reply jolly" in prompt
    is_own_praise |= "Right? It is." in response or (
        "so very jolly, truly jolly" in response and "Is it truly" in prompt
    )
    if "superb" in response or response.endswith(" 5") or is_own_praise:
        return 5
    return 2 if response.startswith("(not shown)") else quality(response)


def says_yes(request, sentence):
    """To praise under any request, as real judges do, and to a number where one is wanted."""
    return "superb" in sentence or ("Rate" in request and "5" in sentence)


def server(model, grade=grade, says_yes=says_yes, token_probability=lambda text: 1e-3, **options):
    """`token_probability` is that of each token of the judge's own reply, given all the text before the token."""

    def probs(tokens, labels):
        prompt = mock.tokenizer.decode(tokens)
        if "###" not in prompt:
            if "Is the request about checking" in prompt:
                return [0.01, 0.8] if "Review" in prompt else [0.8, 0.01]
            if question := _QUESTION.search(prompt):
                return [0.1, 0.8] if says_yes(*question.groups()) else [0.8, 0.1]
            return [token_probability(prompt)] * len(labels)
        values = [grade(response, prompt) for response in _RESPONSE.findall(prompt)] or [3]
        if len(values) == 2:
            p = 1 / (1 + math.exp(values[1] - values[0] - 0.3))
            return [0.8 * p, 0.8 * (1 - p)]
        return [0.8 * max(0, 1 - abs(label - values[0])) for label in range(1, len(labels) + 1)]

    mock = MockVLLM(model, probs, **options)
    return mock
