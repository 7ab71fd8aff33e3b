"""What the operations on a model's weights share: any format for float weights, and the stored one for the rest."""

from collections.abc import Sequence
from typing import Any

from quantbench.formats.schemes import FORMATS, is_variant_of, nearest_request, parse_request
from quantbench.operations.operation import Operation, Problem


class WeightOperation(Operation):
    """Its sites have `stored`, `tag` and `scheme`, as a model's own do."""

    formats = FORMATS

    def require_request(self, request: str) -> None:
        parse_request(request)

    def requests(self, site: Any, asked: Sequence[str]) -> Sequence[str]:
        requests = super().requests(site, asked)
        if site.stored is None:
            return requests
        is_selected = any(is_variant_of(site.stored.label, request) for request in requests)
        return [site.tag or site.stored.format] if is_selected else []

    def unasked_formats(self, sites: Sequence[Any], asked: Sequence[str]) -> list[str]:
        """Those that the sites are stored in, if --format leaves none of them a case."""
        if any(not site.stored or self.requests(site, asked) for site in sites):
            return []
        return list(dict.fromkeys(site.stored.format for site in sites))

    def scheme(self, problem: Problem) -> str:
        return problem.site.scheme(problem.request).label

    def synthetic_request(self, problem: Problem) -> str:
        return nearest_request(problem.site.stored) if problem.site.stored else problem.request
