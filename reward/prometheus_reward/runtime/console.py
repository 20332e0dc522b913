"""The commands' output on standard error: logging, progress, and one message for each expected failure."""

import errno
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from prometheus_reward.errors import InputError, JudgeError

# Users' text is never markup.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
# This matches control characters except tab and newline, characters that reorder text, and unencodable surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Return the text with escapes such as `\\x1b` in place of the characters that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@contextmanager
def command() -> Iterator[None]:
    """Set up a command's logging, and turn an expected failure into one message and an exit status."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", str(int(not stderr.is_terminal)))
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    for name in ("prometheus_reward", "prometheus_train"):
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
        logger.handlers, logger.propagate = [_Handler()], False
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Otherwise the flush at exit would fail.
        sys.exit(1)
    except (InputError, JudgeError, OSError) as error:
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = ". The disk is full: free some space and run the same command again. Finished work is kept."
        stderr.print(f"Error: {printable(str(error))}{fix if full else ''}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        stderr.print("Interrupted. The same command carries on from here.")
        sys.exit(130)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(printable(record.getMessage()))
