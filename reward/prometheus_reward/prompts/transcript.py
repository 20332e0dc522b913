"""A conversation as the text that the judge reads. Different conversations never get the same text."""

import json
import re

from prometheus_reward.rows import ROLES, Conversation, Turn

_ROLE_LABELS = {role: role.capitalize() for role in ROLES}
_OTHER_ROLE, _NAME, _CALL, _TOOL = "Other speaker", "Speaker name", "Tool call", "Available tool"
# A label also matches if it has backslashes already, so that escaping never makes two texts the same.
_LABEL = re.compile(rf"(?:{'|'.join([*_ROLE_LABELS.values(), _OTHER_ROLE, _NAME, _CALL, _TOOL])})(?=\\*+:)")
_LINE_BREAKS = "\n\r\v\f\x85\u2028\u2029"


def transcript(conversation: Conversation, usual_role: str) -> str:
    """Return the conversation as text, with a label such as "User:" before each part.

    A single turn in `usual_role` gets no label, as in the judge's training.
    """
    turns = conversation.turns
    if usual_role == "user" and conversation == Conversation.user(conversation.text):
        # Many datasets write a dialogue into one plain prompt, so its lines stay as they are. Only a label at its
        # very start is escaped, which is enough to tell it from a transcript.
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
    """Put a backslash after a label that starts a line, so that no text can fake a turn or a tool's result."""
    if label.start() == 0 or label.string[label.start() - 1] in _LINE_BREAKS:
        return f"{label[0]}\\"
    return label[0]
