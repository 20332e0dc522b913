"""Single-format, joint and merged training compared, on a task whose right answers are known by construction.

python scripts/toy_experts.py FOLDER [SFT FLAG...]

Each answer reports a parcel's state in one of five words, which is its grade. The held-out rows have other parcels.
"""

import itertools
import random
import subprocess
import sys
from pathlib import Path

from prometheus_reward import Judge, Rubric
from prometheus_reward.audit import inputs, measure
from prometheus_reward.judging import connect
from prometheus_reward.results import GRADES
from prometheus_reward.rows import Conversation, RubricChoice, Task
from prometheus_reward.tables import write_table
from prometheus_train.judge_training.feedback_collection import Example, feedback_row, preference_row

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUBRIC = Rubric("How near is the parcel?")
STATES = ["lost", "ordered", "packed", "shipped", "delivered"]
TRAINED = "lamp,book,chair,kettle,coat,clock,radio,mirror,rug,tent,desk,vase"
HELD_OUT = "bike,piano,scarf,camera,ladder,pillow,drum,globe"


def graded(thing: str, grade: int) -> Example:
    answer = Conversation.assistant(f"Your {thing} is {STATES[GRADES.index(grade)]}.")
    return Example(Task(Conversation.user(f"Where is my {thing}?"), RUBRIC), (answer,), critique="", value=grade)


def write_training_data(folder: Path) -> None:
    things = TRAINED.split(",")
    feedback = [feedback_row(graded(thing, grade)) for thing in things for grade in GRADES]
    write_table(feedback * 2, folder / "feedback.jsonl")

    rng = random.Random(0)
    preference = []
    for thing in things * 20:
        a, b = (graded(thing, grade) for grade in rng.sample(GRADES, 2))
        preference.append(preference_row(a, b, critique=""))
    write_table(preference, folder / "preference.jsonl")


def write_test_data(folder: Path) -> None:
    grades, pairs = [], []
    for thing in HELD_OUT.split(","):
        examples = [graded(thing, grade) for grade in GRADES]
        prompt = examples[0].task.prompt.text
        for example in examples:
            grades.append({"prompt": prompt, "completion": example.answers[0].text, "label": example.label})
        for worse, better in itertools.combinations(examples, 2):
            pairs.append({"prompt": prompt, "chosen": better.answers[0].text, "rejected": worse.answers[0].text})
    write_table(grades, folder / "test-grades.jsonl")
    write_table(pairs, folder / "test-pairs.jsonl")


def train(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "prometheus_train", *map(str, words)], check=True, stdout=sys.stderr)


def train_experts(folder: Path, flags: list[str]) -> None:
    recipe = ["--config", "configs/sft-cpu.yaml", "--use_critique", "false", "--layout", "response-last", *flags]
    feedback, preference = folder / "feedback.jsonl", folder / "preference.jsonl"
    datasets = {
        "direct": ["--feedback_dataset", feedback, "--preference_dataset", ""],
        "pairwise": ["--feedback_dataset", "", "--preference_dataset", preference],
        "joint": ["--feedback_dataset", feedback, "--preference_dataset", preference],
    }
    for name, dataset_flags in datasets.items():
        if not (folder / name / "judge.json").exists():
            train("sft", *recipe, *dataset_flags, "--output_dir", folder / name)


def merge_experts(folder: Path) -> None:
    for name, method_flags in {"linear": [], "dare-linear": ["--base", BASE]}.items():
        if not (folder / name).exists():
            train("merge", folder / "direct", folder / "pairwise", "-o", folder / name, *method_flags)


def print_agreement(folder: Path) -> None:
    tests = [
        inputs.load(str(folder / f"test-{kind}.jsonl"), choice=RubricChoice(RUBRIC)) for kind in ("grades", "pairs")
    ]
    print("| Model | Grading: Spearman | Comparing: accuracy |\n|---|---|---|")
    for name in ("base", "direct", "pairwise", "joint", "linear", "dare-linear"):
        judge = connect(Judge(BASE if name == "base" else folder / name, feedbacks=0, layout="response-last"))
        grades, pairs = (measure(judge, data, {"agreement"}, max_prompts=0, seed=0)["agreement"] for data in tests)
        spearman = grades["grades"]["label"]["readings"]["expected grade"]["Spearman"]
        accuracy = pairs["pairs"]["readings"]["comparing"]["without ties"]
        print(f"| {name} | {spearman} | {accuracy} |", flush=True)


def main(folder: Path, flags: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_training_data(folder)
    write_test_data(folder)
    train_experts(folder, flags)
    merge_experts(folder)
    print_agreement(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
