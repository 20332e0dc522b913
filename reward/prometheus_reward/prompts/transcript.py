"""A conversation as the text that the judge reads. Different conversations never get the same text."""

import json
import re

from prometheus_reward.rows import ROLES, Conversation, Turn

_ROLE_LABELS = {role: role.capitalize() for role in ROLES}
_OTHER_ROLE, _NAME, _CALL, _TOOL = "Other speaker", "Speaker name", "Tool call", "Available tool"
# With any backslashes that it has already, so that escaped text can't be confused with text that came that way.
_LABEL = re.compile(rf"(?:{'|'.join([*_ROLE_LABELS.values(), _OTHER_ROLE, _NAME, _CALL, _TOOL])})(?=\\*+:)")
_LINE_BREAKS = "\n\r\v\f\x85\u2028\u2029"


def transcript(conversation: Conversation, usual_role: str) -> str:
    """A single turn in the usual role is just its text, as in the judge's training. Otherwise each part has a label."""
    turns = conversation.turns
    if usual_role == "user" and conversation == Conversation.user(conversation.text):
        # Many datasets write a dialogue into one plain prompt, so its lines stay. Its start tells it from a transcript.
        text = conversation.text
        return _LABEL.sub(_escaped_if_at_line_start, text, count=1) if _LABEL.match(text) else text
    if usual_role == "assistant" and [turn.role for turn in turns] == ["assistant"]:
        return _body(turns[0])
    parts = [f"{_TOOL}: {schema}" for schema in conversation.tools]
    for turn in turns:
        if turn.role in _ROLE_LABELS:
            parts.append(f"{_ROLE_LABELS[turn.role]}: {_body(turn)}")
        else:
            parts.append(f"{_OTHER_ROLE}: {json.dumps(turn.role)} says: {_body(turn)}")
    return "\n\n".join(parts)


def _body(turn: Turn) -> str:
    lines = [_LABEL.sub(_escaped_if_at_line_start, turn.text)] if turn.text else []
    lines += [f"{_CALL}: {call}" for call in turn.tool_calls]
    if turn.name:
        lines.append(f"{_NAME}: {json.dumps(turn.name)}")
    return "\n".join(lines)


def _escaped_if_at_line_start(label: re.Match[str]) -> str:
    """Only we may start a line with a label, so that no text can fake a turn or a tool's result."""
    if label.start() == 0 or label.string[label.start() - 1] in _LINE_BREAKS:
        return f"{label[0]}\\"
    return label[0]
