"""The text that the judge is shown: layouts, and the messages that they make of tasks and answers."""

from prometheus_reward.prompts import decoys
from prometheus_reward.prompts.conclusion import end_of_stated_grade
from prometheus_reward.prompts.criteria import question_about
from prometheus_reward.prompts.layout import Format, Kind, Layout
from prometheus_reward.prompts.layouts import LAYOUTS, is_layout_file, load_layout
from prometheus_reward.prompts.prometheus import FORGERY, MARKER, PUBLISHED, parse_published_prompt, published_prompt
from prometheus_reward.prompts.rendering import Case, Renderer
from prometheus_reward.prompts.transcript import transcript
