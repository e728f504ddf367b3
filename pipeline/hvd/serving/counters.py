"""The server's Prometheus counters. docs/serving.md says how to read them."""

import numpy as np
from prometheus_client import Counter, Gauge

from hvd.allocation.outcomes import Ledger
from hvd.base.tree import DRAFT_SOURCES

_LABELS = ("source", "decoding")
DRAFTED = Counter("hvd_drafted_tokens", "Draft tokens that the target verified.", _LABELS)
PREDICTED = Counter("hvd_predicted_tokens", "How many of them were expected to pass.", _LABELS)
ACCEPTED = Counter("hvd_accepted_tokens", "How many of them passed.", _LABELS)
FAULTS = Counter("hvd_faults", "Steps in which drafting failed.")
OPEN_REQUESTS = Gauge("hvd_open_requests", "Requests with a state.", multiprocess_mode="livesum")


def count_drafts(ledger: Ledger, head: str = "drafter") -> None:
    """Takes over what the ledger has counted since the last call."""
    for is_sampled, source in zip(*np.nonzero(ledger.counts[:, :, 0]), strict=True):
        name = DRAFT_SOURCES[source]
        labels = head if name == "drafter" else name, "sampled" if is_sampled else "greedy"
        counts = ledger.counts[is_sampled, source].tolist()
        for counter, count in zip((DRAFTED, PREDICTED, ACCEPTED), counts, strict=True):
            counter.labels(*labels).inc(count)
    ledger.counts[:] = 0
