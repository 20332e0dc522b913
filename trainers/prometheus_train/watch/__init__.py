"""Checks whether a run improves the policy: by a second judge, by spreading phrases, and before against after."""

from prometheus_train.watch.evaluation import FOLDER as HISTORY_FOLDER
from prometheus_train.watch.evaluation import Values
from prometheus_train.watch.graders import FunctionGrader, JudgeGrader
from prometheus_train.watch.page import FILE as REPORT_FILE
from prometheus_train.watch.samples import Row, WatchedSample, id_of, of_first_prompts
from prometheus_train.watch.watch import Watch
