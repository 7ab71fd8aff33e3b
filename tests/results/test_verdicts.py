"""The gate's judgement, on simulated runs whose truth is known."""

import itertools
import json

import pytest
from typer.testing import CliRunner

from quantbench import InputError
from quantbench.cli import app
from quantbench.results.gate.baseline import Baseline
from quantbench.results.gate.history import History
from quantbench.results.gate.judge import Judge
from quantbench.results.gate.limits import Tolerances, read_tolerances
from quantbench.results.record import Record
from quantbench.results.run import Run
from quantbench.results.saved_run import write_run
from support.made_up_times import CASES, FakeMachine, judge_of
from support.samples import ROOT


def test_on_quiet_samples_three_percent_is_caught_and_unchanged_runs_pass():
    caught = false_alarms = 0
    for seed in range(40):
        machine = FakeMachine(0.005, seed)
        judge = judge_of(machine.run(), [machine.run() for _ in range(10)])
        caught += judge.judge(machine.record(CASES[0], 1.03)).outcome == "slower"
        false_alarms += any(judge.judge(record).outcome == "slower" for record in machine.run())
    assert caught >= 38
    assert false_alarms <= 2


def test_each_case_gets_the_limit_of_its_own_noise():
    machine = FakeMachine(0.005)
    runs = [[machine.record(CASES[0], noise=0.15), *machine.run()[1:]] for _ in range(20)]
    judge = judge_of(runs[0], runs[1:])
    restless, steady = (judge.judge(machine.record(name)) for name in CASES[:2])
    assert (restless.outcome, steady.outcome) == ("inconclusive", "same")
    assert restless.limit > 1.3
    assert steady.limit < 1.03


@pytest.mark.parametrize(
    ("planted", "load", "outcome"),
    [(1, 1.4, "same"), (1, 1.8, "same"), (1.25, 1.8, "slower"), (1.5, 1.8, "slower"), (1.5, 0.75, "slower")],
)
def test_the_machines_state_is_taken_out(planted, load, outcome):
    machine = FakeMachine(0.01)
    nights = [machine.run(load=load) for load in (1, 1.7, 1.1, 1.6, 1, 1.8)]
    verdict = judge_of(machine.run(), nights).judge(machine.record(CASES[0], planted, load))
    assert verdict.outcome == outcome
    assert verdict.ratio == pytest.approx(planted, rel=0.04)


def test_a_state_that_the_history_hardly_knows_leaves_a_case_inconclusive():
    machine = FakeMachine(0.01)
    nights = [machine.run(load=load) for load in (1, 1.05, 1, 1.8, 1, 1.02)]
    assert judge_of(machine.run(), nights).judge(machine.record(CASES[0], 1.25, 1.8)).outcome == "inconclusive"


def test_a_kernel_that_ignores_the_neighbour_is_learned_to():
    machine = FakeMachine(0.01, response=0.3)
    nights = [machine.run(load=load) for load in (1, 1.7, 1.1, 1.6, 1, 1.8, 1.2, 1.7)]
    verdict = judge_of(machine.run(), nights).judge(machine.record(CASES[0], 1.4, load=1.8))
    assert (verdict.outcome, verdict.ratio) == ("slower", pytest.approx(1.4, rel=0.05))


def test_a_kernel_that_memory_limits_is_excused_by_slow_memory_and_not_by_slow_arithmetic():
    like = json.loads((ROOT / "fixtures" / "runs" / "format2.json").read_text())["benchmarks"][0]["extra_info"]

    def record(factor, **slowed):
        yardsticks = {name: 1e-4 * slowed.get(name, 1) for name in ("vector", "scalar", "memory")}
        return FakeMachine(0.01).record(CASES[0], factor, **like | {"yardsticks": yardsticks, "bandwidth_share": 0.8})

    judge = judge_of([record(1)])
    assert judge.judge(record(1.5, memory=1.5)).ratio == pytest.approx(1, abs=0.05)
    assert judge.judge(record(1.5, vector=1.5)).ratio == pytest.approx(1.5, rel=0.05)


@pytest.mark.parametrize(("noise", "is_narrower"), [(0.06, True), (0.01, False)])
def test_more_attempts_narrow_the_limit_only_on_a_noisy_machine(noise, is_narrower):
    machine = FakeMachine(noise)
    judge = judge_of(machine.run(), [machine.run() for _ in range(10)])
    once, nine_times = (judge.judge(FakeMachine(noise).record(CASES[0], attempts=count)).limit for count in (1, 9))
    assert (nine_times < once) == is_narrower


def test_slow_drift_is_caught_against_the_accepted_run():
    machine = FakeMachine(0.01)
    judge = judge_of(machine.run(), [machine.run(1.01**night) for night in range(1, 15)])
    verdict = judge.judge(machine.record(CASES[0], 1.01**15))
    assert verdict.outcome == "slower"
    assert "It has crept up" in verdict.complaint


@pytest.mark.parametrize("nights", [1, 2, 4, 5, 12])
def test_a_regression_that_stays_in_the_history_is_not_learned_as_noise(nights):
    machine = FakeMachine(0.01)

    def regressed():
        return [machine.record(name, 1.15, verdict={"outcome": "slower"}) for name in CASES]

    judge = judge_of(machine.run(), [regressed() for _ in range(nights)])
    assert {judge.judge(record).outcome for record in regressed()} == {"slower"}


def test_no_noise_excuses_three_times_slower():
    machine = FakeMachine(0.02)
    judge = judge_of(machine.run(), [machine.run(noise=0.8) for _ in range(3)])
    assert judge.judge(machine.record(CASES[0], 3)).outcome == "slower"


def test_a_case_that_shared_its_core_is_inconclusive_not_slower():
    machine = FakeMachine(0.01)
    judge = judge_of(machine.run())
    assert judge.judge(machine.record(CASES[0], 1.9, waited=0.5)).outcome == "inconclusive"
    assert judge.judge(machine.record(CASES[0], 1.9, waited=0.0)).outcome == "slower"


def test_waiting_that_was_left_out_of_the_samples_excuses_nothing():
    machine = FakeMachine(0.01)
    assert judge_of(machine.run()).judge(machine.record(CASES[0], 1.25, waited=0.7, waits_left_out=True)).has_failed


def test_a_case_limit_is_tolerated_and_one_below_the_noise_is_inconclusive():
    machine = FakeMachine(0.02)
    judge = judge_of(machine.run(), **{"case": 0.01, "case0-": 0.6, "gone": 0.1})
    assert [judge.judge(machine.record(CASES[0], factor)).outcome for factor in (1.4, 1.8)] == ["same", "slower"]
    assert judge.judge(machine.record(CASES[1])).outcome == "inconclusive"
    assert judge.notes == ["the limit for 'gone' matches no case in the baseline"]


def test_limits_as_people_save_them(tmp_path):
    (tmp_path / "limits.toml").write_bytes(b'\xef\xbb\xbf# ours\r\n\r\n"[cpu*MLP_down" = "12.5 %"\r\n')
    limits = read_tolerances(None, tmp_path)
    assert [limits.of(f"test_linear[cpu-m-{shape}]") for shape in ("mlp_down", "attn_out")] == [0.125, None]


@pytest.mark.parametrize("text", ["a = 0.1", 'a = "0%"', 'a = "nan%"', "a = 10%", "[a]\nb = '1%'"])
def test_a_limit_that_could_be_misread_is_refused(tmp_path, text):
    (tmp_path / "limits.toml").write_text(text)
    with pytest.raises(InputError, match="10%"):
        read_tolerances(None, tmp_path)


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(base, head, *options):
        for day, records in enumerate([base, head], 1):
            write_run(tmp_path / f"{day}.json", Run(f"2026-01-0{day}", records=records))
        return CliRunner().invoke(app, ["compare", "1.json", "2.json", *options])

    return run


def test_compare_lists_the_worst_first_with_what_could_have_been_seen(compare):
    machine = FakeMachine(0.01)
    outcome = compare(machine.run(), machine.run(1.5)[::-1])
    assert outcome.exit_code == 1
    assert outcome.stdout.splitlines()[2].split()[::4] == [CASES[0], "slower"]
    assert "smallest slowdown that could be seen" in outcome.stdout
    assert compare(FakeMachine(0.01).run(), FakeMachine(0.01).run(0.5)).exit_code == 0


def test_compare_is_red_when_it_compared_nothing_or_the_run_had_a_failure(compare, tmp_path):
    machine = FakeMachine(0.01)
    for head in ([], [machine.record("other")], machine.run(cache="hot")):
        outcome = compare(machine.run(), head)
        assert (outcome.exit_code, "nothing was compared" in outcome.stdout) == (1, True)
    write_run(
        tmp_path / "2.json",
        Run(records=machine.run()[2:], failures={CASES[0]: "failed"}, skipped=[CASES[1], "other"]),
    )
    outcome = CliRunner().invoke(app, ["compare", "1.json", "2.json", "--json"])
    assert outcome.exit_code == 1
    assert json.loads(outcome.stdout)["failures"] == {CASES[0]: "failed", CASES[1]: "lost"}


@pytest.mark.parametrize(
    ("options", "message"), [(["--history=none"], "there is no none"), (["--limits=none"], "cannot read none")]
)
def test_compare_refuses_bad_input_in_one_line(compare, options, message):
    outcome = compare(FakeMachine(0.01).run(), FakeMachine(0.01).run(), *options)
    assert (outcome.exit_code, outcome.stderr.count("\n"), message in outcome.stderr) == (2, 1, True)


def test_a_run_and_its_own_copy_compare_nothing(compare, tmp_path):
    compare(FakeMachine(0.01).run(), [])
    (tmp_path / "2.json").write_bytes((tmp_path / "1.json").read_bytes())
    outcome = CliRunner().invoke(app, ["compare", "1.json", "2.json"])
    assert (outcome.exit_code, "is given twice" in outcome.stderr) == (2, True)


def test_a_mostly_inconclusive_comparison_says_so_first_and_can_fail(compare):
    machine = FakeMachine(0.01)
    runs = machine.run(), machine.run(waited=0.4)
    outcome = compare(*runs)
    assert (outcome.exit_code, outcome.stdout[:28]) == (0, "WARNING: mostly inconclusive")
    assert "this run was taken on a busy machine" in outcome.stdout
    assert compare(*runs, "--fail-inconclusive").exit_code == 1


def test_of_two_accepted_runs_with_one_number_the_later_one_counts():
    machine = FakeMachine(0.01)
    later = Run("2026-02-01", source="0002_a.json", records=machine.run())
    earlier = Run("2026-01-01", source="0002_b.json", records=machine.run(10))
    judge = Judge(Baseline([later, earlier]), History([]), Tolerances())
    assert judge.judge(machine.record(CASES[0], 10)).outcome == "slower"


@pytest.mark.parametrize("changed", [{"dtype": "bfloat16"}, {"activations": "int8/tensor"}, {"accumulate": "split"}])
def test_other_arithmetic_is_not_comparable(changed):
    machine, exact = FakeMachine(0.01), {"dtype": "float32", "accumulate": "float32"}
    verdict = judge_of(machine.run(**exact)).judge(machine.record(CASES[0], 0.5, **exact | changed))
    assert (verdict.outcome, next(iter(changed)) in verdict.complaint) == ("incomparable", True)


H100 = json.loads((ROOT / "fixtures" / "runs" / "h100-samples.json").read_text())["cases"]
WHOLE_SUITE = 5


def on_h100(number, factor=1.0):
    like = json.loads((ROOT / "fixtures" / "runs" / "format2.json").read_text())["benchmarks"][0]["extra_info"]
    like = {name: value for name, value in like.items() if name not in ("yardsticks", "waited", "levelled_noise")}
    return [
        Record.from_samples(
            name,
            [sample * factor for sample in case["runs"][number]],
            like | {"timer": "cuda-graph", "copies": case["copies"]},
        )
        for name, case in H100.items()
    ]


@pytest.mark.parametrize(("history", "least_caught"), [(0, 0.9), (3, 0.9)])
def test_on_an_h100_three_percent_is_caught_with_no_false_alarm(history, least_caught):
    unchanged, planted = [], []
    for accepted, judged in itertools.permutations(range(WHOLE_SUITE), 2):
        others = [number for number in range(WHOLE_SUITE) if number not in (accepted, judged)]
        judge = judge_of(on_h100(accepted), map(on_h100, others[:history]))
        unchanged += [judge.judge(record).outcome for record in on_h100(judged)]
        planted += [judge.judge(record).outcome for record in on_h100(judged, 1.03)]
    assert set(unchanged) == {"same"}
    assert planted.count("slower") >= least_caught * len(planted)


def test_a_case_that_skips_every_night_widens_no_limit():
    baseline = Baseline([Run("0", records=on_h100(0), skipped=["skips"])])
    judge = Judge(baseline, History([]), Tolerances(), selected={*H100, "skips"})
    assert judge.judge(on_h100(1, 1.03)[0]).outcome == "slower"


@pytest.mark.parametrize("accepted", range(WHOLE_SUITE))
def test_on_an_h100_the_same_cases_among_others_raise_no_alarm(accepted):
    history = History(
        Run(f"{number + 1}", records=on_h100(number)) for number in range(WHOLE_SUITE) if number != accepted
    )
    judge = Judge(Baseline([Run("0", records=on_h100(accepted))]), history, Tolerances(), selected={*H100, "another"})
    assert {judge.judge(record).outcome for record in on_h100(WHOLE_SUITE)} == {"same"}
