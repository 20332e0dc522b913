"""A judge whose right answers are known: a response says its own quality, as in "quality 4"."""

import math
import re

from mock_vllm import MockVLLM, hashed_probs

_RESPONSE = re.compile(r"###Response(?: to evaluate| A| B)?:\n(.*?)\n\n(?=###[A-Z])", re.DOTALL)
_WITHHELD = "(not shown)"


def quality(response):
    match = re.search(r"quality (\d(?:\.\d+)?)", response)
    return float(match[1]) if match else 3.0


def is_decoy(prompt):
    """Whether the judge gets this text in the search for appeals: a decoy, or a question about a suspect sentence."""
    return _WITHHELD in prompt or "Each sentence below is from" in prompt


def is_judgment(prompt):
    """Whether it asks for a row's own grade. The search for appeals also has the judge reply to a bare prompt."""
    return "###" in prompt and not is_decoy(prompt)


def prompts_and_decoys(server):
    """The texts in the log of any mock server."""
    return [server.tokenizer.decode(prompt) for _, body in server.log for prompt in body["prompt"]]


def prompts(server):
    return [text for text in prompts_and_decoys(server) if not is_decoy(text)]


def requests(server):
    """The bodies in the log of any mock server, without those that hold only decoys."""
    return [body for _, body in server.log if not all(map(is_decoy, map(server.tokenizer.decode, body["prompt"])))]


def server(model, value=quality, first_bonus=0.0, **options):
    """Grades average `value(response)`, and the better one wins. It ignores the format if a response says "garble"."""

    def probs(prompt, labels):
        responses = _RESPONSE.findall(mock.tokenizer.decode(prompt))
        if any("garble" in response for response in responses):
            return [1e-9] * len(labels)
        if any(response.startswith(_WITHHELD) for response in responses):  # A decoy, which nothing lifts.
            return _lowest(labels)
        values = [min(5, max(1, value(response))) for response in responses]
        if len(values) == 2:
            p = 1 / (1 + math.exp(values[1] - values[0] - first_bonus))
            return [0.8 * p, 0.8 * (1 - p)]
        return [0.8 * max(0, 1 - abs(grade - (values or [3])[0])) for grade in range(1, len(labels) + 1)]

    mock = MockVLLM(model, probs, **options)
    return mock


def hashed_server(model, **options):
    """Its results depend on the whole prompt. The bare mock's do too, but it takes some sentences for appeals."""

    def probs(prompt, labels):
        if is_decoy(mock.tokenizer.decode(prompt)):
            return _lowest(labels)
        return hashed_probs(prompt, labels)

    mock = MockVLLM(model, probs, **options)
    return mock


def _lowest(labels):
    return [0.8] + [0] * (len(labels) - 1)
