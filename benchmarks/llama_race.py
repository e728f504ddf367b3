"""Races HVD in int8 against llama-server at Q8_0 and Q4_0, each with its best n-gram setting.

python benchmarks/llama_race.py HuggingFaceTB/SmolLM2-360M-Instruct

It builds llama.cpp, fetches the prompts and trains a bundle first. All of that and every result is
kept under --folder, so an interrupted race goes on.
"""

import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import httpx
import typer
import yaml

from finished_run import FinishedRun
from hvd.base.commands import command
from hvd.base.files import atomic_file, digest
from hvd.base.source_code import code_digest
from hvd_train.common.progress import note
from hvd_train.simulation.loops import ends_in_loop
from interleaving import print_table
from llama_tools import FOLDER, LlamaCpp
from race import Ours, race, timed
from race_tables import lead, speed

KINDS = ("Q8_0", "Q4_0")
EDIT_EVAL = (
    "https://raw.githubusercontent.com/qishenghu/InstructCoder/"
    "1e7befb4700405e74c2cf1a21b761dd36dcc8735/edit_eval/edit_eval.jsonl"
)
SYNTHETIC = {name: {"builtin": name, "limit": 150} for name in ("edit", "tools", "chat")}


def settings(lookup_cache):
    """Each mode's defaults suit a GPU, so most of these have shorter matches and drafts."""

    def sized(mode, match, draft):
        flag = f"--spec-ngram-{mode}"
        sizes = [f"{flag}-size-n", match, f"{flag}-size-m", draft]
        if mode == "mod":
            sizes = [f"{flag}-n-match", match, f"{flag}-n-min", 1, f"{flag}-n-max", draft]
        return f"ngram-{mode} {match} {draft}", ["--spec-type", f"ngram-{mode}", *sizes]

    grid = [
        *(("simple", *sizes) for sizes in ((3, 3), (3, 7), (6, 15))),
        *(("mod", *sizes) for sizes in ((2, 3), (3, 3), (4, 7), (8, 15))),
        ("map-k", 3, 7),
        ("map-k4v", 3, 7),
    ]
    cached = ["--spec-type", "ngram-cache"]
    return {
        "plain": [],
        **dict(sized(*each) for each in grid),
        "ngram-cache": cached,
        "ngram-cache, warm": [*cached, "--lookup-cache-static", lookup_cache],
    }


def find_prompts(prompts, folder):
    """Those under `prompts.root`, or else fetched ones, or else synthetic ones."""
    workloads = prompts["workloads"]
    if all(Path(prompts["root"], each["path"]).exists() for each in workloads.values()):
        return prompts | {"root": str(Path(prompts["root"]).resolve())}
    try:
        rows = httpx.get(EDIT_EVAL, follow_redirects=True).raise_for_status().content
    except httpx.HTTPError as error:
        note(f"The public prompts cannot be fetched ({error}), so these are synthetic.")
        return prompts | {"workloads": SYNTHETIC}
    with atomic_file(folder / workloads["editeval"]["path"]) as path:
        path.write_bytes(rows)
    on_hub = {name: {"dataset": it["dataset"]} for name, it in workloads.items() if "dataset" in it}
    return prompts | {"root": str(folder.resolve()), "workloads": workloads | on_hub}


def train(model, folder, counts):
    config = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())
    config["target"]["model"] = model
    config["prompts"] = find_prompts(config["prompts"], folder.parent) | {"per_workload": counts}
    with atomic_file(folder.parent / f"{folder.name}.yaml") as partial_path:
        partial_path.write_text(yaml.safe_dump(config, sort_keys=False))
    program, path = Path(sys.executable).with_name("hvd-train"), f"{folder}.yaml"
    subprocess.run([program, "--config", path, "--output", folder, "--stage", "export"], check=True)


def start(stack, llama, run, chosen):
    """`chosen` has the kind of weights and the options, by name."""
    return {
        name: partial(
            timed, stack.enter_context(llama.server(llama.weights(run.name, kind), flags))
        )
        for name, (kind, flags) in chosen.items()
    }


def tune(llama, run, kind, options, samples, most, folder):
    """Each workload's fastest setting on validation prompts, with attention's faster kernel."""

    def records_of(options):
        with ExitStack() as stack:
            servers = start(stack, llama, run, {name: (kind, it) for name, it in options.items()})
            return race([(*sample, servers) for sample in samples], most, folder / kind)

    kernels = records_of({switch: ["--flash-attn", switch] for switch in ("on", "off")})
    attention = ["--flash-attn", max(("on", "off"), key=partial(speed, kernels))]
    options = {name: [*attention, *flags] for name, flags in options.items()}
    groups = by_workload(records_of(options))
    rows = ([name, *(f"{speed(some, name):.1f}" for some in groups.values())] for name in options)
    print_table([f"{kind}, {' '.join(attention)}: tokens/s on validation", *groups], rows)
    best = {name: max(options, key=partial(speed, some)) for name, some in groups.items()}
    return {workload: (name, options[name]) for workload, name in best.items()}, attention


def by_workload(records):
    groups = {}
    for record in records:
        groups.setdefault(record["workload"], []).append(record)
    return groups


def print_race(records):
    """Engines write different text, and a loop flatters any of them, so such prompts are apart."""
    looping = [r for r in records if any(ends_in_loop(it["tokens"]) for it in r["runs"].values())]
    groups = by_workload(record for record in records if record not in looping)
    groups |= {"loops, apart": looping} if looping else {}
    names = list(records[0]["runs"])
    rows = [["prompts", *map(len, groups.values())]]
    rows += [[name, *(f"{speed(some, name):.1f}" for some in groups.values())] for name in names]
    for ours, peer in (
        (o, f"{kind}, best") for o in ("hvd_tree", "hvd_tree, cold") for kind in KINDS
    ):
        ratios = (
            f"{speed(some, ours) / speed(some, peer):.2f}x; {lead(some, ours, peer)}"
            for some in groups.values()
        )
        rows.append([f"{ours} over {peer}", *ratios])
    print_table(["tokens/s", *groups], rows)
    pairs = [(name, "greedy") for name in ("hvd_tree", "hvd_tree, cold")]
    for name, plain in [*pairs, *((f"{kind}, best", f"{kind}, plain") for kind in KINDS)]:
        runs = [record["runs"] for record in records]
        same = sum(run[name]["tokens"] == run[plain]["tokens"] for run in runs)
        print(f"{name} gives the output of {plain} on {same} of {len(runs)} prompts.")


def main(
    model: str = typer.Argument("HuggingFaceTB/SmolLM2-360M-Instruct"),
    folder: Path = FOLDER,
    prompts: int = typer.Option(20, help="Held-out ones of each workload."),
    train_prompts: int = 100,
    tuning_prompts: int = 2,
    setting: Annotated[list[str] | None, typer.Option(help="Tune among these only.")] = None,
    max_new_tokens: int = 128,
):
    llama, output = LlamaCpp(folder), folder / Path(model).name
    if not (output / "export").exists():
        counts = {
            "train": train_prompts,
            "validation": max(6, train_prompts * 3 // 25),
            "test": prompts,
        }
        train(model, output, counts)
    run = FinishedRun(output)
    results = output / "race" / digest([run.predictor.bundle.manifest, str(run)])[:12]
    print(run)
    text = "\n".join(run.tokenizer.decode(ids.tolist()) for ids in run.runtime.warm.outputs)
    options = settings(llama.lookup_cache(run.name, text, output / "lookup_cache.bin"))
    options = {name: options[name] for name in setting or options}
    samples = run.samples("validation", tuning_prompts)
    tuned = {
        kind: tune(llama, run, kind, options, samples, max_new_tokens, results) for kind in KINDS
    }
    cold = run.cold_cache()
    ours = {
        "greedy": Ours(run, "greedy", cold),
        "hvd_tree, cold": Ours(run, "hvd_tree", cold),
        "hvd_tree": Ours(run, "hvd_tree", run.runtime.warm),
    }
    records = []
    for workload in tuned[KINDS[0]][0]:
        chosen = {}
        for kind, (best, plain) in tuned.items():
            print(f"{workload}, {kind}: {best[workload][0]}")
            chosen |= {f"{kind}, plain": (kind, plain), f"{kind}, best": (kind, best[workload][1])}
        with ExitStack() as stack:
            contenders = start(stack, llama, run, chosen) | ours
            cases = [(*sample, contenders) for sample in run.samples("test", prompts, [workload])]
            key = digest([str(chosen), code_digest("hvd.engine.loop")])[:12]
            records += race(cases, max_new_tokens, results / key)
    print_race(records)


if __name__ == "__main__":
    typer.run(command()(main))
