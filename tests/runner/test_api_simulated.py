"""`checked_benchmark` for a GPU that is not there."""

import json
import re

import pytest

TESTS = {"file": "tests/support/planted_callables.py"}


@pytest.fixture(scope="module")
def planted(outcomes_of):
    return outcomes_of(**TESTS)


@pytest.mark.parametrize(
    ("test", "outcome", "message"),
    [
        *((test, "passed", "") for test in ("right", "cuda_kernel", "nothing_is_left_patched")),
        *((test, "failure", "wrong result against the reference") for test in ("wrong", "wrong_the_second_time")),
        ("overrun", "failure", "scaled reads 1 element past the end of x (float32 [3, 70])"),
        ("own_assertion", "failure", "assert "),
        ("unknown_and_caught", "skipped", "does not know `pmevent 1`"),
        ("no_launch", "skipped", "it launches nothing through Triton or cuda_kernel"),
        ("extension", "skipped", "the CUDA extension planted cannot be simulated in pytest's own process"),
        ("stream", "skipped", "cannot be simulated in pytest's own process"),
        ("tensor_on_another_device", "skipped", "a tensor was made on meta before the test began"),
        ("target_that_is_not_simulated", "skipped", "timed only on a GPU of the sm100 family"),
    ],
)
def test_a_users_test_is_judged_on_the_simulated_gpu(planted, test, outcome, message):
    found, said = planted[0][f"test_{test}"]
    assert found == outcome, said
    assert message in said


def test_what_was_not_run_is_never_green_and_no_time_is_kept(outcomes_of, tmp_path):
    saved = tmp_path / "run.json"
    _, run, _ = outcomes_of("-k", "test_right or test_extension", f"--benchmark-json={saved}", **TESTS)
    assert "1 passed, 1 skipped" in run.output
    assert "not wholly checked: test_extension. In test_extension, the CUDA extension" in run.error_line()
    assert not re.search(r"\d ?(ms|us|µs|GB/s)\b", run.output)
    stored = json.loads(saved.read_text())
    assert stored["benchmarks"] == []
    assert stored["simulated"] == {"sm120": {"test_right": "passed", "test_extension": "not run"}}


def test_a_right_callable_is_green(outcomes_of):
    _, run, _ = outcomes_of("-k", "test_cuda_kernel", **TESTS)
    assert (run.code, "Cases that passed on a simulated sm70" in run.output) == (0, True), run.output
