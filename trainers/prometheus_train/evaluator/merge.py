"""`prometheus-train merge`: one judge from a grading expert and a comparing expert, through mergekit."""

import argparse
import gc
import importlib.util
import logging
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from prometheus_reward import InputError, Judge
from prometheus_reward.audit import evidence, inputs, stats
from prometheus_reward.engines import hub
from prometheus_reward.judging import Settings, connect, model_defaults, write_defaults
from prometheus_reward.runtime import default_path, write_json
from prometheus_train.recipes import whole_model

logger = logging.getLogger(__name__)
METHODS = ("linear", "slerp", "task-arithmetic", "ties", "dare-ties", "dare-linear")
# The released 8x7B used DARE with these.
_DARE_SCALE, _DENSITY = 1.95, 0.9
_SWEPT = [0.1, 0.3, 0.5, 0.7, 0.9]
_MAY_DIFFER = (
    "_name_or_path",
    "transformers_version",
    "dtype",
    "use_cache",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
)


def main(command: str, argv: Sequence[str]) -> None:
    args = _arguments(argv)
    output = Path(args.output)
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} exists already. Choose another output.")
    if importlib.util.find_spec("mergekit") is None:
        raise InputError("Merging needs mergekit. Install prometheus-reward with its `merge` extra.")
    _check_alike([args.direct, args.pairwise, *filter(None, [args.base])])
    settings = _shared_settings(args.direct, args.pairwise)
    scored_on = [inputs.load(source, [], None, None, None, args.limit, args.seed) for source in args.sweep or ()]
    if not all(data.label_names or any(pair.winner in ("A", "B") for pair in data.pairs) for data in scored_on):
        raise InputError("A sweep is scored by agreement with labels, so each --sweep file needs them.")

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{output.name}.partial-", dir=output.parent) as scratch:
        experts = [
            _whole(name, Path(scratch) / role) for role, name in (("direct", args.direct), ("pairwise", args.pairwise))
        ]
        best, draft = Path(scratch) / "best", Path(scratch) / "draft"
        sweep: dict[float, dict[str, float]] = {}
        for alpha in args.alpha:
            _merge(experts, args, alpha, draft)
            if settings is not None:
                write_defaults(draft, settings)
            sweep[alpha] = _scores(draft, dict(zip(args.sweep or (), scored_on, strict=True)), args.seed)
            if scored_on:
                logger.info("alpha %g: %s", alpha, ", ".join(f"{name} {x:.3f}" for name, x in sweep[alpha].items()))
            if not scored_on or max(sweep, key=lambda each: sweep[each]["mean"]) == alpha:
                shutil.rmtree(best, ignore_errors=True)
                draft.rename(best)
                chosen = alpha
            shutil.rmtree(draft, ignore_errors=True)
        record = {
            key: getattr(args, key) for key in ("direct", "pairwise", "base", "method", "scale", "density", "seed")
        }
        write_json(best / "merge.json", record | {"alpha": chosen, "sweep": sweep if scored_on else None})
        best.replace(output)
    logger.info("Wrote %s: %s with alpha %g.", output, args.method, chosen)


def _arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "prometheus-train merge", description="Merge two experts, whole models or LoRA adapters."
    )
    parser.add_argument("direct", help="the grading expert")
    parser.add_argument("pairwise", help="the comparing expert")
    parser.add_argument("-o", "--output", required=True, help="a new folder")
    parser.add_argument("--base", help="the model that both were trained from")
    parser.add_argument(
        "--method",
        type=lambda name: name.lower().replace("_", "-"),
        choices=METHODS,
        help="default: dare-linear with --base, else linear",
    )
    parser.add_argument(
        "--alpha", type=float, nargs="+", help="the grading expert's weight (default 0.5); several with --sweep"
    )
    parser.add_argument(
        "--scale", type=float, help=f"of the summed change from the base (default {_DARE_SCALE} for DARE, else 1)"
    )
    parser.add_argument(
        "--density", type=float, default=_DENSITY, help="the share of each change that TIES and DARE keep"
    )
    parser.add_argument(
        "--sweep", nargs="+", metavar="FILE", help="labelled rows, as for audit; keeps the alpha that agrees best"
    )
    parser.add_argument("--limit", type=int, help="rows to draw from each --sweep file")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    args.method = args.method or ("dare-linear" if args.base else "linear")
    args.alpha = list(dict.fromkeys(args.alpha or (_SWEPT if args.sweep else [0.5])))
    if args.method not in ("linear", "slerp") and not args.base:
        parser.error(f"{args.method} works on the experts' changes from their base, so it needs --base")
    if args.method in ("linear", "slerp") and args.scale is not None:
        parser.error(f"{args.method} has no --scale")
    if not all(0 <= alpha <= 1 for alpha in args.alpha) or not 0 < args.density <= 1:
        parser.error("--alpha must lie from 0 to 1, and --density above 0 and at most 1")
    if len(args.alpha) > 1 and not args.sweep:
        parser.error("choosing among several values of --alpha needs --sweep")
    if args.scale is None:
        args.scale = _DARE_SCALE if args.method.startswith("dare") else 1.0
    return args


def _merge(experts: list[str], args: argparse.Namespace, alpha: float, folder: Path) -> None:
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    recipe: dict[str, Any] = {"merge_method": args.method.replace("-", "_"), "dtype": "float32"}
    recipe["out_dtype"] = str(AutoConfig.from_pretrained(experts[0]).dtype or "float32").removeprefix("torch.")
    if args.method == "slerp":
        recipe |= {"base_model": experts[0], "models": [{"model": e} for e in experts], "parameters": {"t": 1 - alpha}}
    else:
        weights = [{"weight": alpha}, {"weight": 1 - alpha}]
        recipe["models"] = [{"model": e, "parameters": weight} for e, weight in zip(experts, weights, strict=True)]
    if args.method not in ("linear", "slerp"):
        sparse = {} if args.method == "task-arithmetic" else {"density": args.density}
        recipe |= {
            "base_model": _whole(args.base, folder.with_name("base")),
            "parameters": {"lambda": args.scale} | sparse,
        }
    options = MergeOptions(write_model_card=False, copy_tokenizer=False, random_seed=args.seed, quiet=True)
    run_merge(MergeConfiguration.model_validate(recipe), str(folder), options)
    AutoTokenizer.from_pretrained(experts[0]).save_pretrained(folder)
    if generation := hub.model_file(experts[0], "generation_config.json"):
        shutil.copyfile(generation, folder / generation.name)


def _whole(model: str, scratch: Path) -> str:
    """Whole weights for a model that may be a LoRA adapter."""
    if hub.base_of(model) is None:
        return str(Path(model).resolve()) if Path(model).is_dir() else model
    if not scratch.exists():
        whole_model.merge_adapter(model, scratch)
    return str(scratch.resolve())


def _check_alike(models: list[str]) -> None:
    def traits(model: str) -> dict[str, Any]:
        source = hub.base_of(model) or model
        with hub.loading(model):
            config = AutoConfig.from_pretrained(source).to_dict()
            return config | {"vocabulary": AutoTokenizer.from_pretrained(source).get_vocab()}

    first, *others = map(traits, models)
    for model, other in zip(models[1:], others, strict=True):
        if differing := [key for key in first if key in other and key not in _MAY_DIFFER and first[key] != other[key]]:
            raise InputError(
                f"{model} and {models[0]} differ in {', '.join(differing)}. Merge experts of one base model."
            )


def _shared_settings(direct: str, pairwise: str) -> Settings | None:
    stored = [model_defaults(model) for model in (direct, pairwise)]
    if not any(stored):
        return None
    first, second = (Settings(**each) for each in stored)
    if (first.layout, bool(first.feedbacks)) != (second.layout, bool(second.feedbacks)):
        raise InputError(f"The experts were trained for different prompts: {first} and {second}. Train both alike.")
    return first


def _scores(model: Path, datasets: dict[str, inputs.Data], seed: int) -> dict[str, float]:
    """Spearman for grades, and for pairs the accuracy stretched to the same range, so that 0 is chance in both."""
    if not datasets:
        return {}
    gc.collect()  # The previous alpha's weights.
    judging, scores = connect(Judge(model, seed=seed, cache=default_path())), {}
    for name, data in datasets.items():
        # A row that the merge can't judge counts as chance.
        if pairs := [pair for pair in data.pairs if pair.winner in ("A", "B")]:
            leads = [(c.p_a - 0.5) * (1 if c.pair.winner == "A" else -1) for c in evidence.compare(judging, pairs)]
            scores[name] = float(np.sign(leads).sum()) / len(pairs)
        else:
            label = data.label_names[0]
            labelled = [response for response in data.responses if label in response.labels]
            both = [(each.score, each.response.labels[label]) for each in evidence.grade(judging, labelled)]
            scores[name] = (
                float(np.nan_to_num(stats.spearman(*zip(*both, strict=True)))) * len(both) / len(labelled)
                if both
                else 0.0
            )
    return scores | {"mean": statistics.fmean(scores.values())}
