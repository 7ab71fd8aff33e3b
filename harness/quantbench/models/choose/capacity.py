"""Each row's size and the requests that fit, as `plan` works them out."""

from dataclasses import replace

from quantbench.models.capacity.caches import rule_notes
from quantbench.models.capacity.footprint import STORED, Footprint, read_footprint
from quantbench.models.capacity.plan import Deployment, make_plan
from quantbench.models.choose.result import Capacity


class Planner:
    def __init__(self, model: str, deployment: Deployment, kv: str) -> None:
        self.deployment, self.kv = deployment, kv
        self.footprint = read_footprint(model, deployment.tp)
        # Those on the whole model. Sizing a format adds more, which `choose` words in its own way.
        self.notes = rule_notes(self.footprint.kv, deployment.engine, deployment.step_tokens) + self.footprint.notes

    def of_format(self, request: str) -> Capacity:
        return self._capacity(self.footprint, request)

    def of_stored(self, source: str) -> Capacity:
        return self._capacity(read_footprint(source, self.deployment.tp), STORED)

    def of_size(self, weights_bytes: int) -> Capacity:
        return self._capacity(replace(self.footprint, stored_bytes=weights_bytes), STORED)

    def _capacity(self, footprint: Footprint, weights: str) -> Capacity:
        (row,) = make_plan(footprint, self.deployment, [weights], [self.kv], None).rows
        return Capacity(row.weights_bytes, row.concurrency, row.fits is not False)
