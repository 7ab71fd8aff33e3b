"""Step tables are brought to one speed of the machine, and say how noisy they are."""

from dataclasses import replace

import pytest

from quantbench.report.case_table import case_sheets
from quantbench.report.rendering import as_text
from quantbench.report.step_table import operation_step_sheets, step_sheets
from quantbench.results.levelling import levelled
from quantbench.results.record import MachineState
from quantbench.results.steps import Step
from report.test_whole_step import cases_of, fake_records
from support.samples import TINY_LLAMA, write_json

COLD = "vector", "scalar", "memory"


@pytest.fixture
def layers(tmp_path):
    model = write_json(tmp_path / "tiny.json", TINY_LLAMA | {"model_type": "llama"})
    found = fake_records(cases_of(model, ("linear",), shapes=("attn_qkv", "attn_out")))
    return list({record.result.site: record for record in found}.values())


def timed(records, kernel, machine=1.0, own=1.0, yardsticks=COLD, share=0.0):
    """Fakes: the same work, at a moment when everything takes `machine` times as long."""
    return [
        replace(
            record,
            stats=replace(record.stats, median=record.seconds * machine * own),
            state=MachineState(dict.fromkeys(yardsticks, 1e-4 * machine)),
            kernel=replace(record.result, kernel=kernel, noise=0.01, bandwidth_share=share),
        )
        for record in records
    ]


def test_twins_agree_whenever_they_ran_and_a_slower_kernel_stays_slower(layers):
    records = timed(layers, "early") + timed(layers, "late", machine=1.8) + timed(layers, "slow", own=1.5)
    (sheet,) = operation_step_sheets(records)
    truth = Step(layers).seconds * 1e3
    assert [float(row[-1].split()[0]) for row in sheet.rows] == pytest.approx([truth, truth, 1.5 * truth], rel=0.005)
    assert "levelled for the CPU's speed, which moved 1.80x" in sheet.notes[-1]
    assert records[len(layers)].seconds == 1.8 * layers[0].seconds, "what is stored stays as it was measured"


def test_a_kernel_that_waits_for_memory_is_hardly_excused_by_slow_arithmetic(layers):
    def correction(share):
        usual, other = timed(layers, "usual", share=share), timed(layers[:1], "other", share=share)[0]
        busy = replace(other, state=MachineState(other.state.yardsticks | {"vector": 2e-4}))
        return busy.seconds / levelled([*usual, busy])[-1].seconds

    assert 1 < correction(share=1.0) < 1.1
    assert 1.7 < correction(share=0.1) < 2


def beside_traffic(layers, share, own):
    """A step at a quiet moment, and its twin's when reading from memory takes 1.5 times as long."""
    busy = [
        replace(record, state=MachineState(record.state.yardsticks | {"memory": 1.5e-4}))
        for record in timed(layers, "busy", own=own, share=share / own)
    ]
    records = levelled(2 * timed(layers, "quiet", share=share) + busy)
    return Step(records[: len(layers)]), Step(records[-len(layers) :])


@pytest.mark.parametrize(("share", "own"), [(0.95, 1.5), (0.05, 1.0)])
def test_memory_traffic_is_corrected_in_the_kernels_that_memory_limits(layers, share, own):
    quiet, busy = beside_traffic(layers, share, own)
    assert busy.seconds == pytest.approx(quiet.seconds, rel=0.01)


def test_traffic_that_is_not_corrected_counts_as_noise(layers):
    quiet, busy = beside_traffic(layers, share=0.05, own=1.0)
    assert busy.noise > 10 * quiet.noise


def test_one_sample_is_not_said_to_have_no_noise(layers):
    records = [replace(record, stats=replace(record.stats, rounds=1)) for record in timed(layers, "once")]
    assert operation_step_sheets(records)[0].notes[-1].startswith("Some cases have too few samples")


def test_levelling_a_part_again_changes_nothing(layers):
    once = levelled(timed(layers, "early") + timed(layers, "late", machine=1.8))
    assert levelled(once[:1]) == once[:1]


def test_every_table_marks_a_layer_that_was_timed_with_a_flush(layers):
    assert "flushed" not in as_text([*case_sheets(layers), *step_sheets(layers)])
    layers[0].result.flushed = True
    (cases,) = case_sheets(layers)
    assert [any(cell.endswith(" f") for cell in row) for row in cases.rows] == [True, False]
    assert f"Some cases of {layers[0].result.shape}, in" in as_text(step_sheets(layers))


def test_a_hot_run_is_not_levelled_and_still_shows_its_noise(layers):
    records = timed(layers[:1], "early", yardsticks=COLD[:2]) + timed(layers[:1], "late", 2, yardsticks=COLD[:2])
    assert levelled(records) == records
    assert operation_step_sheets(records)[0].notes[-1] == "Noise is +-2.0% for the middle step, and +-2.0% at worst."
