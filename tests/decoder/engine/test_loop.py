import time

import pytest

from hvd import Decoder
from hvd.engine.loop import Engine
from hvd.requests.request import Request
from scripted import Scripted
from tiny import stock_greedy, tiny_model

PROMPTS = [[1, 2, 3, 1, 2], [9] * 30, [4, 5], [7]]


def engine_and_requests(model, rows, most=20, **options):
    decoder = Decoder(model, **options)
    requests = [Request(list(ids), decoder._runtime.model.rules_for(ids, most)) for ids in PROMPTS]
    return Engine(decoder._runtime, decoder._policy, decoder._tenant, rows), requests, decoder


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_requests_join_and_leave_between_steps(family, cheap_drafts):
    model = tiny_model(family, initializer_range=0.05)
    engine, (first, aborted, late, never), decoder = engine_and_requests(model, 2)
    engine.add(first)
    assert list(engine.step()) == [first]
    engine.add(aborted, never, late)
    assert list(engine.step()) == [first, aborted]
    engine.abort(aborted, never)
    assert list(engine.step()) == [first, late]
    while engine.step():
        pass
    engine.abort(first)
    assert [first.output, late.output] == [stock_greedy(model, PROMPTS[n], 20) for n in (0, 2)]
    assert aborted.output == stock_greedy(model, PROMPTS[1], len(aborted.output))
    assert (aborted.finish_reason, never.output, engine.requests) == (None, [], [])
    assert len(decoder._tenant.cache.outputs) == 3


def test_reading_the_prompt_is_no_cost_of_drafting(monkeypatch):
    engine, (request, *_), _ = engine_and_requests(tiny_model(), 1, method="drafter")
    now, costs = [0.0], []

    class SlowAtFirst(Scripted):
        def propose(self, requests):
            now[0] += 1 if now[0] else 1000
            return super().propose(requests)

    engine._admission.drafter = SlowAtFirst(PROMPTS[0], [255] * 20)
    propose = engine._propose
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    engine._propose = lambda *given: costs.append(propose(*given)) or costs[-1]
    engine.add(request)
    for _ in range(3):
        engine.step()
    assert [cost for _, cost in costs] == [0, 1, 1]
