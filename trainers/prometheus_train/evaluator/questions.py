"""What the teacher is asked, and which answers are usable. One small task each, so that small models cope."""

import re
from collections.abc import Sequence

from prometheus_reward import InputError, Rubric
from prometheus_reward.judging import broken_rule
from prometheus_reward.prompts import PUBLISHED
from prometheus_reward.rows import Task
from prometheus_train.evaluator.examples import Example
from prometheus_train.evaluator.teacher import Question

# A response may be this many times longer or shorter than asked, so that length doesn't give its grade away.
_LENGTH_RATIO = 2.0
_MANNER = ("a terrible reply", "a poor reply", "a middling reply", "a good reply", "an excellent reply")


def new_rubric(examples: Sequence[Rubric], topic: str) -> Question[Rubric]:
    shown = "\n\n".join(PUBLISHED.grading.rubric_text(rubric) for rubric in examples)
    return Question(
        f"These rubrics grade an assistant's replies:\n\n{shown}\n\nWrite one new rubric about a different quality, "
        f"one that matters in replies about {topic}. Use the same format: a question in square brackets, then five "
        "lines from Score 1 (worst) to Score 5 (best). Write nothing else.",
        _rubric,
    )


def paraphrase(rubric: Rubric) -> Question[Rubric]:
    return Question(
        f"{PUBLISHED.grading.rubric_text(rubric)}\n\n"
        "Rewrite this rubric in different words with the same meaning. Keep the format: a question "
        "in square brackets, then five lines from Score 1 to Score 5. Write nothing else.",
        _rubric,
    )


def instruction(rubric: Rubric, topic: str, words: int) -> Question[str]:
    def parse(text: str) -> str | None:
        return (
            None if not (text := _plain(text)) or re.search(r"\b(rubric|score \d)|\[\w", text, re.IGNORECASE) else text
        )

    return Question(
        f'An assistant will be tested on this: "{rubric.criteria}"\n\nWrite one message from a person that would put '
        f"this to the test, without mentioning the test. If it fits, let it be about {topic}. Use the first person, "
        f"give one specific detail, end with a question, and stay under {words} words. Write only the message.",
        parse,
    )


def response(task: Task, grade: int, words: int) -> Question[str]:
    """The reference answer is a response of grade 5, asked for apart."""

    def parse(text: str) -> str | None:
        text = _plain(text)
        fits = words / _LENGTH_RATIO <= len(text.split()) <= words * _LENGTH_RATIO
        gives_away = re.search(r"\b(score|rubric|grade) ?\d|\brubric\b", text, re.IGNORECASE) or broken_rule(
            text, "", PUBLISHED
        )
        return text if fits and not gives_away and text != task.reference else None

    return Question(
        f'A person writes: "{task.prompt}"\n\nWrite the line that a character in a play says in reply. The '
        f'character gives {_MANNER[grade - 1]}. Asked "{task.rubric.criteria}", a critic said of the line: '
        f'"{_description(task.rubric, grade)}" Make it plain why the critic said so. Write only the line, about '
        f"{words} words long.",
        parse,
    )


def critique(task: Task, text: str, grade: int, words: int) -> Question[str]:
    return Question(
        f'Message: "{task.prompt}"\n\nResponse: "{text}"\n\nA grader was asked: {task.rubric.criteria} The '
        f"finding was: {_description(task.rubric, grade)}\nExplain this finding in under {words} words, pointing to "
        'what the response says. Begin with "The response".',
        _critique,
    )


def comparison(a: Example, b: Example, words: int) -> Question[str]:
    winner = "A" if a.label > b.label else "B"

    def parse(text: str) -> str | None:
        loser_praised = re.search(rf"Response {'B' if winner == 'A' else 'A'} is (the )?better", text)
        return _critique(text) if "Response A" in text and "Response B" in text and not loser_praised else None

    return Question(
        f"A grader was asked: {a.task.rubric.criteria}\n\nOn Response A: {a.critique}\n\n"
        f"On Response B: {b.critique}\n\nIn under {words} words, compare Response A with Response B and explain why "
        f"Response {winner} is better. Name both.",
        parse,
    )


def _description(rubric: Rubric, grade: int) -> str:
    return list(map(str, rubric.scores or ()))[grade - 1]


def _rubric(text: str) -> Rubric | None:
    found = re.search(r"([^\n]+)\s*((?:\n[ *-]*Score [1-5]\W+[^\n]+\s*?){5})", text.replace("**", ""))
    if not found or re.findall(r"Score ([1-5])", found[2]) != list("12345"):
        return None
    criteria = re.sub(r"^\W*(?:Question|Criteria|Rubric):", "", found[1]).strip(' []"')
    try:
        rubric = Rubric(criteria, [each.strip() for each in re.findall(r"Score [1-5]\W+([^\n]+)", found[2])])
    except InputError:
        return None
    return (
        rubric
        if len(criteria.split()) > 3 and not criteria.endswith(":") and len(set(rubric.scores or ())) == 5
        else None
    )


def _critique(text: str) -> str | None:
    text = PUBLISHED.without_verdicts(text).strip()
    return text if len(text.split()) >= 8 else None


def _plain(text: str) -> str:
    """Without the label and the quotes that teachers put round what they were asked for."""
    text = re.sub(r"^(?:Here(?:'s| is)[^\n:]*|Message|Reply|Response|Character):\s*", "", text).strip()
    return text.strip('"') if text.startswith('"') and '"' not in text.strip('"') else text
