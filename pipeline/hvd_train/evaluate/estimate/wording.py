"""An estimate's answer as a table and sentences, for the terminal and the report alike."""

from typing import Any

from hvd.base.constants import SERVED_DRAFT_TOKENS
from hvd_train.evaluate.estimate.serving import LONGER_DRAFTS, VLLM_OUTPUTS

Metrics = dict[str, Any]

_TREES = (
    f"Trees of up to {SERVED_DRAFT_TOKENS} tokens need HVD's built-in server or its decoder, since "
    "vLLM verifies only chains."
)


def with_interval(figures: Metrics, name: str, unit: str = "") -> str:
    low, high = figures[f"{name}_low"], figures[f"{name}_high"]
    return f"{figures[name]:.2f}{unit}" + ("" if low is None else f" ({low:.2f}-{high:.2f})")


def answer_table(metrics: Metrics) -> list[list[str]]:
    """Its first row is the header."""
    ours, suffix = metrics["serving"]["hvd"], metrics["serving"]["vllm_suffix"]
    columns = {
        "hvd serve" + ("" if ours["trained"] else ", untrained"): ours,
        **({"with trees": trees} if (trees := metrics["serving"].get("hvd_trees")) else {}),
        f"vLLM {suffix['version']} suffix": suffix,
        f"suffix, factor {LONGER_DRAFTS}": suffix["longer_drafts"],
    }
    rows = [["", *columns]]
    rows.append(
        ["tokens per step", *(with_interval(it, "tokens_per_step") for it in columns.values())]
    )
    for load in ours["concurrency"]:
        speedups = (
            with_interval(it["concurrency"][load], "speedup", "x") for it in columns.values()
        )
        rows.append([f"speed-up, {load} at once", *speedups])
    return rows


def explanation(metrics: Metrics) -> list[str]:
    conditions = metrics["serving_conditions"]
    costs = conditions["costs"]
    shares = (f"{share:.0%} at {load}" for load, share in conditions["prompt_share"].items())
    return [
        "Brackets are 90% intervals over sessions. A speed-up is that of whole requests, against "
        f"no speculation. suffix starts from the latest {VLLM_OUTPUTS:,} outputs, as many as it "
        "holds by default.",
        f"The prompt's share of a request's time with no speculation: {', '.join(shares)} at once.",
        f"Assumed costs, in passes over one token: {costs['token']:g} for each further token of a "
        f"draft or a prompt, and {1000 * costs['context_token']:.2g} for reading 1,000 tokens of "
        "context. Prefix caching is on. Set export.costs.token for your hardware; a CPU's is near "
        "0.06.",
        _proposer(metrics["serving"]["hvd"]["concurrency"], costs),
        *([_TREES] if "hvd_trees" in metrics["serving"] else []),
    ]


def _proposer(by_load: Metrics, costs: Metrics) -> str:
    if costs["proposer"] is not None:
        return f"HVD's own work on a request in a step is taken as {costs['proposer']:g} passes."
    micros = 1e6 * costs["pass_seconds"]
    timed = (f"{it['proposer_cost'] * micros:.0f} at {load}" for load, it in by_load.items())
    return (
        f"HVD's own work on a request in a step, in microseconds on one core here: "
        f"{', '.join(timed)} at once. A pass is assumed to take {micros / 1000:g} ms."
    )
