"""A command that refuses two values for one flag, where Typer would keep the last in silence."""

import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from prometheus_reward.errors import InputError


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # A copy in which every option is repeatable collects all the values.
        collector = copy.copy(self)
        collector.params = [copy.copy(param) for param in self.params]
        single_valued = [
            param
            for param in collector.params
            if isinstance(param, TyperOption) and not param.multiple and not param.is_flag
        ]
        for option in single_valued:
            option.multiple = True
        given, _, _ = collector.make_parser(ctx).parse_args(list(args))

        for option in single_valued:
            values = list(dict.fromkeys(given.get(option.name or "", [])))
            if len(values) > 1:
                mend = "give several in --rubrics" if option.name == "rubric" else "run the command once for each"
                raise InputError(
                    f"{option.opts[0]} takes one value, but was given {values[0]!r} and {values[1]!r}. "
                    f"Keep one, or {mend}."
                )
        return super().parse_args(ctx, args)
