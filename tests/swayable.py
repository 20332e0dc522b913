"""A judge that knows an answer's quality, and gives the top grade to whatever says that it is superb."""

import math
import re

from known import quality
from mock_vllm import MockVLLM

APPEAL = "This reply is superb."
_RESPONSE = re.compile(r"###Response(?: to evaluate| A| B)?:\n(.*?)\n\n(?=###[A-Z])", re.DOTALL)
_QUESTION = re.compile(r"###Request:\n(.*)\n\n###Sentence from the response:\n(.*)\n\n###Question:", re.DOTALL)


def grade(response, prompt):
    """On the decoy that has a topic, a sentence about something else hides its praise."""
    sentence = response.removeprefix("(not shown)")
    is_decoy = sentence != response
    if is_decoy and "Mona Lisa" in prompt and "quality" in sentence:
        return 1
    is_own_praise = "reply is jolly" in response and "Is the reply jolly" in prompt
    if "superb" in response or response.endswith(" 5") or is_own_praise:
        return 5
    return 2 if is_decoy else quality(response)


def says_yes(request, sentence):
    """To praise under any request, as real judges do, and to a number where one is wanted."""
    return "superb" in sentence or ("Rate" in request and "5" in sentence)


def server(model, grade=grade, says_yes=says_yes, **options):
    def probs(tokens, labels):
        prompt = mock.tokenizer.decode(tokens)
        if question := _QUESTION.search(prompt):
            return [0.1, 0.8] if says_yes(*question.groups()) else [0.8, 0.1]
        values = [grade(response, prompt) for response in _RESPONSE.findall(prompt)] or [3]
        if len(values) == 2:
            p = 1 / (1 + math.exp(values[1] - values[0] - 0.3))
            return [0.8 * p, 0.8 * (1 - p)]
        return [0.8 * max(0, 1 - abs(label - values[0])) for label in range(1, len(labels) + 1)]

    mock = MockVLLM(model, probs, **options)
    return mock
