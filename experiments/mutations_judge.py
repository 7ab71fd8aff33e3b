"""What becomes of one mutant on one target. It runs in forks of a process that has run the original."""

import json
import os
import random
import re
import resource
import signal
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path

import torch
from mutations_checks import Checks, Step, build_cpp, preprocessed_lines
from mutations_rules import Mutation
from mutations_subjects import OTHER_LAYERS, SETUPS, Setup

from quantbench.errors import InputError, NotSimulated, Unsupported, first_line

_NOT_COMPILED = re.compile(r"does not compile|CompilationError|^at \d+:\d+:|PassManager::run failed", re.MULTILINE)
_MOST_GPU_BUILDS = 2  # setups that a change of device code is tried on, since each is compiled anew
_SECONDS_A_STEP = 30  # of CPU time, after which it has hung
_SPARE_BYTES = {False: 3 * 2**30, True: 16 * 2**30}  # by whether a probe maps 2^31 elements


class Judge:
    def __init__(self, target: str, kernels: Path, scratch: Path) -> None:
        self._checks, self._kernels, self._scratch = Checks(target, scratch), kernels, scratch
        self._setups, self._warm = SETUPS[target], set[Setup]()
        self._lines = {setup: defaultdict[str, set[int]](set) for setup in self._setups}
        self._outputs = {setup: list(self._checks.wider_outputs(setup, self._lines[setup])) for setup in self._setups}
        self._preprocessed = cache(preprocessed_lines)
        for setup in self._setups:
            self._run_original(self._checks.first_steps(setup))

    def takers(self, mutation: Mutation) -> list[Setup]:
        """Those that run or compile its line, or else its block."""
        path = self._kernels / mutation.file
        if path.suffix in (".h", ".cpp"):
            if self._checks.is_gpu or mutation.line not in self._preprocessed(path.parent)[str(path)]:
                return []
            op = "attention" if "attention" in mutation.file else "moe" if "moe" in mutation.file else "linear"
            return [setup for setup in self._setups if self._checks.case(setup).operation.name == op]
        for wanted in ([mutation.line], mutation.block):
            if found := [setup for setup in self._setups if self._lines[setup][str(path)].intersection(wanted)]:
                return random.Random(mutation.key).sample(found, len(found))
        return []

    def verdict(self, mutation: Mutation, is_first_target: bool, affected: str | None) -> dict[str, object]:
        """A GPU's slower checks run only if a result has changed, or on the setup that a reading says is `affected`."""
        checks, named = self._checks, self._named(affected) if affected and is_first_target else []
        takers = named or self.takers(mutation)
        is_gpu_code = checks.is_gpu and (mutation.is_jitted or not mutation.file.endswith(".py"))
        takers = takers[:_MOST_GPU_BUILDS] if is_gpu_code else takers
        if not takers:
            return {"outcome": "not reached"}
        if mutation.file.endswith((".h", ".cpp")) and (verdict := self._unless_built_anew(mutation)):
            return verdict
        first_takers = takers[:1] if is_gpu_code else takers
        if is_first_target and "step" in (first := self._forked(mutation, first_takers, checks.first_steps)):
            return first
        changes, is_new_code = {}, False
        for setup in takers:
            calls = 1 if is_gpu_code and (setup != takers[0] or not is_first_target) else None
            wider = self._forked(mutation, [setup], partial(self._compared, calls))
            is_new_code |= wider.get("is_new_code", True)
            if wider["outcome"] == "not compiled":
                return wider
            if change := wider.get("message") or wider.get("largest"):
                changes[setup] = change
                break
        if is_gpu_code and not (is_new_code or named):
            return {"outcome": "same code"}
        chosen = list(changes) or (named if checks.is_gpu else takers)
        found = {"changes": {setup.name: change for setup, change in changes.items()}}
        for setup in set(chosen) - self._warm:
            self._run_original([*checks.other_steps(setup), *checks.hazard_steps(setup)])
            self._warm.add(setup)
        stages = checks.other_steps, checks.hazard_steps
        rest = self._forked(mutation, chosen, *stages) if chosen else {"outcome": "survived"}
        return found | rest | {"checked": [setup.name for setup in chosen]}

    def _named(self, name: str) -> list[Setup]:
        """KERNEL/FORMAT, or KERNEL/FORMAT/LAYER. A linear kernel can be named with any format."""
        kernel, request, *layer = name.split("/")
        setup = next((own for own in self._setups if own.name == f"{kernel}/{request}"), Setup(kernel, request))
        if layer:
            setup = Setup(kernel, request, OTHER_LAYERS[layer[0]])
        if setup not in self._outputs:
            self._outputs[setup] = list(self._checks.wider_outputs(setup))
        return [setup]

    def _unless_built_anew(self, mutation: Mutation) -> dict[str, object] | None:
        sources = (self._kernels / mutation.file).parent
        original = build_cpp(self._scratch, sources)
        restore = self._apply(mutation)
        try:
            is_same = build_cpp(self._scratch, sources).read_bytes() == original.read_bytes()
        except InputError:
            return {"outcome": "not compiled"}
        finally:
            restore()
        return {"outcome": "same code"} if is_same else None

    def _run_original(self, steps: Iterable[Step]) -> None:
        for _, step in steps:
            try:
                step()
            except Unsupported as refusal:
                if isinstance(refusal, NotSimulated):
                    raise

    def _compared(self, calls: int | None, setup: Setup) -> Iterator[Step]:
        outputs = self._checks.wider_outputs(setup)

        def difference(original: torch.Tensor | None) -> float:
            """The largest relative L2 distance of a row. A refusal is no result."""
            output = next(outputs)
            if output is None or original is None or torch.equal(output, original):
                return 0.0
            rows = [tensor.double().flatten(1) for tensor in (output, original)]
            return float(((rows[0] - rows[1]).norm(dim=1) / rows[1].norm(dim=1).clamp(min=1e-300)).nan_to_num(9).max())

        return (("the wider calls", partial(difference, original)) for original in self._outputs[setup][:calls])

    def _apply(self, mutation: Mutation) -> Callable[[], object]:
        path = self._kernels / mutation.file
        path.write_text(mutation.applied_to(source := path.read_text()))
        return partial(path.write_text, source)

    def _forked(self, mutation: Mutation, setups: list[Setup], *stages: Callable[[Setup], Iterable[Step]]) -> dict:
        """Up to the first step that fails."""
        restore, (reading, writing) = self._apply(mutation), os.pipe()
        if not (child := os.fork()):
            try:
                self._run_mutant(mutation, setups, stages, partial(_send, writing))
            finally:
                os._exit(0)
        os.close(writing)
        with os.fdopen(reading) as pipe:
            last = json.loads(pipe.readlines()[-1])
        status = os.waitpid(child, 0)[1]
        restore()
        if "outcome" not in last:
            last["message"] = "it hung" if os.WTERMSIG(status) == signal.SIGPROF else "it crashed"
        return {"outcome": "hazard" if last.get("step", "").startswith("a hazard") else "caught"} | last

    def _run_mutant(self, mutation: Mutation, setups: list[Setup], stages: tuple, send: Callable[..., None]) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        is_far = self._checks.is_gpu and any(self._checks.case(setup).operation.name != "linear" for setup in setups)
        resource.setrlimit(resource.RLIMIT_AS, (mapped + _SPARE_BYTES[is_far],) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        known, largest = set(self._checks.launched), 0.0
        try:
            self._checks.import_again(mutation.file.partition("/")[0])
        except Exception:
            return send(outcome="not compiled")
        for setup, (name, step) in ((own, one) for stage in stages for own in setups for one in stage(own)):
            send(setup=setup.name, step=name)
            signal.setitimer(signal.ITIMER_PROF, _SECONDS_A_STEP)
            try:
                largest = max(largest, result if isinstance(result := step(), float) else 0.0)
            except Exception as error:
                if isinstance(error, Unsupported) and not isinstance(error, NotSimulated):
                    continue  # pytest skips the case
                is_compiled = not _NOT_COMPILED.search(f"{type(error).__name__}\n{error}")
                outcome = ("hazard" if name.startswith("a hazard") else "caught") if is_compiled else "not compiled"
                return send(outcome=outcome, setup=setup.name, step=name, message=first_line(error)[:200] or "error")
        send(outcome="survived", largest=largest, is_new_code=self._checks.launched != known)


def _send(pipe: int, **fields: object) -> None:
    os.write(pipe, json.dumps(fields).encode() + b"\n")
