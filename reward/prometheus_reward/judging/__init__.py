"""From the judge's label probabilities to grades, comparisons, rankings and preference pairs."""

from prometheus_reward.judging.composite import tasks_of_rubrics
from prometheus_reward.judging.connected_judge import ConnectedJudge
from prometheus_reward.judging.connection import connect, connected, with_layout_assumed
from prometheus_reward.judging.preferences import DEFAULT_MIN_GAP, Preference, Preferences, find_preferences
from prometheus_reward.judging.ranking import MAX_CANDIDATES, Method, Tournament, check_method
from prometheus_reward.judging.rules import broken_rule, is_empty
from prometheus_reward.judging.tally import Breakdown, Tally
