"""A kernel case's record, as the tables read it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from quantbench.gate.runs import Record

Result = dict[str, Any]  # extra_info, with the case's "name" and its median "seconds"
Key = TypeVar("Key", bound=Hashable)


def kernel_results(records: Iterable[Record]) -> list[Result]:
    return [_flat(record) for record in records if "model_sites" in record["extra_info"]]


def results_of_kind(records: Iterable[Record], kind: str) -> list[Result]:
    return [_flat(record) for record in records if record["extra_info"].get("kind") == kind]


def _flat(record: Record) -> Result:
    return {**record["extra_info"], "name": record["name"], "seconds": record["stats"]["median"]}


def grouped(results: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    """In order of first appearance."""
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return dict(groups)


def step_seconds(results: Iterable[Result]) -> float:
    return sum(result["seconds"] * result["calls_per_step"] for result in results)


def missing_sites(results: list[Result]) -> list[str]:
    measured = {result["site"] for result in results}
    return [site for site in results[0]["model_sites"] if site not in measured]


def manner(result: Result) -> tuple[Any, ...]:
    """Times that differ in any of these must not be added up, or share a table."""
    return tuple(result.get(name) for name in ("device", "timer", "cache", "threads"))
