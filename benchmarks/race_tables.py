"""Prints the race's records. A record is one prompt's runs, by contender."""

import statistics

from hvd_train.simulation.loops import ends_in_loop
from interleaving import print_table, ratio

HAND_RULES = ("drafter", "suffix", "frequency_hybrid")
WITHOUT_DRAFTER = "hvd_tree, no drafter"


def speed(records, name):
    runs = [record["runs"][name] for record in records]
    return sum(len(run["tokens"]) for run in runs) / sum(run["seconds"] for run in runs)


def lead(records, name, baseline):
    """Per token, since outputs may differ in half precision."""
    return ratio(
        {key: [1 / speed([r], key) for r in records] for key in (name, baseline)}, name, baseline
    )


def print_methods(records, suffix=""):
    """Tokens per second by workload. The leads are medians over prompts, with quartiles."""
    names = ["greedy"] * bool(suffix) + [
        name for name in records[0]["runs"] if name.endswith(" cold") == bool(suffix)
    ]
    by_workload, looping = {}, []
    for record in records:
        is_loop = ends_in_loop(record["runs"]["greedy"]["tokens"])
        (looping if is_loop else by_workload.setdefault(record["workload"], [])).append(record)
    means = {
        name: statistics.geometric_mean(speed(some, name) for some in by_workload.values())
        for name in names
    }
    rival = max((name for name in names if name.removesuffix(suffix) in HAND_RULES), key=means.get)
    tree, compared = f"hvd_tree{suffix}", ("greedy", "suffix", "hvd_tau6", rival, WITHOUT_DRAFTER)
    rivals = [name for name in names if name in compared]
    rows = [
        [label, len(some)]
        + [f"{speed(some, name):.1f}" for name in names]
        + [lead(some, tree, name) for name in rivals]
        for label, some in {**by_workload, "loops, apart": looping}.items()
        if some
    ]
    leads = (f"{means[tree] / means[name]:.3f}x" for name in rivals)
    rows.append(["geometric mean", "", *(f"{mean:.1f}" for mean in means.values()), *leads])
    print_table(["tokens/s", "prompts", *names, *(f"tree vs {name}" for name in rivals)], rows)
    cycles = {name: sum(record["runs"][name]["cycles"] for record in records) for name in names}
    print("Tokens per cycle:", {name: round(cycles["greedy"] / n, 2) for name, n in cycles.items()})
    trees = [record["runs"][tree] for record in records]
    accepted = sum(len(run["tokens"]) - run["cycles"] for run in trees)
    print(f"{tree} expected {sum(run['expected'] for run in trees):.0f} tokens and got {accepted}.")
    runs = [(record["runs"], name) for record in records for name in names]
    same = sum(each[name]["tokens"] == each["greedy"]["tokens"] for each, name in runs)
    print(f"{same} of {len(runs)} outputs equal greedy's.")


def print_peers(records):
    rows = []
    for name in dict.fromkeys(name for record in records for name in record["runs"]):
        some = [record for record in records if name in record["runs"]]
        same = sum(r["runs"][name]["tokens"] == r["runs"]["hvd_tree"]["tokens"] for r in some)
        looping = sum(ends_in_loop(record["runs"]["greedy"]["tokens"]) for record in some)
        speeds = (f"{speed(some, each):.1f}" for each in (name, "hvd_tree"))
        rows.append((name, len(some), looping, *speeds, lead(some, "hvd_tree", name), same))
    titles = ["peer", "prompts", "loops", "tokens/s", "hvd_tree's", "its lead", "same output"]
    print_table(titles, rows)
