"""The models that an engine runs. They learn nothing from requests, so tenants share them."""

from functools import cached_property
from typing import Any

from hvd.allocation.costs import PassCosts
from hvd.allocation.measured_costs import pass_costs
from hvd.allocation.policy import DrafterRole, Policy
from hvd.base.settings import CacheSettings, DraftSettings
from hvd.bundle.predictor import Predictor
from hvd.bundle.warm_cache import WarmCache
from hvd.drafters.companion import CompanionDrafter
from hvd.drafters.interface import Drafter
from hvd.drafters.kinds import find_drafter
from hvd.drafters.recycling import TokenRecycling
from hvd.engine.tenant import Tenant
from hvd.targets.model import Model


class Runtime:
    def __init__(
        self,
        model: Model,
        tokenizer: Any = None,
        predictor: Predictor | None = None,
        drafter: DraftSettings | None = None,
    ) -> None:
        self.model, self.tokenizer, self._predictor = model, tokenizer, predictor
        self.cache_settings, self.warm = CacheSettings(), WarmCache.empty(model.vocabulary)
        if predictor:
            predictor.check_tokens(model.vocabulary, tokenizer)
            bundle = predictor.bundle
            self.cache_settings, drafter = bundle.manifest.cache, drafter or bundle.drafter()
            self.warm = bundle.warm_cache(model.vocabulary)
        self.fallback = find_drafter(drafter or DraftSettings()).load(model, tokenizer)

    @cached_property
    def costs(self) -> PassCosts:
        return pass_costs(self.model)

    @cached_property
    def companion(self) -> Drafter:
        profile = self._predictor.bundle.manifest.sv if self._predictor else None
        assert profile
        return CompanionDrafter.load(profile, self.model, self.tokenizer)

    def drafter(self, role: DrafterRole | None) -> Drafter | None:
        if role is None or (role == "model" and isinstance(self.fallback, TokenRecycling)):
            return None
        return self.companion if role == "companion" else self.fallback

    def prepare(self, policy: Policy) -> None:
        """Loads and times what the policy needs now, so that no request waits for it."""
        self.drafter(policy.drafter)
        if policy.cuts == "always":
            _ = self.costs

    def new_tenant(self, learns: bool = True) -> Tenant:
        return Tenant(self.cache_settings, self.warm, learns)
