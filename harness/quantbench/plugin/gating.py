"""The gate, in place of pytest-benchmark's own comparing and saving, whose gaps docs/baselines.md lists."""

from collections.abc import Callable, Generator, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest

from quantbench.errors import InputError
from quantbench.gate.baseline import Baseline, accepted_runs, explain_no_baseline, named_runs
from quantbench.gate.history import History, recent_runs
from quantbench.gate.limits import Limits, read_limits
from quantbench.gate.runs import HISTORY, Record, add_run, rescue, write_run
from quantbench.gate.verdict import Judge, Verdict
from quantbench.measure.bandwidth import Ceiling
from quantbench.measure.devices import Device
from quantbench.plugin.options import as_usage_error
from quantbench.plugin.provenance import describe_session
from quantbench.plugin.suite import case_of, suite_of, target_of
from quantbench.resources import BENCH
from quantbench.saving import require_writable, require_writable_file, unfinished_saves

_GATE = pytest.StashKey["Gate"]()
_THEIR_DEFAULT_STORAGE = "file://./.benchmarks"
_THEIR_TABLE_OPTIONS = ("verbose", "columns", "histogram", "cprofile")


def gate_of(config: pytest.Config) -> "Gate":
    return config.stash[_GATE]


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    with as_usage_error():
        gate = config.stash[_GATE] = Gate(config)
    config.pluginmanager.register(gate, "quantbench-gate")

    # pytest-benchmark is configured next, and is left with nothing to compare or save.
    option = config.option
    option.benchmark_compare = []
    option.benchmark_save = option.benchmark_autosave = option.benchmark_json = option.benchmark_compare_fail = None
    option.benchmark_storage = f"file://{config.rootpath}"  # it creates this folder, so give it one that exists
    option.benchmark_quiet = not any(getattr(option, f"benchmark_{name}") for name in _THEIR_TABLE_OPTIONS)


class Gate:
    def __init__(self, config: pytest.Config) -> None:
        option = config.option
        self._config = config
        self._wanted: bool | str = option.benchmark_compare or False
        self._checks = option.benchmark_compare_fail or []
        self._save, self._autosave = option.benchmark_save, option.benchmark_autosave
        self._json: Path | None = option.benchmark_json
        self.storage = _storage(config)

        self.judge = Judge(Baseline([]), History([]), Limits())
        self.ceilings: Mapping[Device, Ceiling] = {}
        self.records: list[Record] = []
        self.verdicts: dict[str, Verdict] = {}
        self._failures: dict[str, str] = {}  # of the cases that left no time: saved, so that no report hides them
        self._skipped: list[str] = []
        self._has_finished = False
        self.saved: list[Path] = []
        self.complaints: list[str] = []  # each makes the run fail
        self._refuse_what_cannot_work(option.benchmark_compare)

    @property
    def is_comparing(self) -> bool:
        return bool(self._wanted)

    @property
    def is_accepting(self) -> bool:
        return bool(self._save)

    @property
    def _is_saving(self) -> bool:
        return bool(self._save or self._autosave or self._json)

    @property
    def notes(self) -> list[str]:
        uses_storage = self.is_comparing or self._save or self._autosave
        return self.judge.notes + (unfinished_saves(self.storage) if uses_storage else [])

    @property
    def baseline(self) -> Baseline:
        return self.judge.baseline

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not self.is_comparing or not session.items or self._config.option.collectonly:
            return
        suite = suite_of(self._config)
        conditions: dict[str, Mapping[str, Any]] = {}  # of the selected cases that can be timed here
        absent: dict[str, None] = {}
        for item in session.items:
            if "benchmark" not in getattr(item, "fixturenames", ()):
                continue
            if device := suite.machine.device_for(target_of(item)):
                conditions[item.name] = suite.timing.conditions(device) if case_of(item) else {"device": device.key}
            else:
                absent[target_of(item)] = None
                self._failures[item.name] = "lost"
        for target in absent:
            self.complaints.append(
                f"no {target} GPU, so nothing of {target} was compared ({suite.machine.why_not(target)}). "
                f"Run `pytest -m {suite.machine.own_target} --benchmark-compare` here, "
                f"or `pytest -m {target}` alone for the checks that need no GPU"
            )
        if conditions:
            with as_usage_error():
                self._load_baseline(conditions)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        yield  # a case that failed raises here, and so is never recorded
        benchmark = getattr(item, "funcargs", {}).get("benchmark")
        if benchmark is None or not benchmark.stats:
            return
        record = benchmark.stats.as_dict(include_data=True)
        # Neither may hold a path: the root folder differs from one way of starting pytest to the next.
        record |= {"fullname": f"{item.path.name}::{item.name}", "params": {"id": record["param"]}}
        record["extra_info"].setdefault("device", suite_of(self._config).machine.cpu.key)
        self.records.append(record)
        if self.is_comparing:
            verdict = self.verdicts[item.name] = self.judge.judge(record)
            record["extra_info"]["verdict"] = verdict.as_stored()
            if verdict.complaint:
                pytest.fail(verdict.complaint, pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.skipped and item.name in self.baseline:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "an expected failure"
            report.outcome, report.when = "failed", "call"
            report.longrepr = f"the baseline has this case, and it now skips ({reason.removeprefix('Skipped: ')})"
            vars(report).pop("wasxfail", None)
            self._failures[item.name] = "lost"
        elif report.failed and item.name not in self.verdicts:
            self._failures[item.name] = "failed"
        elif report.skipped:
            self._skipped.append(item.name)
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._config.option.collectonly or session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        self.save()
        compared = any(verdict.ratio is not None for verdict in self.verdicts.values())
        if self.is_comparing and not compared and not self.complaints:
            self.complaints.append("nothing was compared: select cases that are timed here and are in the baseline")
        # Without a GPU, --benchmark-save alone is how compiler figures are stored. The other two want timings.
        wants_times = self._autosave or self._json or (self._save and not self.saved)
        if wants_times and not self.records:
            self.complaints.append("no time was saved, since no case was both right and timed")
        if self.complaints and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _refuse_what_cannot_work(self, compare: object) -> None:
        option = self._config.option
        if compare == "":
            raise InputError("--benchmark-compare= is empty: name a run, or drop the equals sign")
        if self._checks and not self.is_comparing:
            raise InputError("--benchmark-compare-fail compares nothing on its own: add --benchmark-compare")
        is_disabled = option.benchmark_skip or (option.benchmark_disable and not option.benchmark_enable)
        needs_times = self.is_comparing or self._is_saving
        if is_disabled and needs_times:
            raise InputError("with timing off there is nothing to compare or save: drop --benchmark-disable or -skip")
        if getattr(option, "dist", "no") != "no" and (needs_times or (not is_disabled and _runs_suite(self._config))):
            raise InputError("xdist switches timing off: drop -n, or add --benchmark-disable to check accuracy alone")
        if self._save or self._autosave:
            require_writable(self.storage)
        if option.benchmark_histogram and not (find_spec("pygal") and find_spec("pygaljs")):
            raise InputError("--benchmark-histogram needs pygal: pip install 'pytest-benchmark[histogram]'")
        if self._json:
            require_writable_file(self._json)

    def _load_baseline(self, conditions: Mapping[str, Mapping[str, Any]]) -> None:
        devices = list(dict.fromkeys(str(each["device"]) for each in conditions.values()))
        if isinstance(self._wanted, str):
            runs, lacking = named_runs(self.storage, devices, self._wanted), []
        else:
            runs = accepted_runs(self.storage, devices)
            lacking = [device for device in devices if not accepted_runs(self.storage, [device])]
        history = History(recent_runs(self.storage / device for device in devices))
        self.judge = Judge(Baseline(runs), history, read_limits(self._config.option.limits, self.storage), self._checks)

        entries = {name: entry for name, each in conditions.items() if (entry := self.baseline.find(name, each))}
        differences = [entry.differences(conditions[name]) for name, entry in entries.items()]
        if lacking:
            complaint = explain_no_baseline(self.storage, lacking[0])
        elif not entries:
            complaint = (
                f"nothing to compare: the selected cases are all new, such as {next(iter(conditions))}: "
                "accept them with --benchmark-save=NAME"
            )
        elif all(differences):
            complaint = f"the baseline is not comparable ({differences[0]}): match it, or accept a run like this one"
        else:
            return
        if not self._is_saving:
            raise InputError(complaint)  # now, not after minutes of timing
        self.complaints.append(complaint)

    def _add_bandwidth_shares(self) -> None:
        # At the end, because a ceiling rises when a kernel outruns it and the probes then do better.
        ceilings = {device.key: ceiling for device, ceiling in self.ceilings.items()}
        for info in (record["extra_info"] for record in self.records):
            if "gbps" in info and (ceiling := ceilings.get(info["device"])):
                info |= ceiling.share_of(info["gbps"])

    def save(self) -> None:
        """Once, with the records so far."""
        if self._has_finished:
            return
        self._has_finished = True
        self._add_bandwidth_shares()
        if not (self._is_saving and (self.records or self._failures)):
            return
        run = describe_session(self._config, self.ceilings) | {"failures": self._failures, "skipped": self._skipped}
        saves: list[Callable[[], Path]] = []
        # A run of failures alone is no baseline, but without it a report would show the last good one.
        machine = suite_of(self._config).machine
        devices = [record["extra_info"]["device"] for record in self.records] or [(machine.gpu or machine.cpu).key]
        for device in dict.fromkeys(devices):
            own = run | {"benchmarks": [r for r in self.records if r["extra_info"]["device"] == device]}
            places = {
                self.storage / device: self.records and self._save,
                self.storage / device / HISTORY: self._autosave,
            }
            saves += [partial(add_run, folder, name, own) for folder, name in places.items() if name]
        whole = run | {"benchmarks": self.records}
        saves += [partial(write_run, self._json, whole)] if self._json else []
        problems = []
        for save in saves:
            try:
                self.saved.append(save())
            except InputError as error:
                problems.append(str(error))
        if problems:
            self.complaints.append(problems[0] + rescue(whole))


def _storage(config: pytest.Config) -> Path:
    given = config.option.benchmark_storage
    if given == _THEIR_DEFAULT_STORAGE:
        return config.rootpath / "baselines"
    if "://" in given.removeprefix("file://"):
        raise InputError("--benchmark-storage must be a folder: quantbench keeps its baselines in files")
    return Path(given.removeprefix("file://")).expanduser()


def _runs_suite(config: pytest.Config) -> bool:
    paths = [Path(argument.partition("::")[0]).resolve() for argument in config.args]
    return any(path.is_relative_to(BENCH) or BENCH.is_relative_to(path) for path in paths)
