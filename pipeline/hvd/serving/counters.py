"""The server's Prometheus counters. docs/serving.md says how to read them."""

from collections.abc import Sequence

from prometheus_client import Counter, Gauge

from hvd.base.tree import Tree

_LABELS = ("source", "decoding")
DRAFTED = Counter("hvd_drafted_tokens", "Draft tokens that the target verified.", _LABELS)
PREDICTED = Counter("hvd_predicted_tokens", "How many of them were expected to pass.", _LABELS)
ACCEPTED = Counter("hvd_accepted_tokens", "How many of them passed.", _LABELS)
FAULTS = Counter("hvd_faults", "Steps in which drafting failed.")
OPEN_REQUESTS = Gauge("hvd_open_requests", "Requests with a state.", multiprocess_mode="livesum")


def count_draft(tree: Tree, path: Sequence[int], is_sampled: bool, head: str) -> None:
    sources = {node: tree.source_of(node) for node in range(1, len(tree))}
    for source in set(sources.values()):
        nodes = [node for node in sources if sources[node] == source]
        labels = head if source == "drafter" else source, "sampled" if is_sampled else "greedy"
        DRAFTED.labels(*labels).inc(len(nodes))
        PREDICTED.labels(*labels).inc(sum(tree.chances[node] for node in nodes))
        ACCEPTED.labels(*labels).inc(sum(node in path for node in nodes))
