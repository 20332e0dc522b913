"""Prints how many GPUs of each machine vLLM takes, for the cases in test_serve.py: ray_placement.py CASES

The parser, the settings and the placement are vLLM's own. The cluster is a stand-in, and its first machine is this one.
"""

import json
import os
import sys
from unittest.mock import MagicMock, patch

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import utils

parser, serve = FlexibleArgumentParser(), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))


def gpus_taken(machines, words, variables):
    os.environ.update(variables)
    args = parser.parse_args(words)
    serve.validate(args)
    args.model = args.model_tag
    with patch("vllm.v1.executor.ray_utils.assert_ray_available"), patch("vllm.v1.executor.Executor.get_class"):
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config()

    gpus = {f"node:127.0.0.{number}": count for number, count in enumerate(machines, start=1)}
    ray = MagicMock()
    ray.available_resources_per_node.return_value = {node: {node: 1.0, "GPU": count} for node, count in gpus.items()}
    ray.util.placement_group = lambda bundles, **_: bundles
    with (
        patch.dict(sys.modules, {"ray": ray, "ray._private.state": ray}),
        patch.object(utils.current_platform, "ray_device_key", "GPU"),
    ):
        replicas, _ = utils.CoreEngineActorManager.create_dp_placement_groups(config)
    bundles = [bundle for replica in replicas for bundle in replica]
    return [sum(bundle.get("GPU", 0) for bundle in bundles if node in bundle) for node in gpus]


print(json.dumps([gpus_taken(**case) for case in json.loads(sys.argv[1])]))
