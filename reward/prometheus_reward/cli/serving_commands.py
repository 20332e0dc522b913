"""The commands that start a server: `serve` for the judge, and `serve-rewards` for OpenRLHF."""

import logging
import os
import shlex
from typing import Annotated, Any

from typer import Context, Option

from prometheus_reward.backends import DEFAULT_JUDGE, default_settings
from prometheus_reward.cli.flags import JudgeFlags, with_flag_groups
from prometheus_reward.engines import Tokenizer
from prometheus_reward.judge import Judge
from prometheus_reward.judging import connect
from prometheus_reward.rewards import SampleReward
from prometheus_reward.rows import rubric_in_words
from prometheus_reward.runtime import loop

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_SECONDS_TO_FINISH = 60


def serve(
    context: Context,
    judge: Annotated[str, Option(help="Hub name or folder.")] = DEFAULT_JUDGE,
    gpus: Annotated[
        str | None, Option(help="This machine's GPUs to use, such as 0,1. Default: the first, or all with --ray.")
    ] = None,
    host: Annotated[str, Option(help="Any but loopback needs PROMETHEUS_REWARD_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    tensor_parallel: Annotated[
        int | None,
        Option("--tensor-parallel", "--tensor-parallel-size", min=1, help="GPUs a replica. Default: 2 for the 8x7B."),
    ] = None,
    replicas: Annotated[
        int | None, Option("--replicas", "--data-parallel-size", min=1, help="Default: as many as the GPUs hold.")
    ] = None,
    ray: Annotated[bool, Option("--ray", help="Place the replicas on a running Ray cluster.")] = False,
    fp8: Annotated[bool, Option("--fp8", help="Quantize the weights to 8 bits.")] = False,
    max_length: Annotated[
        int | None,
        Option(
            "--max-length", "--max-model-len", min=1, help="The context length. Default: the judge's own max_length."
        ),
    ] = None,
    vllm: Annotated[str, Option(help="The vllm command, if it is in another environment.")] = "vllm",
    dry_run: Annotated[bool, Option("--dry-run", help="Print the command instead.")] = False,
) -> None:
    """Run the judge under vLLM. Other flags are passed on to `vllm serve`."""
    from prometheus_reward.engines.vllm import Serving, process

    # A model that may not be a Prometheus gets the longer context, which suits whatever layout its clients choose.
    default_length = default_settings(judge, layout_if_unknown="plain").max_length
    serving = Serving(
        judge, default_length, gpus, host, port, tensor_parallel, replicas, ray, fp8, max_length, vllm, context.args
    )
    launch = serving.launch(os.environ)
    if dry_run:
        print(*(f"{name}={shlex.quote(value)}" for name, value in launch.variables.items()), shlex.join(launch.argv))
    else:
        process.serve(launch, host, port)


@with_flag_groups
def serve_rewards(
    judge: JudgeFlags,
    policy: Annotated[str, Option(help="The model being trained. Only its tokenizer and chat template are read.")],
    policy_chat_template: Annotated[str | None, Option(help="A Jinja file, if it trains with another.")] = None,
    host: Annotated[str, Option(help="Any but loopback needs PROMETHEUS_REWARD_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 5000,
    column: Annotated[
        list[str] | None, Option(help="As rubric=label.checklist, a path into the label. Repeatable.")
    ] = None,
    use_reference: Annotated[bool, Option(help="A label that is no rubric is the reference answer.")] = True,
    failure_penalty: Annotated[float, Option(min=0, help="How far below 0 a failed completion's reward is.")] = 0.0,
    max_failure_rate: Annotated[float, Option(min=0, max=1, help="Stop if a larger share of samples fails.")] = 0.5,
) -> None:
    """Serve rewards over HTTP, for OpenRLHF's --reward.remote_url."""
    from aiohttp import web

    from prometheus_reward.engines.vllm import key_to_listen_on
    from prometheus_reward.integrations.openrlhf import ROUTE, QueryReader, RewardServer

    key = key_to_listen_on(host, os.environ)
    # A rollout never comes again, so by default it stays out of the cache that jobs share.
    options: dict[str, Any] = vars(judge.options()) | {"cache": None if judge.no_cache else judge.cache}
    reward = SampleReward(
        Judge(**options),
        rubric=judge.rubric,
        rubrics=judge.rubrics,
        columns=column,
        negative_points=judge.negative_points,
        failure_penalty=failure_penalty,
        max_failure_rate=max_failure_rate,
    )
    server = RewardServer(reward, QueryReader(Tokenizer(policy, policy_chat_template)), key, use_reference)
    connected = connect(reward.judge)
    loop.run(connected.can_find_appeals())  # The next line then says whether the discount is in force.
    logger.info("%s", connected.in_words(judge.rubric_choice.name or rubric_in_words(None)))

    _allow_many_connections()
    web.run_app(
        server.application(),
        host=host,
        port=port,
        backlog=_BACKLOG,
        shutdown_timeout=_SECONDS_TO_FINISH,
        access_log=None,
        print=lambda _: logger.info("Rewards are ready at http://%s:%d%s", host, port, ROUTE),
    )


def _allow_many_connections() -> None:
    """Raise the limit on open files. OpenRLHF opens a connection for each sample, and a shell often allows 1,024."""
    import resource  # Windows has none, and the other commands must load there.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(65536, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
