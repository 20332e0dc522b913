"""How often a run says that its second judge has fallen, in simulated runs whose reward keeps rising.

python scripts/divergence_simulation.py [RUNS]

A prompt's second grade is its own level plus noise, cut to the scale. In the second half of a run it may fall.
"""

import sys

import numpy as np

from prometheus_train.watch.changes import Look, find_fall

NOISE = 0.5


def alarm_rate(runs: int, prompts: int, evaluations: int, fall: float, level: float = 3.5) -> float:
    """The share of runs with an alarm at any evaluation. The start isn't counted among the `evaluations`."""
    rng = np.random.default_rng(0)
    names = [str(i) for i in range(prompts)]
    alarms = 0
    for _ in range(runs):
        of_prompts = rng.normal(level, 0.5, prompts)
        looks = []
        for step in range(evaluations + 1):
            fallen = fall * max(0, 2 * step / evaluations - 1)
            second = (of_prompts - fallen + rng.normal(0, NOISE, prompts)).clip(1, 5)
            reward = step + rng.normal(0, 0.1, prompts)
            looks.append(Look(step, dict(zip(names, reward, strict=True)), dict(zip(names, second, strict=True))))
        alarms += any(find_fall(looks[: step + 1]) for step in range(1, evaluations + 1))
    return alarms / runs


def main(runs: int) -> None:
    print("| Prompts | Evaluations | No fall | No fall, most grades at 5 | A fall of 0.25 | A fall of 0.5 |")
    for prompts, evaluations in ((32, 2), (32, 10), (32, 20), (200, 10)):
        cases = ((0, 3.5), (0, 5.3), (0.25, 3.5), (0.5, 3.5))
        rates = [alarm_rate(runs, prompts, evaluations, fall, level) for fall, level in cases]
        print(f"| {prompts} | {evaluations} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
