"""The other tests here prove nothing unless the device itself can fail."""

import pytest
import torch

from pretend_device import capture


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_it_refuses_a_mix_of_devices_and_counts_waits(device, state, mode):
    with mode():
        ours = torch.arange(4, device=device)
        for mix in (torch.add, lambda *parts: torch.cat(parts), lambda a, b: b[a]):
            with pytest.raises(RuntimeError, match="same device"):
                mix(ours, torch.arange(4))
        waiting = [ours.tolist, ours.cpu, ours[0].item, lambda: ours[ours > 1], lambda: ours[[0]]]
        waiting += [lambda: bool(ours[0]), lambda: torch.tensor([1], device=device)]
        for work in waiting:
            before = state.waits
            work()
            assert state.waits == before + 1
        torch.ones(4).to(device, non_blocking=True) * ours[ours]
        assert state.waits == before + 1


def test_it_counts_memory_and_runs_out(device, state):
    before, state.capacity = state.used, state.used + 1000
    part = torch.zeros(200, device=device)[:1]
    assert state.used == before + 800
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros(200, device=device)
    del part
    assert (state.used, state.peak) == (before, before + 800)


def test_a_graph_reads_its_tensors_again_but_not_its_python(device):
    given, factor = torch.ones(2, device=device), [2]
    replay = capture(lambda: [given * factor[0] + torch.arange(2, device=device)])
    given.fill_(10)
    factor[0] = 3
    assert replay()[0].tolist() == [20, 21]
    with pytest.raises(RuntimeError, match="cannot wait"):
        capture(lambda: [given * int(given[0])])
