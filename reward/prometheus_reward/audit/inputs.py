"""Loading the rows to audit."""

import heapq
import logging
from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_reward.audit.data import AuditData, Pair, Response
from prometheus_reward.audit.forms import FORMS, OPTIONAL_COLUMNS, AuditRowReader, Entry, numbering_and_rows
from prometheus_reward.errors import InputError, SettingNeeded
from prometheus_reward.rows import ColumnMap, RubricChoice
from prometheus_reward.runtime import key_of
from prometheus_reward.tables import Columns, open_table

logger = logging.getLogger(__name__)
MAX_ROWS = 20_000


def load(
    source: str,
    *,
    column_mapping: Sequence[str] = (),
    split: str | None = None,
    subset: str | None = None,
    choice: RubricChoice | None = None,
    reasoning_opened: bool = False,
    limit: int | None = None,
    seed: int = 0,
) -> AuditData:
    """Load the rows to audit. With `limit`, draw a seeded sample in which a prompt's rows stay together."""
    choice = choice or RubricChoice()
    rubric = choice.load()
    columns = Columns([list(form) for form in FORMS], ColumnMap.of(column_mapping, choice), OPTIONAL_COLUMNS)
    table = open_table(source, columns, split, subset)
    for sentence in table.reading:
        logger.info("%s", sentence)
    read = FORMS[tuple(table.form)]
    numbering, rows = numbering_and_rows(table, MAX_ROWS)
    skipped: Counter[str] = Counter()

    def usable_entries() -> Iterator[Entry]:
        for number, row in enumerate(rows):
            if limit is None and number == MAX_ROWS:
                raise InputError(f"An audit takes at most {MAX_ROWS:,} rows. Draw a sample with --limit.")
            try:
                if row.error:
                    raise InputError(row.error)
                yield read(AuditRowReader(row.values, rubric, reasoning_opened, numbering))
            except SettingNeeded:
                raise
            except InputError as error:
                cause = str(error).partition(":")[0]
                if cause not in skipped:
                    logger.warning("Left out %s: %s", row.position, error)
                skipped[cause] += 1

    def shuffled_position(entry: Entry) -> bytes:
        return key_of([seed, _responses_in(entry)[0].question_text])

    sample = heapq.nsmallest(limit or MAX_ROWS, usable_entries(), key=shuffled_position)
    if not sample:
        raise InputError(f"{source} has no usable rows. The causes are above.")
    return AuditData(
        responses=[response for entry in sample for response in _responses_in(entry)],
        pairs=[entry for entry in sample if isinstance(entry, Pair)],
        rows=len(sample),
        skipped=dict(skipped),
        rubric=table.rubric_in_words if "prompt" in table.form else choice.name or "each row's own, from its text",
    )


def _responses_in(entry: Entry) -> list[Response]:
    return [entry.a, entry.b] if isinstance(entry, Pair) else entry
