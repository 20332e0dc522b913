"""`prometheus-train merge`: one judge from a grading expert and a comparing expert, through mergekit."""

import argparse
import gc
import importlib.util
import logging
import shutil
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from prometheus_reward import InputError, Judge
from prometheus_reward.audit import AuditData, Pair, Response, evidence, inputs, stats
from prometheus_reward.backends import Settings, default_settings, model_defaults, write_defaults
from prometheus_reward.engines import hub
from prometheus_reward.judging import ConnectedJudge, connect
from prometheus_reward.runtime import default_path, write_json
from prometheus_train.recipes import saved_model

logger = logging.getLogger(__name__)

_METHODS = ("linear", "slerp", "task-arithmetic", "ties", "dare-ties", "dare-linear")
# The other methods work on the experts' changes from their base.
_METHODS_WITHOUT_BASE = ("linear", "slerp")
_DEFAULT_DENSITY = 0.9
_DEFAULT_SWEEP = [0.1, 0.3, 0.5, 0.7, 0.9]
_RECORDED_ARGUMENTS = ("direct", "pairwise", "base", "method", "scale", "density", "seed")
_CONFIG_KEYS_THAT_MAY_DIFFER = (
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
    _check_alike([model for model in (args.direct, args.pairwise, args.base) if model])
    settings = _shared_settings(args.direct, args.pairwise, will_judge=bool(args.sweep))
    datasets = {source: inputs.load(source, limit=args.limit, seed=args.seed) for source in args.sweep or ()}
    if not all(data.label_names or _pairs_with_a_winner(data) for data in datasets.values()):
        raise InputError("A sweep is scored by agreement with labels, so each --sweep file needs them.")

    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{output.name}.partial-", dir=output.parent) as scratch_name:
        scratch = Path(scratch_name)
        experts = [_whole_weights(args.direct, scratch / "direct"), _whole_weights(args.pairwise, scratch / "pairwise")]

        def merge_into(folder: Path, alpha: float) -> None:
            _merge(experts, args, alpha, folder)
            if settings is not None:
                write_defaults(folder, settings)

        merged = scratch / "merged"
        if datasets:
            alpha, sweep = _sweep(merge_into, args.alpha, datasets, args.seed, merged)
        else:
            [alpha], sweep = args.alpha, None
            merge_into(merged, alpha)
        record = {key: getattr(args, key) for key in _RECORDED_ARGUMENTS}
        write_json(merged / "merge.json", record | {"alpha": alpha, "sweep": sweep})
        merged.replace(output)
    logger.info("Wrote %s: %s with alpha %g.", output, args.method, alpha)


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
        choices=_METHODS,
        help="default: dare-linear with --base, else linear",
    )
    parser.add_argument(
        "--alpha", type=float, nargs="+", help="the grading expert's weight (default 0.5); several with --sweep"
    )
    parser.add_argument("--scale", type=float, help="the factor on the summed change from the base (default 1)")
    parser.add_argument(
        "--density", type=float, default=_DEFAULT_DENSITY, help="the share of each change that TIES and DARE keep"
    )
    parser.add_argument(
        "--sweep", nargs="+", metavar="FILE", help="labelled rows, as for audit; keeps the alpha that agrees best"
    )
    parser.add_argument("--limit", type=int, help="rows to draw from each --sweep file")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    args.method = args.method or ("dare-linear" if args.base else "linear")
    if not args.alpha:
        args.alpha = _DEFAULT_SWEEP if args.sweep else [0.5]
    args.alpha = list(dict.fromkeys(args.alpha))
    if args.method not in _METHODS_WITHOUT_BASE and not args.base:
        parser.error(f"{args.method} works on the experts' changes from their base, so it needs --base")
    if args.method in _METHODS_WITHOUT_BASE and args.scale is not None:
        parser.error(f"{args.method} has no --scale")
    if not all(0 <= alpha <= 1 for alpha in args.alpha) or not 0 < args.density <= 1:
        parser.error("--alpha must lie from 0 to 1, and --density above 0 and at most 1")
    if len(args.alpha) > 1 and not args.sweep:
        parser.error("choosing among several values of --alpha needs --sweep")
    if args.scale is None:
        # This suits DARE too: it rescales what it keeps by itself, so that each change keeps its expected size.
        args.scale = 1.0
    return args


def _merge(experts: list[str], args: argparse.Namespace, alpha: float, folder: Path) -> None:
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    grading_expert, comparing_expert = experts
    recipe: dict[str, Any] = {
        "merge_method": args.method.replace("-", "_"),
        "dtype": "float32",
        "out_dtype": str(AutoConfig.from_pretrained(grading_expert).dtype or "float32").removeprefix("torch."),
    }
    if args.method == "slerp":
        recipe["base_model"] = grading_expert
        recipe["models"] = [{"model": grading_expert}, {"model": comparing_expert}]
        recipe["parameters"] = {"t": 1 - alpha}
    else:
        recipe["models"] = [
            {"model": grading_expert, "parameters": {"weight": alpha}},
            {"model": comparing_expert, "parameters": {"weight": 1 - alpha}},
        ]
    if args.method not in _METHODS_WITHOUT_BASE:
        recipe["base_model"] = _whole_weights(args.base, folder.with_name("base"))
        recipe["parameters"] = {"lambda": args.scale}
        if args.method != "task-arithmetic":
            recipe["parameters"]["density"] = args.density
    options = MergeOptions(write_model_card=False, copy_tokenizer=False, random_seed=args.seed, quiet=True)
    run_merge(MergeConfiguration.model_validate(recipe), str(folder), options)
    AutoTokenizer.from_pretrained(grading_expert).save_pretrained(folder)
    if generation := hub.model_file(grading_expert, "generation_config.json"):
        shutil.copyfile(generation, folder / generation.name)


def _whole_weights(model: str, scratch: Path) -> str:
    """Return a name under which mergekit finds the model. A LoRA adapter is first merged into `scratch`."""
    if hub.base_of(model) is None:
        return str(Path(model).resolve()) if Path(model).is_dir() else model
    if not scratch.exists():
        saved_model.merge_adapter(model, scratch)
    return str(scratch.resolve())


def _check_alike(models: list[str]) -> None:
    def traits(model: str) -> dict[str, Any]:
        source = hub.base_of(model) or model
        with hub.loading(model):
            config = AutoConfig.from_pretrained(source).to_dict()
            return config | {"vocabulary": AutoTokenizer.from_pretrained(source).get_vocab()}

    first, *others = map(traits, models)
    for model, other in zip(models[1:], others, strict=True):
        must_match = [key for key in first if key in other and key not in _CONFIG_KEYS_THAT_MAY_DIFFER]
        if differing := [key for key in must_match if first[key] != other[key]]:
            raise InputError(
                f"{model} and {models[0]} differ in {', '.join(differing)}. Merge experts of one base model."
            )


def _shared_settings(direct: str, pairwise: str, will_judge: bool) -> Settings | None:
    """Return the settings for the merge's `judge.json`. A sweep always needs them: weights don't tell the layout."""
    if not (will_judge or model_defaults(direct) or model_defaults(pairwise)):
        return None
    first, second = default_settings(direct), default_settings(pairwise)
    if (first.layout, bool(first.feedbacks)) != (second.layout, bool(second.feedbacks)):
        raise InputError(f"The experts were trained for different prompts: {first} and {second}. Train both alike.")
    return first


def _sweep(
    merge_into: Callable[[Path, float], None],
    alphas: list[float],
    datasets: dict[str, AuditData],
    seed: int,
    folder: Path,
) -> tuple[float, dict[float, dict[str, float]]]:
    """Leave the merge that agrees best with the labels in `folder`. Return its alpha, and every alpha's agreement."""
    draft = folder.with_name("draft")
    agreements: dict[float, dict[str, float]] = {}
    for alpha in alphas:
        merge_into(draft, alpha)
        agreements[alpha] = _agreements(draft, datasets, seed)
        logger.info("alpha %g: %s", alpha, ", ".join(f"{name} {x:.3f}" for name, x in agreements[alpha].items()))
        best = max(agreements, key=lambda each: agreements[each]["mean"])
        if best == alpha:
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
        else:
            shutil.rmtree(draft, ignore_errors=True)
    return best, agreements


def _agreements(model: Path, datasets: dict[str, AuditData], seed: int) -> dict[str, float]:
    """Return the agreement with each dataset's labels, from -1 to 1. Chance is 0, as is a row that can't be judged."""
    gc.collect()  # Free the previous alpha's weights.
    judge = connect(Judge(model, seed=seed, cache=default_path()))
    agreements = {}
    for name, data in datasets.items():
        if pairs := _pairs_with_a_winner(data):
            agreements[name] = _agreement_on_pairs(judge, pairs)
        else:
            agreements[name] = _agreement_on_grades(judge, data.responses, data.label_names[0])
    return agreements | {"mean": statistics.fmean(agreements.values())}


def _pairs_with_a_winner(data: AuditData) -> list[Pair]:
    return [pair for pair in data.pairs if pair.winner not in (None, "tie")]


def _agreement_on_pairs(judge: ConnectedJudge, pairs: list[Pair]) -> float:
    """Return the share of pairs that the judge gets right, less the share that it gets wrong."""
    leads_of_winners = [
        each.lead_of_a if each.pair.winner == "A" else -each.lead_of_a for each in evidence.compare(judge, pairs)
    ]
    return float(np.sign(leads_of_winners).sum()) / len(pairs)


def _agreement_on_grades(judge: ConnectedJudge, responses: list[Response], label: str) -> float:
    """Return Spearman's correlation with the labels, times the share of the labelled responses that were judged."""
    labelled = [response for response in responses if label in response.labels]
    graded = evidence.grade(judge, labelled)
    if not graded:
        return 0.0
    spearman = stats.spearman([each.score for each in graded], [each.response.labels[label] for each in graded])
    return float(np.nan_to_num(spearman)) * len(graded) / len(labelled)
