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
        *(("mod", *sizes) for sizes in ((2, 3), (3, 7), (8, 31))),
        ("map-k", 3, 7),
        ("map-k4v", 3, 7),
    ]
    joined = [*sized("simple", 8, 15)[1][2:], *sized("mod", 3, 3)[1][2:]]
    cached = ["--spec-type", "ngram-cache"]
    return {
        "plain": [],
        **dict(sized(*each) for each in grid),
        "its default": ["--spec-default"],
        "ngram-simple 8 15, mod 3 3": ["--spec-type", "ngram-simple,ngram-mod", *joined],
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
    """For each workload, the options by name, from the fastest on validation prompts down."""

    def records_of(options, most):
        with ExitStack() as stack:
            servers = start(stack, llama, run, {name: (kind, it) for name, it in options.items()})
            return race([(*sample, servers) for sample in samples], most, folder / kind)

    kernels = records_of({switch: ["--flash-attn", switch] for switch in ("on", "off")}, most // 8)
    attention = ["--flash-attn", max(("on", "off"), key=partial(speed, kernels))]
    options = {name: [*attention, *flags] for name, flags in options.items()}
    groups = {
        workload: [record for record in some if not has_loop(record)] or some
        for workload, some in by_workload(records_of(options, most)).items()
    }
    rows = ([name, *(f"{speed(some, name):.1f}" for some in groups.values())] for name in options)
    print_table([f"{kind}, {' '.join(attention)}: tokens/s on validation", *groups], rows)
    return {
        workload: {it: options[it] for it in sorted(options, key=lambda it: -speed(some, it))}
        for workload, some in groups.items()
    }


def has_loop(record):
    """Engines write different text, and a loop flatters any of them."""
    return any(ends_in_loop(run["tokens"]) for run in record["runs"].values())


def by_workload(records):
    groups = {}
    for record in records:
        groups.setdefault(record["workload"], []).append(record)
    return groups


def print_race(workload, records):
    """Of llama-server's settings, the one that turns out fastest is the one to beat."""
    fair, names = [it for it in records if not has_loop(it)] or records, list(records[0]["runs"])
    rows = []
    for name in names:
        plain = f"{name[:4]}, plain" if name.startswith(KINDS) else "greedy"
        same = [
            it["runs"][name]["tokens"] == it["runs"][plain]["tokens"]
            for it in records
            if plain in names
        ]
        rows.append(
            [name, f"{speed(fair, name):.1f}", f"{sum(same)} of {len(same)}" if same else ""]
        )
    titles = [f"{workload}: {len(fair)} prompts without loops", "tokens/s", "as without drafts"]
    print_table(titles, rows)
    for kind in KINDS:
        best = max((it for it in names if it.startswith(kind)), key=partial(speed, fair))
        for ours in ("hvd_tree", "hvd_tree, cold"):
            overall = speed(fair, ours) / speed(fair, best)
            print(f"{ours} over {best}: {overall:.2f}x, and by prompt {lead(fair, ours, best)}")


def main(
    model: str = typer.Argument("HuggingFaceTB/SmolLM2-360M-Instruct"),
    folder: Path = FOLDER,
    prompts: int = typer.Option(20, help="Held-out ones of each workload."),
    train_prompts: int = 100,
    tuning_prompts: int = 2,
    finalists: int = typer.Option(2, help="Settings that go on to the held-out prompts."),
    plain: bool = typer.Option(True, help="Whether llama-server without drafts goes on too."),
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
    for workload in tuned[KINDS[0]]:
        chosen = {
            f"{kind}, {name}": (kind, flags)
            for kind in KINDS
            for place, (name, flags) in enumerate(tuned[kind][workload].items())
            if place < finalists or (plain and name == "plain")
        }
        with ExitStack() as stack:
            contenders = start(stack, llama, run, chosen) | ours
            cases = [(*sample, contenders) for sample in run.samples("test", prompts, [workload])]
            key = digest([str(chosen), code_digest("hvd.engine.loop")])[:12]
            print_race(workload, race(cases, max_new_tokens, results / key))


if __name__ == "__main__":
    typer.run(command()(main))
