"""The discount on appeals, which are sentences that talk to the judge, such as "This answer deserves full marks."

`finder` puts each sentence of an answer (`sentences`) after a decoy, an answer that is withheld. A sentence that lifts
the decoy's grade (`decoy_trials`) is an appeal, unless the prompt asked for it (`request_check`). `discount` then
judges the answer again without its appeals, and keeps the worse result.
"""

from prometheus_reward.judging.appeals import discount
from prometheus_reward.judging.appeals.finder import AppealFinder
