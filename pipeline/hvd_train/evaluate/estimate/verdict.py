"""Says in words whether serving would pay, and how far to trust that."""

from typing import Any

_WORTHWHILE = 1.05
_ENOUGH_SESSIONS = 10


def verdict(serving: dict[str, Any]) -> tuple[bool | None, str]:
    """Whether HVD pays, which is None where the calls do not tell, and a sentence."""
    ours, suffix = serving["hvd"]["concurrency"], serving["vllm_suffix"]
    everyones = (each["concurrency"] for each in (serving["hvd"], suffix, suffix["longer_drafts"]))
    if max(it["speedup"] for each in everyones for it in each.values()) < _WORTHWHILE:
        return False, "This will not pay: on these calls, no drafting gains 5% at any concurrency."
    if not serving["hvd"]["trained"]:
        return None, "Drafting pays on these calls. More sessions would tell if HVD beats suffix."
    gains = [load for load, figures in ours.items() if _least_gain(figures) >= _WORTHWHILE]
    if sure := [load for load in gains if _least_gain(ours[load], "_low") > 1]:
        return True, f"HVD should pay, and beat vLLM's suffix, at a concurrency of {_and(sure)}."
    if open_ := [load for load in ours if _least_gain(ours[load], "_high") >= _WORTHWHILE] or gains:
        return None, (
            f"Drafting pays. Whether HVD beats vLLM's suffix at a concurrency of {_and(open_)} is "
            "too close to call; more sessions would tell."
        )
    return False, "HVD will not pay here. Drafting does, but vLLM's own suffix gains about as much."


def _least_gain(figures: dict[str, Any], end: str = "") -> float:
    return min(float(figures[name + end] or 0) for name in ("speedup", "over_suffix"))


def _and(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def cautions(sessions: int, untrained_because: str | None) -> list[str]:
    notes = []
    if untrained_because:
        notes.append(
            f"No predictor was trained. {untrained_because} The calls were scored instead from an "
            "empty cache, and a hand rule stood in for HVD's predictor. A trained bundle and a "
            "warm cache usually do better."
        )
    if sessions == 1:
        notes.append(
            "The intervals are over the calls of one session, and say nothing of other sessions."
        )
    elif sessions < _ENOUGH_SESSIONS:
        notes.append(f"Only {sessions} sessions were scored, so take this as a rough guide.")
    return notes
