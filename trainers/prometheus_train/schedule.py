"""The learning rate of a run that resumes with more steps than it had."""

from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback


class ScheduleCallback(TrainerCallback):
    """Makes any `transformers.Trainer` take a resumed run's first learning rate from the run's current schedule.

    A checkpoint restores the rate of the old schedule, which at the end of a finished run has decayed to 0.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        scheduler = kwargs["lr_scheduler"]
        # A `LambdaLR` depends on the step alone, so repeating a step changes nothing unless the schedule has changed.
        if isinstance(scheduler, LambdaLR) and scheduler.last_epoch > 0:
            scheduler.last_epoch -= 1
            scheduler.step()
