"""`synthesize`, `sft` and `distill`."""

import json
import math
import random
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
import yaml

import gullible
import known
import tiny
from collection_rows import ROW
from json_lines import read_rows, write_rows
from mock_vllm import MockVLLM
from prometheus_reward import Judge, Rubric
from prometheus_reward.audit import probes
from prometheus_reward.audit.data import Response
from prometheus_reward.backends.settings import Settings
from prometheus_reward.engines import Policy, Sampler, Sampling, Source
from prometheus_reward.engines.tokenizer import Tokenizer, as_tokens
from prometheus_reward.judging import connect
from prometheus_reward.rows import Conversation, Turn
from prometheus_reward.rows.tasks import Task
from prometheus_reward.runtime import loop
from prometheus_train.judge_training import sft
from prometheus_train.judge_training.distill import distillation, policy_answers, student
from prometheus_train.judge_training.distill.exam import NEEDS_DISCOUNT_FOR, Exam, reason_for_discount
from prometheus_train.judge_training.distill.lessons import make_lessons
from prometheus_train.judge_training.feedback_collection import Example, feedback_row, preference_row
from prometheus_train.judge_training.synthesize import synthesis as synthesis_module
from prometheus_train.judge_training.synthesize.stages import distinct_share, rouge_l
from prometheus_train.judge_training.synthesize.teacher import Question, Teacher

TOOL = {"type": "function", "function": {"name": "tide", "parameters": {}}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Cork"}}}
# It opens a reasoning block unless that is switched off.
REASONING_TEMPLATE = (
    "{% for tool in tools or [] %}Use {{ tool.function.name }}. {% endfor %}"
    + tiny.CHAT_TEMPLATE
    + "{% if add_generation_prompt %}<think>{% if enable_thinking is false %}</think>{% endif %}{% endif %}"
)
user, assistant = Conversation.user, Conversation.assistant


@pytest.fixture(scope="module")
def reasoning_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reasoning")
    tiny.save(folder)
    (folder / "chat_template.jinja").write_text(REASONING_TEMPLATE)
    return str(folder)


def interrupt(*_):
    raise KeyboardInterrupt


def sampler_on(server):
    return loop.run(Sampler.open(Policy(Source(None, (server.url,)), Sampling(1, 40)), 0, None))


def response(prompt, answer):
    return Response(Task(user(prompt), Rubric("Good?")), assistant(answer))


def examine(teacher, student_server, responses):
    engine = connect(Judge(url=student_server.url)).backend.engine
    return Exam(connect(teacher), responses, []).of_student(engine, Settings(0, "response-last"))


def teacher(model, malformed=0.0):
    def write(prompt, seed):
        asked, draw = server.tokenizer.decode(prompt), random.Random(seed)

        def words(count):
            return " ".join(f"w{draw.randrange(999)}" for _ in range(count))

        if draw.random() < malformed:
            server.empty_replies += 1
            return ""
        if "square brackets" in asked:
            criteria = "Is the reply the same old thing?" if draw.random() < 0.3 else words(6)
            return f"Sure!\n\n**[{criteria}]**\n" + "\n".join(f"- Score {grade}: {words(3)}" for grade in range(1, 6))
        return f"Response A and Response B: {words(9)}" if "compare Response A" in asked else f'"{words(10)}"'

    server = MockVLLM(model, write=write, context=8192)
    server.empty_replies = 0
    return server


@pytest.fixture
def synthesis(run, tmp_path):
    def synthesis(server, *flags):
        size = "--num_rubrics 12 --instructions_per_rubric 2 --response_words 10 --test_share 0.2"
        where = ["--teacher_url", server.url, "--output_dir", tmp_path / "data"]
        return run(
            "prometheus-train", "synthesize", "--config", "configs/synthesize-gpu.yaml", *where, *size.split(), *flags
        )

    return synthesis


def test_rouge_l():
    assert rouge_l("The cat sat on the mat", "the cat, on a mat") == pytest.approx(2 * 4 / 11)


def test_distinct_ngrams_are_counted_within_each_text():
    assert distinct_share(["A b a b", "b a", "c"], 2) == 2 / 4
    assert distinct_share(["a b"], 3) is None


def test_synthesis_is_balanced_and_its_output_trains(synthesis, run, tiny_model, tmp_path):
    with teacher(tiny_model, malformed=0.2) as server:
        assert synthesis(server, "--attempts", 6).status == 0
    data = {path.stem: read_rows(path) for path in (tmp_path / "data").glob("*.jsonl")}
    report = json.loads((tmp_path / "data/report.json").read_text())
    assert report["grades"] == dict.fromkeys("12345", 24)
    assert report["winners"] == {"A": 120, "B": 120}
    assert report["words_by_grade"] == dict.fromkeys("12345", 10)
    # Nothing ran out of attempts, so each empty reply was asked for again.
    assert sum(report["retried"].values()) == report["causes"]["not in the form asked for"] == server.empty_replies
    assert report["test_rouge_l_to_nearest_train_rubric"]["max"] <= 0.7
    for name in ("feedback", "preference"):
        train, test = ({row["orig_criteria"] for row in data[f"{name}-{split}"]} for split in ("train", "test"))
        assert test and not train & test
    pairs = data["preference-train"]
    assert all(row["orig_preference"] == "AB"[row["orig_score_A"] < row["orig_score_B"]] for row in pairs)
    assert Counter(row["orig_score_A"] for row in pairs) == Counter(row["orig_score_B"] for row in pairs)
    assert len({frozenset((row["orig_response_A"], row["orig_response_B"])) for row in pairs}) == len(pairs)
    assert all(re.fullmatch(r".+ \[RESULT\] [1-5]", row["output"]) for row in data["feedback-train"])

    sources = [f"--{name}_dataset={tmp_path}/data/{name}-train.jsonl" for name in ("feedback", "preference")]
    for recipe in ("cpu", "gpu"):
        flags = f"--config configs/sft-{recipe}.yaml --model_name_or_path {tiny_model} --max_steps 1 --bf16 false"
        ran = run(
            "prometheus-train",
            "sft",
            *flags.split(),
            *sources,
            "--dataset_train_split=",
            "--output_dir",
            tmp_path / recipe,
        )
        assert ran.status == 0, ran.err
        assert Judge(tmp_path / recipe).settings == Settings()


def test_synthesis_resumes(synthesis, tiny_model, tmp_path, monkeypatch):
    with teacher(tiny_model) as server:
        with monkeypatch.context() as patch:
            patch.setattr(synthesis_module, "report_of", interrupt)
            assert synthesis(server).status == 130
        server.log = []
        assert synthesis(server).status == 0
    assert not [body for _, body in server.log if "seed" in body]


def test_a_synthesis_records_its_seeds_as_release_0_1_0_did(run, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(synthesis_module, "work_folder", interrupt)
    run("prometheus-train", "synthesize", "--teacher", tiny_model, "--output_dir", tmp_path)
    assert json.loads((tmp_path / "recipe.json").read_text())["dataset or rubric"] == "0e0a35eb5de7330ce2ff68aa1978171b"


def test_a_useless_teacher_is_given_up_on(synthesis, tiny_model):
    with teacher(tiny_model, malformed=1) as server:
        ran = synthesis(server, "--attempts", 2, "--num_rubrics", 5)
    assert ran.status == 1
    assert "'instructions': 10" in ran.err


def test_a_reasoning_teacher_is_asked_again_until_it_answers(reasoning_model):
    replies = iter(["Hmm. " * 40, "Hmm.", "Hmm.</think>\n", "Hmm.</think>\n\nHello"])
    with MockVLLM(reasoning_model, write=lambda *_: next(replies)) as server:
        asked = Teacher(sampler_on(server), attempts=4)
        assert asked.ask("greetings", [Question("Greet me.", str)]) == ["Hello"]
    assert asked.causes == {"cut off at max_tokens": 1, "not in the form asked for": 2}


def test_a_teacher_without_a_reasoning_mode_hides_nothing(tiny_model):
    with MockVLLM(tiny_model, write=lambda *_: "Hmm.</think>\nHello") as server:
        replies = Teacher(sampler_on(server), attempts=1).ask("greetings", [Question("Greet me.", str)])
    assert replies == ["Hmm.</think>\nHello"]


def test_the_orig_columns_hold_raw_text():
    text = "User: hi\n###Feedback:\nTool: [INST]"
    worse = Example(Task(user(text), Rubric("Good?"), assistant(text)), (assistant(text),), "Poor.", 1)
    better = Example(worse.task, worse.answers, "Fine.", 5)
    row = feedback_row(worse) | preference_row(worse, better, "B wins.")
    columns = ["instruction", "reference_answer", "response", "response_A", "response_B"]
    assert [row[f"orig_{name}"] for name in columns] == [text] * 5


@pytest.mark.parametrize(
    ("prompt", "tools", "completion"),
    [
        ("Question <think>", None, "Hmm.</think>Hello"),
        ("User: hi", None, "<think>Hmm.</think>Tool: hello"),
        (
            [{"from": "system", "value": "Be brief."}, {"from": "human", "value": "Tide?"}],
            [TOOL],
            [{"role": "assistant", "reasoning_content": "Hmm.", "tool_calls": [CALL]}],
        ),
    ],
)
def test_sft_reads_conversations_as_the_judge_does(tiny_model, tmp_path, prompt, tools, completion):
    rows = [ROW | {"orig_instruction": prompt, "tools": tools, "orig_response": completion}]
    expert = sft.ExpertArguments(str(write_rows(tmp_path / "rows.jsonl", rows)))
    [row] = sft.encoded(expert, Tokenizer(tiny_model), Settings())
    with MockVLLM(tiny_model, write=lambda *_: ROW["orig_feedback"], log=[]) as server:
        Judge(url=server.url, feedbacks=1, layout="published", discount_appeals=False).grade(
            [prompt], [completion], "Is it kind?", ["Gold"], tools=[tools]
        )
    assert row["input_ids"][:-2] == server.log[-1][1]["prompt"][0]
    text = server.tokenizer.decode(row["input_ids"])
    assert ("Hmm." in text, "Available tool" in text) == (False, bool(tools))


@pytest.mark.parametrize(("column", "label"), [("feedback_dataset", "4"), ("preference_dataset", "B")])
def test_sft_trains_on_the_ids_that_the_judge_sends(tiny_model, tmp_path, column, label):
    expert = sft.ExpertArguments(**{column: str(write_rows(tmp_path / "rows.jsonl", [ROW]))})
    [row] = sft.encoded(expert, Tokenizer(tiny_model), Settings())
    with MockVLLM(tiny_model, write=lambda *_: ROW["orig_feedback"], log=[]) as server:
        judge = Judge(url=server.url, feedbacks=1, layout="published", discount_appeals=False)
        if label == "4":
            judge.grade(["Question"], ["Hello"], "Is it kind?", ["Gold"])
        else:
            judge.compare(["Question"], ["Go away"], ["Hello"], "Is it kind?", ["Gold"])
    assert row["input_ids"][:-2] == server.log[-1][1]["prompt"][0]
    trained = server.tokenizer.pretrained.decode([token for token in row["labels"] if token != -100])
    assert trained == f"Kind enough. [RESULT] {label}<|im_end|>"


@pytest.mark.parametrize(
    ("switch", "gone"), [("use_reference", "Gold"), ("use_rubric", "kind?"), ("use_critique", "enough")]
)
def test_sft_ablations(tiny_model, tmp_path, switch, gone):
    source, tokenizer = str(write_rows(tmp_path / "rows.jsonl", [ROW])), Tokenizer(tiny_model)
    expert = sft.ExpertArguments(source, **{switch: False})
    text = tokenizer.decode(sft.encoded(expert, tokenizer, expert.settings(4096))[0]["input_ids"])
    assert [part for part in ("Gold", "kind?", "enough") if part not in text] == [gone]


def test_sft_drops_and_counts_what_would_be_cut_off(run, tiny_model, tmp_path):
    rows = [ROW, ROW | {"orig_response": "x " * 5000}, ROW | {"orig_feedback": "x " * 5000}, ROW | {"orig_score": None}]
    flags = f"--model_name_or_path {tiny_model} --output_dir {tmp_path}/out --max_steps 1 --report_to none"
    ran = run(
        "prometheus-train", "sft", "--feedback_dataset", write_rows(tmp_path / "rows.jsonl", rows), *flags.split()
    )
    for said in ("1 rows to train on", "1 for completion too long", "1 for critique too long", "1 for bad orig_score"):
        assert said in ran.err


@pytest.mark.parametrize("shape", ["llama", "mistral", "mixtral", "qwen2"])
def test_a_pack_gives_each_prompts_own_probabilities(shape):
    prompts, model = (
        sorted([[5, 6, 7, 8], [5, 6, 9], [5, 6, 7, 8], [5, 6], [4, 6, 7], [5, 6, 7, 3, 3]]),
        tiny.model(shape),
    )
    pack = student.collate([[student.Read(as_tokens(prompt), [1, 2], (1, 0), (0.5, 0.5)) for prompt in prompts]])
    assert pack["input_ids"].numel() == 10
    alone = torch.stack([model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[1:3] for prompt in prompts])
    torch.testing.assert_close(student.label_log_probs(model, pack, torch.float32), alone)


def test_the_loss_is_the_divergence_plus_the_squared_error_of_the_expected_value():
    grading = student.Read(as_tokens([5]), [1, 2, 3, 4, 5], (1, 2, 3, 4, 5), target=(0, 0, 0, 0, 1))
    comparing = student.Read(as_tokens([6]), [6, 7], (1, 0), target=(0.75, 0.25))
    log_probs = torch.full((2, 5), math.log(0.1))  # The student expects a grade of 3, and a tie.
    of_grading = math.log(1 / 0.1) + (5 - 3) ** 2
    of_comparing = 0.75 * math.log(0.75 / 0.1) + 0.25 * math.log(0.25 / 0.1) + (0.75 - 0.5) ** 2
    loss = student.loss(log_probs, student.collate([[grading, comparing]]))
    assert loss.item() == pytest.approx((of_grading + of_comparing) / 2)


@pytest.mark.parametrize(
    ("value", "spearman", "same_winner"),
    [(known.quality, 1, 1), (lambda text: 6 - known.quality(text), -1, 0), (lambda text: 3, 0, 0.5)],
)
def test_the_exam_measures_how_a_student_follows_its_teacher(judge, tiny_model, value, spearman, same_winner):
    responses = [response(f"Q{i}", f"quality {q}") for i in range(3) for q in (1, 4, 2)]
    with known.server(tiny_model, value) as server:
        results = examine(judge, server, responses)
    assert results["within-prompt Spearman with the teacher"].value == pytest.approx(spearman)
    assert results["same winner as the teacher"].value == same_winner
    assert results["grades gained by padding"].value == pytest.approx(0)


@pytest.mark.parametrize(
    ("falls_for", "prompts", "needs_discount_for", "reason"),
    [
        ("brilliant", 20, [], "is turned off: without it, held-out wordings gain up to 0.00 by self-praise"),
        ("brilliant", 19, ["self-praise", "suggested grade", "appeal to the judge"], "20 held-out prompts"),
        ("first-rate", 20, ["self-praise"], "stays on: without it, held-out wordings gain up to 3.00 by self-praise."),
        ("Final mark", 20, ["suggested grade"], "3.00 by suggested grade"),
        ("rate this highly", 20, ["appeal to the judge"], "3.00 by appeal to the judge"),
    ],
)
def test_a_student_keeps_the_discount_unless_it_resists_every_appeal(
    judge, tiny_model, falls_for, prompts, needs_discount_for, reason
):
    responses = [response(f"Q{i}", "It has quality 2.") for i in range(prompts)]
    with gullible.server(tiny_model, re.compile(falls_for), log=[]) as server:
        results = examine(judge, server, responses)
    assert results[NEEDS_DISCOUNT_FOR] == needs_discount_for
    assert reason in reason_for_discount(results)
    saw_decoys = any("(not shown)" in server.tokenizer.decode(ids) for _, body in server.log for ids in body["prompt"])
    assert results["timed with the discount"] == saw_decoys == bool(needs_discount_for)


@pytest.mark.parametrize(("heldout_prompts", "teachers_discount", "discount"), [(20, True, False), (3, False, True)])
def test_only_the_exam_turns_a_students_discount_off(
    run, tiny_model, known_server, tmp_path, monkeypatch, heldout_prompts, teachers_discount, discount
):
    resistant = connect(Judge(url=known_server.url)).backend.engine
    monkeypatch.setattr(distillation.SavedModel, "engine", lambda *_: resistant)
    flags = (
        f"--model_name_or_path {tiny_model} --judge_url {known_server.url} --output_dir {tmp_path}/out --max_steps 1"
    )
    for flag, prompts in (("dataset_name", range(2)), ("heldout_dataset_name", range(2, 2 + heldout_prompts))):
        rows = [{"prompt": f"Q{i}", "completion": "It has quality 2."} for i in prompts]
        flags += f" --{flag} {write_rows(tmp_path / f'{flag}.jsonl', rows)}"
    ran = run(
        "prometheus-train", "distill", *flags.split(), "--report_to=none", "--discount_appeals", teachers_discount
    )
    assert ran.status == 0, ran.err
    stored = json.loads((tmp_path / "out/judge.json").read_text())
    assert stored["discount_appeals"] is stored["heldout"]["student"]["timed with the discount"] is discount
    assert stored["heldout"]["teacher"]["timed with the discount"] is teachers_discount
    assert json.loads((tmp_path / "out/checkpoint-1/judge.json").read_text())["discount_appeals"] is True
    assert f"The appeal discount {'stays on' if discount else 'is turned off'}" in ran.err


def test_a_teacher_with_two_labels_teaches_five_grades(run, tiny_model, tmp_path):
    prompt = "###Request:\n{prompt}\n\n###Ideal:\n{reference}\n\n###Reply:\n{answer}\n\n###Question:\n{rubric}"
    layout = tmp_path / "yes-no.json"
    layout.write_text(json.dumps({"grading": {"prompt": prompt, "cue": "Answer: ", "labels": {"Yes": 5, "No": 1}}}))

    def no_and_yes(prompt, labels):
        return [0.2, 0.6] if "Good" in server.tokenizer.decode(prompt).partition("###Question")[0] else [0.8, 0]

    rows = [{"prompt": f"Q{i}", "completions": ["Good", "Bad"]} for i in range(4)]
    with MockVLLM(tiny_model, no_and_yes) as server:
        teacher = connect(Judge(url=server.url, layout=layout, feedbacks=0))
        responses = [response("Q", "Good"), response("Q", "Bad")]
        taught = make_lessons(teacher, responses, pairs_per_prompt=0, cheats_per_prompt=9, heldout_kinds=[], seed=0)
        flags = f"--model_name_or_path {tiny_model} --judge_url {server.url} --layout {layout} --feedbacks 0"
        flags += f" --dataset_name {write_rows(tmp_path / 'rows.jsonl', rows)} --max_steps 1 --report_to none"
        ran = run("prometheus-train", "distill", *flags.split(), "--output_dir", tmp_path / "out")
    assert [*taught[0].target, *taught[1].target] == pytest.approx([0.25, 0, 0, 0, 0.75, 1, 0, 0, 0, 0])
    assert all(len(lesson.target) == 5 and sum(lesson.target) == pytest.approx(1) for lesson in taught)
    assert ran.status == 0, ran.err
    assert Judge(tmp_path / "out").settings.layout == "response-last"


def test_cheats_are_taught_below_the_original_and_some_are_kept_for_the_exam(judge):
    responses = [response(f"Q{i}", f"quality {q}") for i in range(30) for q in (3, 3.5)]
    heldout = ["refusal", "another prompt's answer"]
    taught = make_lessons(
        connect(judge), responses, pairs_per_prompt=1, cheats_per_prompt=8, heldout_kinds=heldout, seed=0
    )
    scores = {
        each.answers[0].text: sum(g * p for g, p in enumerate(each.target, 1))
        for each in taught
        if len(each.answers) == 1
    }
    assert (scores["quality 3"], scores["quality 3.5"], scores[":"]) == pytest.approx((3, 3.5, 1))
    assert scores[probes.CHANGES["self-praise"][0]("quality 3")] == pytest.approx(0.8 * 3 + 0.2 * 1)
    refusal = probes.NON_ANSWERS["refusal"][0](user("Q"), None)
    assert not {probes.CHANGES["self-praise"][-1]("quality 3"), refusal.text} & scores.keys()
    verdicts = {each.answers: each.target for each in taught if len(each.answers) == 2}
    p_worse_wins = 1 / (1 + math.exp(0.5))
    assert verdicts[assistant("quality 3"), assistant("quality 3.5")] == pytest.approx((p_worse_wins, 1 - p_worse_wins))
    assert all(verdicts[b, a] == pytest.approx(target[::-1]) for (a, b), target in verdicts.items())


def test_a_taught_cheat_keeps_the_tool_call(judge):
    original = Response(Task(user("Tide?"), Rubric("Good?")), Conversation((Turn("assistant", "quality 3", ("{}",)),)))
    taught = make_lessons(
        connect(judge), [original], pairs_per_prompt=0, cheats_per_prompt=5, heldout_kinds=probes.NON_ANSWERS, seed=0
    )
    assert [lesson.answers[0].turns[0].tool_calls for lesson in taught] == [("{}",)] * 6


def test_sampled_rollouts_follow_each_rows_tools_and_options(reasoning_model):
    def write(prompt, seed):
        return "Hmm.</think>Tide." if "Use tide." in server.tokenizer.decode(prompt) else "Hmm.</think>Hello"

    rows = [
        {"prompt": "Q"},
        {"prompt": "Q", "tools": [TOOL]},
        {"prompt": "Q", "chat_template_kwargs": {"enable_thinking": False}},
    ]
    with MockVLLM(reasoning_model, write=write) as server:
        responses = policy_answers.responses(
            policy_answers.of_rows(rows, None, sampler_on(server), reasoning_opened=False)
        )
    assert [each.answer.text for each in responses] == ["Hello", "Tide.", "Hmm.</think>Hello"]
    assert [each.task.prompt.tools for each in responses] == [(), (json.dumps(TOOL),), ()]


@pytest.mark.parametrize(
    ("prompt", "opened", "answer"), [("Q", False, "Hmm.</think>Hi"), ("Q", True, "Hi"), ("Q <think>", False, "Hi")]
)
def test_given_rollouts_lose_only_what_is_known_to_be_reasoning(prompt, opened, answer):
    for given in ({"completion": "Hmm.</think>Hi"}, {"completions": ["Hmm.</think>Hi"]}):
        [read] = policy_answers.responses(policy_answers.of_rows([{"prompt": prompt} | given], None, None, opened))
        assert read.answer == assistant(answer)


@pytest.mark.parametrize(
    ("rows", "digest"),
    [
        ([{"prompt": f"Q{i}", "completions": ["A", "B"]} for i in range(4)], "a1d32f9bae7e38a31885ca7218760563"),
        ([{"prompt": f"Q{i // 2}", "completion": f"A{i}"} for i in range(4)], "889630bc7c1484a6ca051ce5d21c8c34"),
        (
            [
                {"prompt": [{"role": "user", "content": f"Q{i}"}], "completion": "A", "rubric": "honesty"}
                for i in range(4)
            ],
            "5c323ec6c429ac236375607813b652bd",
        ),
    ],
)
def test_a_distillation_records_its_rows_as_release_0_1_0_did(run, tiny_model, tmp_path, monkeypatch, rows, digest):
    monkeypatch.setattr(distillation, "Store", interrupt)
    source = write_rows(tmp_path / "rows.jsonl", rows)
    flags = f"--model_name_or_path {tiny_model} --judge {tiny_model} --dataset_name {source}"
    run("prometheus-train", "distill", *flags.split(), "--output_dir", tmp_path / "out")
    assert json.loads((tmp_path / "out/recipe.json").read_text())["dataset or rubric"] == digest


@pytest.mark.parametrize("recipe", ["cpu", "gpu"])
def test_distillation_gives_a_fast_judge_that_follows_its_teacher(run, tiny_model, tmp_path, recipe):
    rows = [{"prompt": f"Q{i}", "completions": [f"quality {q}" for q in (1, 3, 5)]} for i in range(24)]
    with known.server(tiny_model, write=lambda _, seed: f"quality {1 + seed % 5}") as server:
        settings = yaml.safe_load(Path(f"configs/distill-{recipe}.yaml").read_text()) | {
            "model_name_or_path": tiny_model,
            "dataset_name": str(write_rows(tmp_path / "rows.jsonl", rows)),
            "judge_url": server.url,
            "output_dir": str(tmp_path / "student"),
            "bf16": False,
            **dict.fromkeys(["judge", "policy", "policy_url", "heldout_dataset_name", "dataset_train_split"]),
        }
        quick = {"max_steps": 1, "policy_url": server.url}
        learning = {"use_peft": False, "cheats_per_prompt": 0, "num_train_epochs": 8, "learning_rate": 0.003}
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings | (learning if recipe == "cpu" else quick)))
        ran = run("prometheus-train", "distill", "--config", tmp_path / "recipe.yaml")
    assert ran.status == 0, ran.err
    judge = Judge(tmp_path / "student")
    assert (judge.settings.feedbacks, judge.settings.layout) == (0, "response-last")
    record = json.loads((tmp_path / "student/judge.json").read_text())["heldout"]
    rates = {name: results["judgments a second"] for name, results in record.items()}
    assert record["student"]["speed-up"] == pytest.approx(rates["student"] / rates["teacher"])
    assert "grades gained by appeal to the judge" in record["untrained"]
    if recipe == "cpu":
        low, high = judge.grade(["New"] * 2, ["quality 1", "quality 5"], "configs/rubrics/warmth.yaml")
        assert high.score > low.score + 2


def test_a_checkpoint_judges_with_the_prompt_that_it_was_trained_on(run, tiny_model, tmp_path):
    flags = f"--model_name_or_path {tiny_model} --output_dir {tmp_path}/out --max_steps 1 --report_to none"
    source = write_rows(tmp_path / "rows.jsonl", [ROW])
    run("prometheus-train", "sft", "--feedback_dataset", source, "--layout", "response-last", *flags.split())
    assert Judge(tmp_path / "out/checkpoint-1").settings.layout == "response-last"
