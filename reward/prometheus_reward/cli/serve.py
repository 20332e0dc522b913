"""The `serve` command."""

import os
import shlex
from typing import Annotated

from typer import Context, Option

from prometheus_reward.backends import DEFAULT_JUDGE, default_settings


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
        int | None, Option("--max-length", "--max-model-len", min=1, help="The context. Default: the length budget.")
    ] = None,
    vllm: Annotated[str, Option(help="The vllm command, if it is in another environment.")] = "vllm",
    dry_run: Annotated[bool, Option("--dry-run", help="Print the command instead.")] = False,
) -> None:
    """Run the judge under vLLM. Other flags are passed on to `vllm serve`."""
    from prometheus_reward.engines.vllm import Serving, process

    # A model that may not be a Prometheus gets the longer context, which suits whatever layout its clients choose.
    budget = default_settings(judge, layout_if_unknown="plain").max_length
    serving = Serving(
        judge, budget, gpus, host, port, tensor_parallel, replicas, ray, fp8, max_length, vllm, context.args
    )
    launch = serving.launch(os.environ)
    if dry_run:
        print(*(f"{name}={shlex.quote(value)}" for name, value in launch.variables.items()), shlex.join(launch.argv))
    else:
        process.serve(launch, host, port)
