"""The plain layout, layout files, and the judge's chat template."""

import copy
import datetime
import json
import re
import shutil

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import chat_template_utils

import policies
from json_lines import write_rows
from mock_vllm import MockVLLM
from paths import ROOT
from prometheus_reward import InputError, Judge, Rubric
from prometheus_reward.backends import Settings, encoder_for, model_defaults, write_defaults
from prometheus_reward.backends.encoding import as_chat
from prometheus_reward.engines import Tokenizer
from prometheus_reward.prompts import LAYOUTS, Case, Renderer, load_layout
from prometheus_reward.rows import Conversation
from real_tokenizers import ids, mistral, ordinary_text, qwen_like, smol, task_of  # noqa: F401

EXAMPLE = str(ROOT / "configs/layouts/tagged.yaml")
RUBRIC = Rubric("Is it {right}?", ["Worst", "Bad", "Fair", "Good", "Best"])
YES_OR_NO = {
    "prompt": "Task: {prompt}\n\nGold: {reference}\n\nReply: {answer}\n\nQuestion: {rubric}\n\nSay {yes} or no.",
    "cue": "Verdict: ",
    "labels": {"Yes": 5, "No": 1},
}


def layout_file(folder, name="own.yaml", **changes):
    path = folder / name
    content = {"grading": YES_OR_NO | changes}
    path.write_text(
        json.dumps(content, indent="\t") if name.endswith("json") else yaml.safe_dump(content), encoding="utf-8-sig"
    )
    return path


@pytest.mark.parametrize("answers", [["One"], ["One", "Two"]])
def test_plain_has_the_conversation_first_and_the_rubric_last(smol, answers):
    text = smol.decode(ids(smol, task_of("Question", RUBRIC, "Gold"), *answers, layout="plain"))
    places = [text.index(part) for part in ("Question", "Gold", *answers, "Is it {right}?")]
    assert places == sorted(places)
    assert ("5 = Best" in text) == (len(answers) == 1)
    assert "reference" not in smol.decode(ids(smol, task_of("Question", RUBRIC), *answers, layout="plain"))


@given(ordinary_text, ordinary_text, st.sampled_from(["plain", EXAMPLE]))
def test_sections_encode_as_the_whole_text_does(smol, mistral, qwen_like, prompt, answer, layout):
    task = task_of(prompt, RUBRIC)
    messages = Renderer(load_layout(layout), "grading").messages(Case(task, (Conversation.assistant(answer),)))
    qwen_like.pretrained.chat_template = smol.chat_template()
    for tokenizer in (smol, mistral, qwen_like):
        whole = as_chat(tokenizer, messages)
        assert ids(tokenizer, task, answer, layout=layout) == tokenizer.encode_opening(whole).tolist()


@pytest.mark.parametrize(
    ("layout", "kind", "ending"),
    [("plain", "grading", "Grade: 5"), ("plain", "comparing", "Winner: Response B"), (EXAMPLE, "grading", "<score>5")],
)
def test_the_read_is_where_the_label_would_stand(smol, mistral, layout, kind, ending):
    for tokenizer in (smol, mistral):
        template = encoder_for(Settings(layout=layout), tokenizer, kind)
        tokens = [*template.up_to_label(tokenizer.encode("Hi"), "Fine.").tolist(), template.label_ids[-1]]
        assert tokenizer.decode(tokens).endswith(f"Fine.\n{ending}")


@pytest.mark.parametrize("name", ["plain", EXAMPLE, "yes or no"])
def test_text_cant_fake_a_layouts_structure(tmp_path, name):
    layout = load_layout(str(layout_file(tmp_path)) if name == "yes or no" else name)
    format_ = layout.grading
    markers = [line.strip() for each in format_.sections for line in (each.before + "\n" + each.after).splitlines()]
    for marker in [*filter(None, markers), format_.cue + format_.labels[-1], "[/INST]"]:
        once = layout.escape(f"Text\n{marker}")
        assert marker not in once
        assert len({marker, once, layout.escape(once), layout.escape(layout.escape(once))}) == 4
    prose = "My task: reply. ## Title\n### Response:\n`a[0] | b > c` Grade: fine"
    assert layout.escape(prose) == prose


@pytest.mark.parametrize("name", ["own.yaml", "OWN.YML", "own.json"])
def test_a_judge_is_asked_and_read_as_its_file_says(tiny_model, tmp_path, name):
    with MockVLLM(tiny_model, lambda prompt, labels: [0.2, 0.6], log=[]) as server:
        judge = Judge(url=server.url, layout=layout_file(tmp_path, name), feedbacks=0, discount_appeals=False)
        [grade] = judge.grade(["Add."], ["Two."], "Is it right?")
        [(_, request)] = server.log
        [verdict] = judge.compare(["Add."], ["Two."], ["Three."])
    assert (grade.probs, grade.score) == (pytest.approx((0.25, 0.75)), pytest.approx(4))
    assert server.tokenizer.decode(request["prompt"][0]) == (
        "user\nTask: Add.\n\nReply: Two.\n\nQuestion: Is it right?\n\nSay {yes} or no.\nassistant\nVerdict: "
    )
    assert [server.tokenizer.decode([label]) for label in request["logprob_token_ids"]] == ["N", "Y"]
    assert verdict.p_a == 0.5


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"prompt": "Task: {prompt}"}, "{answer} once"),
        ({"prompt": "A: {prompt} {answer}\n\nB: {reference}\n\nC: {rubric}"}, "a paragraph of its own"),
        ({"labels": {"Yes": 10, "No": 0}}, "worth 1"),
        ({"labels": ["Yes", "No"]}, "map each label"),
        ({"labels": {"Yes": "top", "No": 1}}, "top"),
        ({"cue": ["RESULT"]}, "in quotes"),
        ({"rubric": "Judge."}, "{criteria}"),
        ({"queue": "x"}, "'queue'"),
    ],
)
def test_a_bad_layout_file_is_refused_at_once(tmp_path, changes, cause):
    with pytest.raises(InputError, match=f"own.yaml.*{re.escape(cause)}"):
        Judge(layout=layout_file(tmp_path, **changes))


def test_a_layout_file_is_parsed_once_until_it_is_edited(tmp_path):
    path = str(layout_file(tmp_path))
    assert load_layout(path) is load_layout(path)
    assert load_layout(str(layout_file(tmp_path, cue="Ruling:"))).grading.cue == "Ruling:"


def test_json_may_escape_an_emoji(tmp_path):
    path = layout_file(tmp_path, "own.json", system="Be fair \U0001f600")
    assert load_layout(str(path)).grading.system_message == "Be fair \U0001f600"


def test_a_prompt_that_ends_with_the_rubric_keeps_its_paragraphs_apart_in_a_decoy(tmp_path):
    prompt = YES_OR_NO["prompt"].removesuffix("\n\nSay {yes} or no.")
    format_ = load_layout(str(layout_file(tmp_path, prompt=prompt))).grading.with_answers_last()
    assert [section.around("X") for section in format_.sections[:2]] == ["Question: X\n\n", "Task: X\n\n"]


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("plain", "Grade: 4 (Mostly)"),
        ("plain", "**Grade: 4.5/5**"),
        ("plain", "Grade: 4 = Mostly."),
        ("plain", "Winner: Response A."),
        (EXAMPLE, "<score>4</score>"),
    ],
)
def test_nothing_of_a_verdict_is_left_to_copy(name, verdict):
    assert load_layout(name).without_verdicts(f"Fine.\n\n{verdict}") == "Fine."


def test_sft_counts_the_grades_that_a_layout_has_no_label_for(tiny_model, tmp_path, run):
    row = {"orig_instruction": "Q", "orig_criteria": "Is it kind?", "orig_response": "A", "orig_feedback": "So."}
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"orig_score": grade} for grade in (1, 4, 5)])
    flags = ["--model_name_or_path", tiny_model, "--output_dir", tmp_path / "out", "--max_steps", 1]
    ran = run("prometheus-train", "sft", "--feedback_dataset", rows, "--layout", layout_file(tmp_path), *flags)
    assert ran.status == 0 and "1 for no label in the layout" in ran.err
    assert load_layout(model_defaults(str(tmp_path / "out"))["layout"]).grading.labels == ("No", "Yes")


def test_a_layout_file_travels_with_its_model(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "judge")
    write_defaults(folder, Settings(layout=EXAMPLE))
    moved = folder.rename(tmp_path / "moved")
    assert load_layout(Judge(moved).settings.layout) == load_layout(EXAMPLE)

    (moved / "judge.json").write_text(json.dumps({"layout": EXAMPLE}))
    with pytest.raises(InputError, match="own folder"):
        model_defaults(str(moved))


@pytest.fixture(scope="module")
def with_template(tiny_model):
    base = Tokenizer(tiny_model)

    def with_template(name):
        tokenizer = copy.copy(base)
        tokenizer.pretrained.chat_template, tokenizer.pretrained.bos_token = policies.TEMPLATES[name], "<|im_start|>"
        return tokenizer

    return with_template


def read_place(tokenizer):
    """The judge's prompt from the end of our own words."""
    template = encoder_for(Settings(feedbacks=0, layout="plain"), tokenizer, "grading")
    [prompt] = template.prompts([Case(task_of("Q", RUBRIC), (Conversation.assistant("A"),))])
    text = tokenizer.pretrained.decode(template.up_to_label(prompt.tokens).tolist())
    return text.partition(LAYOUTS["plain"].grading.closing)[2]


@pytest.mark.parametrize("name", policies.TEMPLATES)
def test_every_template_is_read_outside_reasoning_and_alike_on_any_day(with_template, monkeypatch, name):
    tokenizer = with_template(name)
    after = read_place(tokenizer)
    assert after.endswith("Grade: ")
    for opener, closer in [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")]:
        assert after.rfind(opener) <= after.rfind(closer)

    class Later(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2031, 7, 19)

    today = as_chat(tokenizer, [{"role": "user", "content": "Hello"}])
    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    assert as_chat(tokenizer, [{"role": "user", "content": "Hello"}]) == today
    assert "%" not in today


@pytest.mark.parametrize(
    ("name", "before_cue"),
    [
        ("smollm3", "assistant\n<think>\n\n</think>\n"),
        ("qwen3", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_thinking_2507", "assistant\n<think>\n\n</think>\n\n"),
        ("glm5_3", "<think></think>"),
        ("gptoss", "<|start|>assistant<|channel|>final<|message|>"),
        ("muse_spark", "<|start|>assistant to=user<|message|>"),
        ("inkling", "<|message_model|><|content_text|>"),
        ("qwen2_5", "<|im_start|>assistant\n"),
        ("mistral", "[/INST]"),
    ],
)
def test_the_read_is_where_an_answer_belongs(with_template, name, before_cue):
    assert read_place(with_template(name)).endswith(f"{before_cue}Grade: ")


def test_a_template_that_ignores_roles_gets_no_second_turn(tiny_model):
    tokenizer = Tokenizer(tiny_model, "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}")
    assert as_chat(tokenizer, [{"role": "user", "content": "Hi"}]) == "[INST] Hi [/INST]"


def test_a_judge_that_reasons_unasked_is_not_read_inside_its_block():
    assert LAYOUTS["plain"].without_verdicts("<think>Hm. It is fine.\n\n**Grade:** 4") == "Hm. It is fine."
