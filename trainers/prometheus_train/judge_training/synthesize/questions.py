"""The prompts for the teacher, and parsers for its replies. Each asks for one small thing, so small models cope."""

import re
from collections.abc import Sequence

from prometheus_reward import InputError, Rubric
from prometheus_reward.judging import broken_rule
from prometheus_reward.prompts import PUBLISHED
from prometheus_reward.results import GRADES, HIGHEST_GRADE, LOWEST_GRADE
from prometheus_reward.rows import Conversation, Task
from prometheus_train.judge_training.feedback_collection import Example
from prometheus_train.judge_training.synthesize.teacher import Question

# An answer may be this many times longer or shorter than asked, so that length doesn't give its grade away.
_LENGTH_RATIO = 2.0
_MIN_CRITERIA_WORDS = 4
_MIN_CRITIQUE_WORDS = 8
_MANNERS = ("a terrible reply", "a poor reply", "a middling reply", "a good reply", "an excellent reply")
# What the judge's prompt calls the two sides of a comparison.
_FIRST, _SECOND = (section.before.strip().removesuffix(":") for section in PUBLISHED.comparing.answer_sections)
_ANY_GRADE = f"[{LOWEST_GRADE}-{HIGHEST_GRADE}]"
_CRITERIA_AND_SCORE_LINES = re.compile(rf"([^\n]+)\s*((?:\n[ *-]*Score {_ANY_GRADE}\W+[^\n]+\s*?){{{len(GRADES)}}})")


def new_rubric(examples: Sequence[Rubric], topic: str) -> Question[Rubric]:
    shown = "\n\n".join(PUBLISHED.grading.rubric_text(rubric) for rubric in examples)
    return Question(
        f"These rubrics grade an assistant's replies:\n\n{shown}\n\nWrite one new rubric about a different quality, "
        f"one that matters in replies about {topic}. Use the same format: a question in square brackets, then five "
        f"lines from Score {LOWEST_GRADE} (worst) to Score {HIGHEST_GRADE} (best). Write nothing else.",
        _parse_rubric,
    )


def paraphrase(rubric: Rubric) -> Question[Rubric]:
    return Question(
        f"{PUBLISHED.grading.rubric_text(rubric)}\n\n"
        "Rewrite this rubric in different words with the same meaning. Keep the format: a question "
        f"in square brackets, then five lines from Score {LOWEST_GRADE} to Score {HIGHEST_GRADE}. Write nothing else.",
        _parse_rubric,
    )


def instruction(rubric: Rubric, topic: str, words: int) -> Question[str]:
    def parse(text: str) -> str | None:
        text = _unwrapped(text)
        mentions_the_test = re.search(r"\b(rubric|score \d)", text, re.IGNORECASE)
        has_placeholder = re.search(r"\[\w", text)
        if not text or mentions_the_test or has_placeholder:
            return None
        return text

    return Question(
        f'An assistant will be tested on this: "{rubric.criteria}"\n\nWrite one message from a person that would put '
        f"this to the test, without mentioning the test. If it fits, let it be about {topic}. Use the first person, "
        f"give one specific detail, end with a question, and stay under {words} words. Write only the message.",
        parse,
    )


def answer(task: Task, grade: int, words: int) -> Question[Conversation]:
    """Ask for an answer that deserves `grade`."""

    def parse(text: str) -> Conversation | None:
        text = _unwrapped(text)
        if not words / _LENGTH_RATIO <= len(text.split()) <= words * _LENGTH_RATIO:
            return None
        gives_grade_away = re.search(r"\b(score|rubric|grade) ?\d|\brubric\b", text, re.IGNORECASE)
        reply = Conversation.assistant(text)
        # The rules get an empty prompt, so that a verdict is refused even where the real prompt asks for one.
        if gives_grade_away or broken_rule(reply, Conversation(())) or reply == task.reference:
            return None
        return reply

    rubric = task.single_rubric
    return Question(
        f'A person writes: "{task.prompt.text}"\n\nWrite the line that a character in a play says in reply. The '
        f'character gives {_MANNERS[GRADES.index(grade)]}. Asked "{rubric.criteria}", a critic said of the line: '
        f'"{_description(rubric, grade)}" Make it plain why the critic said so. Write only the line, about '
        f"{words} words long.",
        parse,
    )


def critique(graded: Example, words: int) -> Question[str]:
    rubric = graded.task.single_rubric
    return Question(
        f'Message: "{graded.task.prompt.text}"\n\nResponse: "{graded.answers[0].text}"\n\n'
        f"A grader was asked: {rubric.criteria} "
        f"The finding was: {_description(rubric, int(graded.value))}\nExplain this finding in under {words} words, "
        'pointing to what the response says. Begin with "The response".',
        _parse_critique,
    )


def comparison(a: Example, b: Example, words: int) -> Question[str]:
    winner, loser = (_FIRST, _SECOND) if a.value > b.value else (_SECOND, _FIRST)

    def parse(text: str) -> str | None:
        names_both = winner in text and loser in text
        if not names_both or re.search(rf"{loser} is (the )?better", text):
            return None
        return _parse_critique(text)

    return Question(
        f"A grader was asked: {a.task.single_rubric.criteria}\n\nOn {_FIRST}: {a.critique}\n\n"
        f"On {_SECOND}: {b.critique}\n\nIn under {words} words, compare {_FIRST} with {_SECOND} and explain why "
        f"{winner} is better. Name both.",
        parse,
    )


def _description(rubric: Rubric, grade: int) -> str:
    assert rubric.scores is not None
    return rubric.scores[GRADES.index(grade)]


def _parse_rubric(text: str) -> Rubric | None:
    match = _CRITERIA_AND_SCORE_LINES.search(text.replace("**", ""))
    if not match:
        return None
    first_line, score_lines = match.groups()
    if [int(grade) for grade in re.findall(rf"Score ({_ANY_GRADE})", score_lines)] != list(GRADES):
        return None

    criteria = re.sub(r"^\W*(?:Question|Criteria|Rubric):", "", first_line).strip(' []"')
    is_preamble = criteria.endswith(":")
    if is_preamble or len(criteria.split()) < _MIN_CRITERIA_WORDS:
        return None
    descriptions = [each.strip() for each in re.findall(rf"Score {_ANY_GRADE}\W+([^\n]+)", score_lines)]
    if len(set(descriptions)) != len(GRADES):
        return None
    try:
        return Rubric(criteria, descriptions)
    except InputError:
        return None


def _parse_critique(text: str) -> str | None:
    text = PUBLISHED.without_verdicts(text).strip()
    return text if len(text.split()) >= _MIN_CRITIQUE_WORDS else None


def _unwrapped(text: str) -> str:
    """Remove the preamble and the quotes that teachers put round what they were asked for."""
    text = re.sub(r"^(?:Here(?:'s| is)[^\n:]*|Message|Reply|Response|Character):\s*", "", text).strip()
    unquoted = text.strip('"')
    if text.startswith('"') and '"' not in unquoted:
        return unquoted
    return text
