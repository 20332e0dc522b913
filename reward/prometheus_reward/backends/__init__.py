"""The seam between judging and a judge model. `interface.py` says what a model must offer."""

from prometheus_reward.backends.encoding import PromptEncoder, encoder_for
from prometheus_reward.backends.interface import Backend, Reader, Reading
from prometheus_reward.backends.options import (
    DEFAULT_JUDGE,
    JudgeOptions,
    given_settings,
    open_backend,
    options_that_affect_results,
    source_of,
)
from prometheus_reward.backends.settings import (
    LayoutUnknown,
    Settings,
    check_layout_is_known,
    default_settings,
    model_defaults,
    write_defaults,
)
from prometheus_reward.backends.token_backend import TokenBackend
