"""Our speed beside that of prometheus-eval, and our own overheads. docs/speed.md has the commands and the figures."""

import contextlib
from dataclasses import replace
from typing import Annotated

import typer

from benchmarks import loads, overheads
from benchmarks.engines import engine_of

app = typer.Typer(add_completion=False, help=__doc__)
Data = Annotated[str, typer.Argument(help="mt_bench_eval.json from github.com/prometheus-eval/prometheus-eval")]
_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@app.command()
def judge(
    data: Data,
    model: Annotated[str, typer.Option(help="A model, or mistral-7b-shape for random weights.")] = _SMALL,
    url: Annotated[str | None, typer.Option(help="A vLLM server to use in place of --model.")] = None,
    serve: Annotated[bool, typer.Option(help="Start --model with the vllm in PROMETHEUS_REWARD_VLLM.")] = False,
    load: Annotated[str, typer.Option(help=f"With commas: {', '.join(loads.NAMES)}.")] = ",".join(loads.NAMES),
    rows: Annotated[str, typer.Option(help="Batch sizes, with commas.")] = "1,64,1024",
    methods: Annotated[str, typer.Option(help="peer-RUNS, FEEDBACKS-LAYOUT[+discount], or loop for a pass a row.")] = (
        "peer-1,peer-3,0-response-last,0-response-last+discount,0-published,1-published,3-published"
    ),
    critique_tokens: Annotated[int, typer.Option(help="Fixed for both sides. 0 lets a trained judge end them.")] = 134,
    dtype: str | None = None,
) -> None:
    """Side by side, in this process or against vLLM."""
    from benchmarks import side_by_side
    from prometheus_reward import Judge
    from real_vllm import RealVLLM

    with RealVLLM(model) if serve else contextlib.nullcontext() as server:
        url = server.url if server else url
        engine, weights = (
            (engine_of(Judge(url=url, timeout=3600)), None) if url else side_by_side.load_weights(model, dtype)
        )
        for method in methods.split(","):  # Warming up, on rows that aren't timed.
            side_by_side.seconds(method, engine, weights, url, loads.rows("rl-8-short", data, 2, seed=1), 2)
        print("| Load | Rows | Method | Seconds | Judgments/s | Ratios |\n|---|---|---|---|---|---|")
        for name in load.split(","):
            for count in map(int, rows.split(",")):
                batch, baselines = loads.rows(name, data, count), dict[str, float]()
                for method in methods.split(","):
                    taken = side_by_side.seconds(method, engine, weights, url, batch, critique_tokens or None)
                    is_ours = method[0].isdecimal()
                    ratios = ", ".join(f"{other / taken:.2f}x {who}" for who, other in baselines.items() if is_ours)
                    baselines |= {} if is_ours else {method: taken}
                    print(f"| {name} | {count} | {method} | {taken:.1f} | {count / taken:.3g} | {ratios} |", flush=True)


@app.command()
def training(
    model: Annotated[str, typer.Option(help="Both the policy and the judge.")] = _SMALL,
    url: Annotated[str | None, typer.Option(help="A vLLM server to use in place of one on a core of its own.")] = None,
    methods: Annotated[str, typer.Option(help="peer, grpo, ppo, grpo+ahead, ppo+ahead.")] = "peer,grpo+ahead,ppo+ahead",
    rollouts: int = 40,
    group: Annotated[int, typer.Option(help="Completions in a rollout. An even number.")] = 4,
    completion_tokens: Annotated[int, typer.Option(help="Choose it so that the peer waits half of its time.")] = 26,
    critiques: int = 3,
    critique_tokens: int = 16,
) -> None:
    """Whole runs, against TRL's GRPOTrainer with prometheus-eval as its reward."""
    from benchmarks import whole_run

    size = whole_run.Size(rollouts, group, completion_tokens, critiques, critique_tokens)
    with contextlib.nullcontext(url) if url else whole_run.server_on_its_own_core(model) as url:
        whole_run.timed("peer", model, url, replace(size, rollouts=1))  # Warming up.
        print("| Method | Seconds | Waiting for the judge | Against the first |\n|---|---|---|---|")
        totals = []
        for method in methods.split(","):
            times = whole_run.timed(method, model, url, size)
            totals.append(times.total)
            ratio = totals[0] / times.total
            print(f"| {method} | {times.total:.1f} | {times.waiting:.1f} | {ratio:.2f}x |", flush=True)


@app.command()
def profile(
    data: Data,
    model: str = _SMALL,
    load: str = "mt-bench",
    rows: int = 8,
    method: str = "1-published",
    critique_tokens: int = 16,
    dtype: str | None = None,
) -> None:
    """Where the time of one of `judge`'s methods goes, in this process."""
    from benchmarks import side_by_side

    engine, weights = side_by_side.load_weights(model, dtype)
    side_by_side.seconds(method, engine, weights, None, loads.rows("rl-8-short", data, 2, seed=1), 2)  # Warming up.
    print(side_by_side.profile(method, engine, weights, loads.rows(load, data, rows), critique_tokens))


@app.command()
def client(data: Data, rows: int = 10_000, discount: bool = False) -> None:
    """The client alone, against a server that answers at once."""
    print(*overheads.client(data, rows, discount), sep="\n")


@app.command()
def commands(
    rows: str = "1000,10000", only: str = "score,compare,best-of-n,pairs,audit", discount: bool = False
) -> None:
    """Each command's time and peak memory, against the same server."""
    for line in overheads.commands([int(count) for count in rows.split(",")], only.split(","), discount):
        print(line, flush=True)


@app.command()
def trainers(rows: str = "100,1000", discount: bool = False) -> None:
    """The same for dpo and distill."""
    for line in overheads.trainers([int(count) for count in rows.split(",")], discount):
        print(line, flush=True)


@app.command()
def ppo(model: str = _SMALL) -> None:
    """A PPO step beside a GRPO step with the same batch and epochs."""
    print(*overheads.ppo_step(model), sep="\n")


@app.command()
def startup() -> None:
    """The import, --help, and a small job against an instant server."""
    print(*overheads.startup(), sep="\n")


if __name__ == "__main__":
    app()
