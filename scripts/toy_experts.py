"""Single-format, joint and merged training compared, on a task whose right answers are known by construction.

python scripts/toy_experts.py FOLDER [SFT FLAG...]

Each response reports a parcel's state in one of five words, which is its grade. The held-out rows have other parcels.
"""

import itertools
import random
import subprocess
import sys
from pathlib import Path

from prometheus_reward import Judge, Rubric
from prometheus_reward.audit import inputs, measure
from prometheus_reward.judging import connect
from prometheus_reward.rows import Task
from prometheus_reward.tables import write_table
from prometheus_train.evaluator.examples import Example, feedback_row, preference_row

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUBRIC = Rubric("How near is the parcel?")
STATES = ["lost", "ordered", "packed", "shipped", "delivered"]
TRAINED = "lamp,book,chair,kettle,coat,clock,radio,mirror,rug,tent,desk,vase"
HELD_OUT = "bike,piano,scarf,camera,ladder,pillow,drum,globe"


def graded(thing: str, grade: int) -> Example:
    return Example(Task(f"Where is my {thing}?", RUBRIC), (f"Your {thing} is {STATES[grade - 1]}.",), "", str(grade))


def write_data(folder: Path) -> None:
    draw, grades = random.Random(0), range(1, 6)
    write_table([feedback_row(graded(t, g)) for t in TRAINED.split(",") for g in grades] * 2, folder / "feedback.jsonl")
    rows = []
    for thing in TRAINED.split(",") * 20:
        a, b = (graded(thing, grade) for grade in draw.sample(grades, 2))
        rows.append(preference_row(Example(a.task, a.responses + b.responses, "", "AB"[a.label < b.label]), a, b))
    write_table(rows, folder / "preference.jsonl")

    fives = [[graded(thing, grade) for grade in grades] for thing in HELD_OUT.split(",")]
    write_table(
        ({"prompt": e.task.prompt, "completion": e.responses[0], "label": e.label} for five in fives for e in five),
        folder / "test-grades.jsonl",
    )
    write_table(
        (
            {"prompt": a.task.prompt, "chosen": b.responses[0], "rejected": a.responses[0]}
            for five in fives
            for a, b in itertools.combinations(five, 2)
        ),
        folder / "test-pairs.jsonl",
    )


def train(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "prometheus_train", *map(str, words)], check=True, stdout=sys.stderr)


def main(folder: Path, flags: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_data(folder)
    feedback, preference = folder / "feedback.jsonl", folder / "preference.jsonl"
    for name, sources in {
        "direct": (feedback, ""),
        "pairwise": ("", preference),
        "joint": (feedback, preference),
    }.items():
        if not (folder / name / "judge.json").exists():
            recipe = [
                "--config",
                "configs/sft-cpu.yaml",
                "--use_critique",
                "false",
                "--layout",
                "response-last",
                *flags,
            ]
            train(
                "sft",
                *recipe,
                "--feedback_dataset",
                sources[0],
                "--preference_dataset",
                sources[1],
                "--output_dir",
                folder / name,
            )
    for name, method in {"linear": [], "dare-linear": ["--base", BASE]}.items():
        if not (folder / name).exists():
            train("merge", folder / "direct", folder / "pairwise", "-o", folder / name, *method)

    tests = [
        inputs.load(str(folder / f"test-{kind}.jsonl"), [], None, None, RUBRIC, None, 0) for kind in ("grades", "pairs")
    ]
    print("| Model | Grading: Spearman | Comparing: accuracy |\n|---|---|---|")
    for name in ("base", "direct", "pairwise", "joint", "linear", "dare-linear"):
        judging = connect(Judge(BASE if name == "base" else folder / name, feedbacks=0, layout="response-last"))
        grades, pairs = (measure(judging, data, {"agreement"}, 0, 0)["agreement"] for data in tests)
        spearman = grades["grades"]["label"]["readings"]["expected grade"]["Spearman"]
        print(f"| {name} | {spearman} | {pairs['pairs']['readings']['comparing']['without ties']} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
