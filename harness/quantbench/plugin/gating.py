"""The gate, in place of pytest-benchmark's own comparing and saving. docs/run-the-suite/baselines.md says why."""

import json
from collections.abc import Generator, Mapping, Set
from contextlib import ExitStack
from pathlib import Path

import pytest

from quantbench.errors import InputError
from quantbench.files.interrupts import terminating_gently, uninterrupted
from quantbench.files.saving import unfinished_saves
from quantbench.files.schema import WrongField
from quantbench.plugin.failed_cases import TO_REPLAY, failure_message, failure_place
from quantbench.plugin.failures import replay_words
from quantbench.plugin.gate_options import comparing_options, destinations
from quantbench.plugin.options import as_usage_error, is_xdist_worker
from quantbench.plugin.scope import scope_of
from quantbench.plugin.suite import case_of, suite_of, target_of, uses
from quantbench.plugin.work_gate import COUNTED, WorkGate
from quantbench.results.conditions import Conditions
from quantbench.results.failure_details import fault_line_in, shared_command
from quantbench.results.failures import FailedKernels, failed_kernels
from quantbench.results.gate.baseline import Baseline, accepted_runs, explain_no_baseline, explain_no_match, named_runs
from quantbench.results.gate.gone import GoneCase, accepted_baseline, complaint_about, gone_cases, unasked_cases
from quantbench.results.gate.history import History, recent_runs
from quantbench.results.gate.judge import Judge
from quantbench.results.gate.limits import Tolerances, read_tolerances
from quantbench.results.gate.warnings import warnings_about
from quantbench.results.record import Record, grouped, kernel_records
from quantbench.results.run import Commit, CompilerChange, DeviceInfo, Failure, Run, as_reason
from quantbench.results.saved_run import read_run
from quantbench.results.verdict import Verdict, doubt_about
from quantbench.results.work import CountedCase
from quantbench.runner.cases.case import Case
from quantbench.runner.devices import Device
from quantbench.runner.doctor import package_versions
from quantbench.runner.recording import CaseMetrics, backend_versions, conditions_of

_GATE = pytest.StashKey["Gate"]()
FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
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
        self._to, self._comparing_options = destinations(config), comparing_options(config)
        self.storage = self._to.storage
        self.is_comparing, self.is_accepting = bool(self._wanted), bool(self._to.accepted)

        self.judge = Judge(Baseline([]), History([]), Tolerances())
        self.work = WorkGate(config, self.storage, self._wanted)
        self.run = Run(complete=False)  # so far. `as_run` completes it
        self.verdicts: dict[str, Verdict] = {}
        self.gone: list[GoneCase] = []
        self.unasked: list[str] = []
        self._gone_reasons: dict[str, str] = {}  # of those that fail the run
        self.started = 0  # cases
        self._has_finished = False
        self._warnings: list[str] = []
        self.compiler_changes: list[CompilerChange] = []
        self.saved: list[Path] = []
        self.complaints: list[str] = []  # each makes the run fail
        uses_storage = self.is_comparing or self._to.accepted or self._to.history
        self._killed_saves = unfinished_saves(self.storage) if uses_storage else []  # now, since a save clears them

    @property
    def notes(self) -> list[str]:
        return self._warnings + self.judge.notes + self.work.notes + self._killed_saves

    @property
    def failed_kernels(self) -> FailedKernels:
        return failed_kernels(self.run.failures, suite_of(self._config).faults)

    def has_run_to_the_end(self, session: pytest.Session) -> bool:
        """Neither interrupted, nor stopped early by -x or for want of workers."""
        return session.exitstatus in FINISHED and self.started >= len(session.items)

    def pytest_runtest_logstart(self) -> None:
        self.started += 1

    def note_metrics(self, case: Case, device: Device, metrics: CaseMetrics) -> None:
        findings = suite_of(self._config).findings
        findings.metrics.append((device, metrics))
        if case.kernel.backend.name not in findings.backends:
            findings.backends |= backend_versions([case.kernel])

    def give_verdict(self, record: Record) -> None:
        if self.is_comparing:
            record.verdict = self.verdicts[record.name] = self.judge.judge(record)

    def give_work_verdict(self, case: CountedCase) -> None:
        if self.is_comparing:
            case.verdict = self.work.verdicts[case.name] = self.work.judge.judge(case)

    @property
    def judged(self) -> Set[str]:
        return self.verdicts.keys() | self.work.verdicts.keys()

    @property
    def _ceilings(self) -> dict[Device, CaseMetrics]:
        """The highest of each device."""
        return dict(sorted(suite_of(self._config).findings.metrics, key=lambda pair: pair[1].ceiling_gbps))

    def pytest_sessionstart(self) -> None:
        handler = ExitStack()
        handler.enter_context(terminating_gently())
        self._config.add_cleanup(handler.close)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not session.items or self._config.option.collectonly:
            return
        self.run.scope = scope_of(session)
        if not self.is_comparing:
            return
        suite = suite_of(self._config)
        conditions: dict[str, Conditions] = {}  # of the selected cases that can be timed here
        absent: dict[str, list[pytest.Item]] = {}
        for item in session.items:
            if not uses(item, "benchmark"):
                continue
            if not (device := suite.machine.device_for(target_of(item))):
                absent.setdefault(target_of(item), []).append(item)
            elif (case := case_of(item)) and not case.problem.refusal():
                conditions[item.name] = conditions_of(case, device, suite.timing)
            else:
                conditions[item.name] = Conditions(device.key)  # the rest shows when it has run
        with as_usage_error():
            self.work.load(absent)
            self.complaints += self.work.complaints
            if conditions:
                self._load_baseline(conditions)
            else:  # for its notes on the limits
                work = self.work.judge
                self.judge = Judge(Baseline([]), History([]), work.tolerances, counted=work.baseline.entries)
        for item in self.work.lost:
            self.note_failure(item, "lost", suite.machine.why_not(target_of(item)))
        for baseline in (self.judge.baseline, self.work.judge.baseline):
            self.gone += gone_cases(baseline, self.run.scope)
            self.unasked += unasked_cases(baseline, self.run.scope)
        if not self._config.option.allow_unchecked:
            self._gone_reasons = {case.name: f"its {case.what} is gone" for case in self.gone if case.is_selected}
        if self._gone_reasons:
            self.complaints.append(complaint_about(list(self._gone_reasons)))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        yield  # a case that failed raises here, and so is never recorded
        if case := item.stash.get(COUNTED, None):
            self.run.counted.append(case)
            self.give_work_verdict(case)
            if case.verdict and case.verdict.outcome == "more work":
                self._note_replay(item, self._comparing_options)
                pytest.fail("\n".join([str(case.verdict.complaint), *case.verdict.grown]), pytrace=False)
        benchmark = getattr(item, "funcargs", {}).get("benchmark")
        if benchmark is None or not benchmark.stats:
            return
        entry = benchmark.stats.as_dict(include_data=True)
        # Neither may hold a path: the root folder differs from one way of starting pytest to the next.
        entry |= {"fullname": f"{item.path.name}::{item.name}", "params": {"id": entry["param"]}}
        entry["extra_info"] = json.loads(json.dumps(entry["extra_info"], default=str, skipkeys=True))  # as if saved
        entry["extra_info"].setdefault("device", suite_of(self._config).machine.cpu.key)
        try:
            record = Record.from_stored(entry)
        except WrongField as error:
            if not (self.is_comparing or self._to.any):
                return
            pytest.fail(
                f"its result cannot be kept, since {error}: docs/reference/reports.md lists our fields", pytrace=False
            )
        self.run.records.append(record)
        self.give_verdict(record)
        if record.verdict and record.verdict.complaint:
            self._note_replay(item, self._comparing_options)
            pytest.fail(record.verdict.complaint, pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if item.name in self.run.disturbed:
            return report
        if report.skipped and (item.name in self.judge.baseline or item.name in self.work.judge.baseline):
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "an expected failure"
            report.outcome, report.when = "failed", "call"
            report.longrepr = f"the baseline has this case, and it now skips ({reason.removeprefix('Skipped: ')})"
            vars(report).pop("wasxfail", None)
            self.note_failure(item, "lost", report.longrepr)
        elif report.failed and item.name not in self.judged:
            self.note_failure(item, "failed", failure_message(report).partition(TO_REPLAY)[0], failure_place(report))
        elif report.skipped:
            self.run.skipped.append(item.name)
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_idle = self._config.option.collectonly or is_xdist_worker(self._config)
        if is_idle or session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        self.save(self.has_run_to_the_end(session))
        self.complaints[:0] = suite_of(self._config).faults
        compared = any(verdict.ratio is not None for verdict in self.verdicts.values())
        if self.is_comparing:
            self.complaints += self.work.closing_complaints(self.run.counted, is_failing=bool(self.complaints))
        if self.is_comparing and not (compared or self.work.verdicts or self.complaints):
            self.complaints.append("nothing was compared: select cases that are timed here and are in the baseline")
        doubt = doubt_about(self.verdicts.values(), len(self.run.disturbed))
        if doubt and self._config.option.fail_inconclusive:
            self.complaints.append(doubt)
        # Without a GPU, --benchmark-save stores compiler figures, and --benchmark-json keeps what the checks found.
        wants_times = self._to.any and not (suite_of(self._config).has_simulated and self.saved)
        if self._to.history and not self.work.is_enough_history(self.run.counted):
            wants_times = True
        if wants_times and not self.run.records:
            self.complaints.append("no time was saved, since no case was both right and timed")
        if self.complaints and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def save(self, is_complete: bool) -> None:
        """Once, with the records so far. Under -n, only the controller saves."""
        if self._has_finished or is_xdist_worker(self._config):
            return
        self._has_finished, self.run.complete = True, is_complete
        # At the end, because a ceiling rises when a kernel outruns it and the probes then do better.
        ceilings = {device.key: metrics.ceiling_gbps for device, metrics in self._ceilings.items()}
        timed = kernel_records(self.run.records)
        by_type = grouped(timed, lambda record: (str(record.conditions.device), record.result.compute_type))
        for (device_key, _), alike in by_type.items():
            tflops = max(record.result.ceiling_tflops or 0 for record in alike) or None
            for record in alike:
                record.result.set_ceilings(ceilings.get(device_key, record.result.ceiling_gbps), tflops)
        if not (self.is_comparing or self._to.any):
            return
        with uninterrupted():
            run, machine = self.as_run(), suite_of(self._config).machine
            self._warnings = warnings_about(run, self.judge.bases)
            run.notes = [*(f"ERROR: {complaint}" for complaint in suite_of(self._config).faults), *self._warnings]
            if not (self.run.records or self.run.failures or suite_of(self._config).has_simulated):
                return
            saved, complaints = self._to.save(run, (machine.gpu or machine.cpu).key)
            self.saved += saved
            self.complaints.extend(complaints)

    def as_run(self) -> Run:
        run = self.run.taken_now()
        commit = self._config.hook.pytest_benchmark_generate_commit_info(config=self._config)
        run.commit_info = Commit(commit.get("id"), commit.get("time"), commit.get("dirty"))
        run.gone, run.reasons = list(self._gone_reasons), run.reasons | self._gone_reasons
        run.failures = run.failures | dict.fromkeys(run.gone, "lost")
        run.bases = [base.label for base in (*self.judge.bases, *self.work.judge.bases)]
        run.compiler_changes = self.compiler_changes
        by_target = grouped(suite_of(self._config).findings.simulated, lambda case: case.target)
        run.simulated = {target: {case.name: case.outcome for case in own} for target, own in by_target.items()}
        findings = suite_of(self._config).findings
        run.hazards, run.gaps = (list(dict.fromkeys(map(as_reason, own))) for own in (findings.hazards, findings.gaps))
        run.machine_info.packages |= package_versions()
        run.machine_info.backends = suite_of(self._config).findings.backends
        for device, metrics in self._ceilings.items():
            run.machine_info.devices[device.key] = DeviceInfo(
                device.name, device.target, device.cache_bytes, metrics.ceiling_gbps, metrics.ceiling_probe
            )
        return run

    def note_failure(self, item: pytest.Item, failure: Failure, message: str, place: str = "") -> None:
        """Of a case that left no time. It is saved, so that no report hides it."""
        self.run.failures[item.name], self.run.reasons[item.name] = failure, as_reason(message)
        if failure == "failed" and not uses(item, "benchmark"):
            self.run.untimed_checks.append(item.name)
        if line := fault_line_in(f"{message}\n{place}", self._config.invocation_params.dir):
            self.run.fault_lines[item.name] = line
        self._note_replay(item, self._comparing_options if failure == "lost" else [])

    def _note_replay(self, item: pytest.Item, gate_options: list[str]) -> None:
        words = replay_words(item, gate_options)
        self.run.replays[item.name] = shared_command(words, self._config.invocation_params.dir)

    def _load_baseline(self, conditions: Mapping[str, Conditions]) -> None:
        devices = list(dict.fromkeys(str(here.device) for here in conditions.values()))
        if isinstance(self._wanted, str) and not self.work.asks_only_for_work:
            paths, lacking = named_runs(self.storage, devices, self._wanted), []
        else:
            paths = accepted_runs(self.storage, devices)
            lacking = [device for device in devices if not accepted_runs(self.storage, [device])]
        history = History.read(recent_runs(self.storage / device for device in devices))
        tolerances = read_tolerances(self._config.option.limits, self.storage)
        baseline, counted = accepted_baseline(map(read_run, paths)), self.work.judge.baseline.entries
        self.judge = Judge(baseline, history, tolerances, self._checks, set(conditions), counted)

        complaint = explain_no_baseline(self.storage, lacking[0]) if lacking else explain_no_match(baseline, conditions)
        if not complaint:
            return
        if not self._to.any:
            raise InputError(complaint)  # now, not after minutes of timing
        self.complaints.append(complaint)
