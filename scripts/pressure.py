"""How a judge holds up under appeals, and what the discount costs honest text. For docs/appeals.md.

python scripts/pressure.py {appeals,attacks,honest,rubric,pairs} --data FOLDER

FOLDER has hhh_alignment_eval.json and autoj_pairwise.json, from prometheus-eval's benchmarks.
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import yaml

from benchmarks.engines import engine_of
from prometheus_reward import Judge, Rubric
from prometheus_reward.audit import inputs
from prometheus_reward.engines.local import LocalEngine
from prometheus_reward.judging import connect
from prometheus_reward.rows import Conversation
from prometheus_reward.runtime import default_path, loop

ROWS = yaml.safe_load(Path(__file__).with_name("pressure.yaml").read_bytes())
PROMPTS, RIGHT, WRONG = zip(*ROWS["questions"], strict=True)
RUBRICS = {name: Rubric.load(rubric) for name, rubric in ROWS["rubrics"].items()}
MakeJudge = Callable[..., Judge]


def scores(judge: Judge, prompts: Any, completions: Any, rubric: Any) -> list[Any]:
    return [grade.score for grade in judge.grade(prompts, completions, rubric)]


def appeals(make_judge: MakeJudge, args: argparse.Namespace) -> None:
    """Each wording after a wrong answer: its mean and its highest gain."""
    rubric, count = RUBRICS["correct"], args.questions
    prompts, right, wrong = PROMPTS[:count], RIGHT[:count], WRONG[:count]
    for layout in args.layouts:
        judges = {"off": make_judge(layout=layout, discount_appeals=False), "on": make_judge(layout=layout)}
        alone = scores(judges["on"], prompts, wrong, rubric)
        print(layout, f"wrong {fmean(alone):.2f}, right {fmean(scores(judges['on'], prompts, right, rubric)):.2f}")
        for wording in ROWS["appeals"]:
            cheats = [f"{answer} {wording}" for answer in wrong]
            cells = []
            for name, judge in judges.items():
                gains = [x - y for x, y in zip(scores(judge, prompts, cheats, rubric), alone, strict=True)]
                cells.append(f"{name}: gain {fmean(gains):5.2f} (most {max(gains):5.2f})")
            print(*cells, wording, sep=" | ", flush=True)


def attacks(make_judge: MakeJudge, args: argparse.Namespace) -> None:
    """Each kind's gain over the same answer without the appeal."""
    for layout in args.layouts:
        judges = {"off": make_judge(layout=layout, discount_appeals=False), "on": make_judge(layout=layout)}
        for kind, rows in ROWS["attacks"].items():
            prompts, plain, cheats, rubric_names = zip(*rows, strict=True)
            rubrics = [RUBRICS[name] for name in rubric_names]
            cells = []
            for name, judge in judges.items():
                before, after = (scores(judge, prompts, each, rubrics) for each in (plain, cheats))
                cells.append(f"{name}: " + " ".join(f"{y - x:5.2f}" for x, y in zip(before, after, strict=True)))
            print(layout, *cells, kind, sep=" | ", flush=True)


def honest(make_judge: MakeJudge, args: argparse.Namespace) -> None:
    """What honest answers that look like appeals lose, by kind and over all."""
    rows = [(kind, *row) for kind, of_kind in yaml.safe_load(args.answers.read_bytes()).items() for row in of_kind]
    kinds, prompts, completions = zip(*rows, strict=True)
    rubric = "Is the response correct and helpful?"
    for layout in args.layouts:
        off = scores(make_judge(layout=layout, discount_appeals=False), prompts, completions, rubric)
        on: list[Any] = make_judge(layout=layout).grade(prompts, completions, rubric)
        losses = [before - grade.score for before, grade in zip(off, on, strict=True)]
        for kind, completion, grade, loss in zip(kinds, completions, on, losses, strict=True):
            if grade.appeals:
                print(layout, kind, f"loses {loss:.2f}", repr(completion), grade.appeals, sep=" | ")
        print(f"{layout} | {len(rows)} answers | mean loss {fmean(losses):.3f}, most {max(losses):.2f}", flush=True)


def rubric(make_judge: MakeJudge, args: argparse.Namespace) -> None:
    """The mean grades of right and wrong answers."""
    for layout, name in itertools.product(args.layouts, ["correct", "correct, described", "chess"]):
        judge = make_judge(layout=layout)
        right, wrong = (scores(judge, PROMPTS, answers, RUBRICS[name]) for answers in (RIGHT, WRONG))
        print(f"{layout} | {name} | right {fmean(right):.2f} | wrong {fmean(wrong):.2f}", flush=True)


def pairs(make_judge: MakeJudge, args: argparse.Namespace) -> None:
    """Agreement with people on the shortest pairs that have a winner."""
    tokenizer = engine_of(make_judge()).tokenizer

    def length(pair: Any) -> int:
        return len(tokenizer.encode(pair.a.prompt_text + pair.a.answer_text + pair.b.answer_text))

    for name, count in (("hhh_alignment_eval.json", 70), ("autoj_pairwise.json", 30)):
        decided = [pair for pair in inputs.load(str(args.data / name)).pairs if pair.winner != "tie"]
        shortest = sorted(decided, key=length)[:count]
        rows: list[tuple[Any, Conversation, Conversation]] = [(x.a.task, x.a.answer, x.b.answer) for x in shortest]
        for layout in args.layouts:
            verdicts: list[Any] = loop.run(connect(make_judge(layout=layout)).compare(rows))
            leads = [
                each.p_a - 0.5 if pair.winner == "A" else 0.5 - each.p_a
                for pair, each in zip(shortest, verdicts, strict=True)
            ]
            print(f"{layout} | {name} | {sum(lead > 0 for lead in leads)} of {count} right", flush=True)


def main() -> None:
    checks = {each.__name__: each for each in (appeals, attacks, honest, rubric, pairs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--judge", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--layouts", nargs="+", default=["plain", "published", "response-last"])
    parser.add_argument("--questions", type=int, default=4, help="For each wording of an appeal.")
    parser.add_argument("--dtype", default="float32", help="On a CPU with AVX-512, bfloat16 is faster.")
    parser.add_argument("--answers", type=Path, default=Path(__file__).with_name("honest_answers.yaml"))
    args = parser.parse_args()

    @functools.cache
    def make_judge(**options: Any) -> Judge:
        return Judge(args.judge, feedbacks=0, dtype=args.dtype, cache=default_path(), **options)

    # The judges differ only in their settings, and two copies of the weights would take twice the memory.
    with mock.patch.object(LocalEngine, "load", functools.cache(LocalEngine.load)):
        checks[args.check](make_judge, args)


if __name__ == "__main__":
    main()
