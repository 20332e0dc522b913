"""How much agreement with the default setting does a faster setting lose on these rows?"""

import itertools
import logging
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_reward.audit import evidence
from prometheus_reward.audit.data import Response
from prometheus_reward.backends import Settings
from prometheus_reward.judging import ConnectedJudge
from prometheus_reward.prompts import is_layout_file
from prometheus_reward.reports import stats
from prometheus_reward.runtime import fits, key_of

logger = logging.getLogger(__name__)

_FEEDBACKS = (3, 1, 0)
MIN_PROMPTS = 20
# The data support a setting if the whole interval of its agreement with the default is less than this far below the
# default's agreement with itself.
MARGIN = 0.05
_MIN_SELF_AGREEMENT = 0.55
_MAX_GROUP = 8
# The columns of the report's table.
AGREEMENT, SHORTFALL, RATE = "agreement with the default", "less the default's with itself", "judgments a second"


class Setting(NamedTuple):
    feedbacks: int
    layout: str

    @property
    def flags(self) -> str:
        return f"--feedbacks {self.feedbacks} --layout {self.layout}"


class _Run(NamedTuple):
    scores: list[float | None]
    """The scores of all groups' responses in one list, with None for a response that couldn't be judged."""
    judgments_a_second: float


def measure(judge: ConnectedJudge, groups: Sequence[Sequence[Response]], seed: int) -> dict[str, Any]:
    """Time each setting, measure its agreement with the default, and recommend the fastest that agrees enough.

    Agreement is the share of a prompt's pairs of responses that two runs put in the same order.
    """
    if not groups:
        return {"settings": {}} | _no_advice("No prompt has two responses, so there is no order to compare.")
    groups = [group[:_MAX_GROUP] for group in groups]
    model_settings = judge.backend.default_settings(layout_if_unknown=judge.settings.layout)
    default = Setting(model_settings.feedbacks, model_settings.layout)

    # The default runs again on the other seed, which shows how far it agrees with itself.
    baseline = _run(judge, groups, default, seed)
    tried = _settings_to_time(default, judge.settings.layout)
    runs = {setting: _run(judge, groups, setting, seed + 1) for setting in tried}
    self_agreement = _agreement_by_group(groups, baseline, runs[default])

    table = {}
    for setting, run in runs.items():
        agreement = _agreement_by_group(groups, baseline, run)
        shortfalls = [
            (group, agreement[group] - self_agreement[group]) for group in agreement if group in self_agreement
        ]
        table[setting.flags] = {
            AGREEMENT: stats.share(list(agreement.items()), trials=sum(len(groups[index]) - 1 for index in agreement)),
            SHORTFALL: stats.mean(shortfalls),
            RATE: run.judgments_a_second,
        }
    return {"settings": table} | _advice(table, len(self_agreement))


def _settings_to_time(default: Setting, layout_in_force: str) -> list[Setting]:
    """Return the settings to try, with the default first."""
    layouts = [default.layout, layout_in_force, "published", "response-last"]
    return list(dict.fromkeys([default, *(Setting(feedbacks, each) for feedbacks in _FEEDBACKS for each in layouts)]))


def _advice(table: dict[str, Any], prompts: int) -> dict[str, str | None]:
    """Return the fastest setting that the data support, and a sentence on it. The first row must be the default."""
    default = next(iter(table.values()))
    if prompts < MIN_PROMPTS:
        return _no_advice(f"The sample is too small to tell: {prompts} prompts, and it takes {MIN_PROMPTS}.")
    if not default[AGREEMENT].above(_MIN_SELF_AGREEMENT):
        return _no_advice("The default hardly agrees with itself, so no setting can be checked against it.")

    fastest_first = sorted(table, key=lambda flags: table[flags][RATE], reverse=True)
    supported = next(flags for flags in fastest_first if table[flags][SHORTFALL].above(-MARGIN))
    speed_up = table[supported][RATE] / default[RATE]
    advice = f"The fastest setting that the data support, at {speed_up:.1f} times the default's speed: {supported}"

    faster = fastest_first[: fastest_first.index(supported)]
    if undecided := [flags for flags in faster if not table[flags][SHORTFALL].below(-MARGIN)]:
        advice = f"For {undecided[0]} the sample is too small to tell. {advice}"
    return {"fastest": supported, "advice": advice}


def _no_advice(reason: str) -> dict[str, str | None]:
    return {"fastest": None, "advice": reason}


def _run(judge: ConnectedJudge, groups: Sequence[Sequence[Response]], setting: Setting, seed: int) -> _Run:
    """Grade and time all responses under one setting. Only a whole run is cached, since a part can't be timed."""
    settings = replace(judge.settings, feedbacks=setting.feedbacks, layout=setting.layout)
    responses = [response for group in groups for response in group]
    key = _cache_key(settings, seed, responses)
    shape = ((int | float | None,) * len(responses), float)
    if stored := judge.cache.get([key], lambda value: fits(value, shape)).get(key):
        return _Run(*stored)

    logger.info("Timing %s", setting.flags)
    graded, rate = evidence.grade_timed(judge, responses, settings, seed)
    scores = {id(each.response): each.score for each in graded}
    run = _Run([scores.get(id(response)) for response in responses], rate)
    judge.cache.put({key: list(run)}, shared=False)
    return run


def _cache_key(settings: Settings, seed: int, responses: Sequence[Response]) -> bytes:
    named = asdict(settings)
    if not settings.discount_appeals:  # As in release 0.1.0, which had no discount.
        del named["discount_appeals"]
    wording = Path(settings.layout).expanduser().read_bytes() if is_layout_file(settings.layout) else b""
    return key_of(["timed grades", named, seed, list(map(_in_cache_key, responses))], wording)


def _in_cache_key(response: Response) -> dict[str, Any]:
    """Return the response as the cache key holds it. Stored keys depend on these names and their order."""
    rubric = response.task.rubric
    return {
        "task": {"instruction": response.prompt_text, "rubric": rubric, "reference": response.reference_text},
        "text": response.answer_text,
        "labels": response.labels,
        "category": response.category,
        "idx": response.idx,
    }


def _agreement_by_group(groups: Sequence[Sequence[Response]], first: _Run, second: _Run) -> dict[int, float]:
    """Return two runs' agreement by group index, for the groups in which both judged two responses or more."""
    remaining = zip(first.scores, second.scores, strict=True)
    agreement = {}
    for index, group in enumerate(groups):
        judged = [(x, y) for x, y in itertools.islice(remaining, len(group)) if x is not None and y is not None]
        if len(judged) > 1:
            agreement[index] = statistics.fmean(
                stats.concordance(a_first - b_first, a_second - b_second)
                for (a_first, a_second), (b_first, b_second) in itertools.combinations(judged, 2)
            )
    return agreement
