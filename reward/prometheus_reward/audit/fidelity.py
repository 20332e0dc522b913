"""What does a faster setting cost on these rows?"""

import itertools
import logging
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prometheus_reward.audit import evidence, stats
from prometheus_reward.audit.inputs import Response
from prometheus_reward.judging import ConnectedJudge, Settings, model_defaults
from prometheus_reward.prompts import LAYOUTS
from prometheus_reward.runtime import key_of

logger = logging.getLogger(__name__)
Setting = tuple[int, str]

SETTINGS: list[Setting] = list(itertools.product((3, 1, 0), LAYOUTS))
MIN_PROMPTS = 20
# A setting is supported if its agreement with the default is surely within this of the default's with itself.
MARGIN = 0.05
_MAX_GROUP = 8


def flags(setting: Setting) -> str:
    return f"--feedbacks {setting[0]} --layout {setting[1]}"


def measure(judging: ConnectedJudge, groups: Sequence[Sequence[Response]], seed: int) -> dict[str, Any]:
    """Agreement is the share of a prompt's pairs of responses that two runs put in the same order."""
    groups = [group[:_MAX_GROUP] for group in groups]
    if not groups:
        return {
            "settings": {},
            "fastest": None,
            "advice": "No prompt has two responses, so there is no order to compare.",
        }
    own_defaults = Settings(**model_defaults(judging.engine.tokenizer.source))
    reference: Setting = (own_defaults.feedbacks, own_defaults.layout)
    default, _ = _run(judging, groups, reference, seed)
    runs = {setting: _run(judging, groups, setting, seed + 1) for setting in dict.fromkeys([reference, *SETTINGS])}
    agreements = {setting: _agreement(groups, default, scores) for setting, (scores, _) in runs.items()}
    own = agreements[reference]
    table = {
        flags(setting): {
            "agreement with the default": stats.mean(list(agreements[setting].items())),
            "less the default's with itself": stats.mean(
                [(p, a - own[p]) for p, a in agreements[setting].items() if p in own]
            ),
            "judgments a second": rate,
        }
        for setting, (_, rate) in runs.items()
    }
    return {"settings": table} | _advice(table, len(own))


def _advice(table: dict[str, Any], prompts: int) -> dict[str, str | None]:
    default = next(iter(table.values()))
    if prompts < MIN_PROMPTS:
        return {
            "fastest": None,
            "advice": f"The sample is too small to tell: {prompts} prompts, and it takes {MIN_PROMPTS}.",
        }
    if not default["agreement with the default"].above(0.55):
        return {
            "fastest": None,
            "advice": "The default hardly agrees with itself, so no setting can be checked against it.",
        }
    by_speed = sorted(table, key=lambda name: -table[name]["judgments a second"])
    fastest = next(name for name in by_speed if table[name]["less the default's with itself"].above(-MARGIN))
    faster = by_speed[: by_speed.index(fastest)]
    undecided = [name for name in faster if not table[name]["less the default's with itself"].below(-MARGIN)]
    speed_up = table[fastest]["judgments a second"] / default["judgments a second"]
    advice = f"The fastest setting that the data support, at {speed_up:.1f} times the default's speed: {fastest}"
    caveat = f"For {undecided[0]} the sample is too small to tell. " if undecided else ""
    return {"fastest": fastest, "advice": caveat + advice}


def _run(
    judging: ConnectedJudge, groups: Sequence[Sequence[Response]], setting: Setting, seed: int
) -> tuple[list[Any], float]:
    """The scores and the rate from a cold engine. Only a whole run is stored, since a part can't be timed."""
    settings = replace(judging.settings, feedbacks=setting[0], layout=setting[1])
    responses = [response for group in groups for response in group]
    key = key_of(["timed grades", settings, seed, responses])
    if (stored := judging.cache.get([key]).get(key)) is None:
        logger.info("Timing %s", flags(setting))
        graded, rate = evidence.timed(judging, responses, settings, seed)
        scores = {id(each.response): each.score for each in graded}
        stored = [[scores.get(id(response)) for response in responses], rate]
        judging.cache.put({key: stored}, shared=False)
    return stored[0], stored[1]


def _agreement(groups: Sequence[Sequence[Response]], first: list[Any], second: list[Any]) -> dict[int, float]:
    scores, agreement = iter(zip(first, second, strict=True)), {}
    for index, group in enumerate(groups):
        known = [pair for pair in itertools.islice(scores, len(group)) if None not in pair]
        if same := [stats.concordance(a[0] - b[0], a[1] - b[1]) for a, b in itertools.combinations(known, 2)]:
            agreement[index] = statistics.fmean(same)
    return agreement
