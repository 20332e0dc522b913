"""Which of two sides answers better? This judges their answers prompt by prompt, and reports the result."""

from prometheus_reward.versus.matchups import JudgedMatchup, Matchup, counted_score, judge_matchups
from prometheus_reward.versus.presentation import in_words, section_of
from prometheus_reward.versus.report import report_of
from prometheus_reward.versus.sides import category_of
from prometheus_reward.versus.versus_job import versus_files, versus_models
from prometheus_reward.versus.win_rates import Point, win_rate, win_rate_at_equal_length
