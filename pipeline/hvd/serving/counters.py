"""The server's Prometheus counters. docs/serving.md says how to read them."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from prometheus_client import Counter, Gauge

_LABELS = ("source", "decoding")
DRAFTED = Counter("hvd_drafted_tokens", "Draft tokens that the target verified.", _LABELS)
PREDICTED = Counter("hvd_predicted_tokens", "How many of them were expected to pass.", _LABELS)
ACCEPTED = Counter("hvd_accepted_tokens", "How many of them passed.", _LABELS)
FAULTS = Counter("hvd_faults", "Steps in which drafting failed.")
OPEN_REQUESTS = Gauge("hvd_open_requests", "Requests with a state.", multiprocess_mode="livesum")


def count_draft(
    sources: Sequence[str], steps: Sequence[float], accepted: int, is_sampled: bool
) -> None:
    chances = list(accumulate(steps, mul))
    for source in set(sources):
        places = [place for place, each in enumerate(sources) if each == source]
        labels = source, "sampled" if is_sampled else "greedy"
        DRAFTED.labels(*labels).inc(len(places))
        PREDICTED.labels(*labels).inc(sum(chances[place] for place in places))
        ACCEPTED.labels(*labels).inc(sum(place < accepted for place in places))
