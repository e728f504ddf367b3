"""Shows a few requests as the model sees them, and the text that is taken as their output."""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest

import numpy as np

from hvd.base.errors import printable
from hvd.cache.automaton import Ints
from hvd_train.common.config import Config
from hvd_train.prompts.encoding import BadRows
from hvd_train.prompts.summary import Summary
from hvd_train.prompts.turns import TurnEncoder
from hvd_train.workloads.conversation import BadRow
from hvd_train.workloads.reading import read_workload

_SPARE_ROWS = 200  # read beyond those that are shown, as some may be bad or out of order


def print_preview(config: Config, count: int) -> None:
    """Workloads take turns. Only the start of each is read, and nothing is written."""
    encoder = TurnEncoder.for_target(config)
    workloads = [_requests(config, name, encoder, count) for name in config.prompts.workloads]
    requests = filter(None, chain.from_iterable(zip_longest(*workloads)))
    for number, text in enumerate(islice(requests, count), 1):
        print(printable(f"=== Request {number}: {text}\n"))


def _requests(config: Config, name: str, encoder: TurnEncoder, count: int) -> list[str]:
    bad_rows = BadRows(name, config.prompts.strict, Summary())

    def described() -> Iterator[str]:
        prompt = np.empty(0, np.int32)
        workload = config.prompts.workloads[name]
        for row in read_workload(
            workload, config.prompts.root, count + _SPARE_ROWS, None, config.is_logged
        ):
            if isinstance(row, BadRow):
                bad_rows.add(row.source, row.reason)
                continue
            turns, problem = encoder.encode(row)
            if problem:
                bad_rows.add(row.source, problem)
            for turn in turns:
                prompt = np.concatenate([prompt[: turn.shared_prefix], turn.prompt_ids])
                output = "--- Output: the target writes it (traces.source=logged takes the log's)"
                if turn.logged_ids is not None:
                    output = _section("Output", turn.logged_ids, encoder)
                title = f"{row.source} ({row.format})"
                yield "\n".join([title, _section("Prompt", prompt, encoder), output])

    requests = list(islice(described(), count))
    bad_rows.report(any_usable=bool(requests) or not count)
    return requests


def _section(title: str, ids: Ints, encoder: TurnEncoder) -> str:
    text = encoder.chat.tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)
    return f"--- {title}, {len(ids):,} tokens\n{text}"
