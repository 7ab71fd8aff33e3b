"""The cache of compiled code: damage, its bound, and a home that cannot be written."""

import os
from pathlib import Path

import pytest

from quantbench.files import cache
from quantbench.files.cache import cached_file, stand_ins_for_unwritable_caches
from quantbench.kernels import cpp
from quantbench.kernels.cpp import load_library

VARIABLES = "QUANTBENCH_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "FLASHINFER_WORKSPACE_BASE"


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in (*VARIABLES, "XDG_CACHE_HOME", "TRITON_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:5000], lambda data: b"", lambda data: data[:4096] + bytes(len(data) - 4096)],
    ids=["truncated", "emptied", "zeroed"],
)
def test_a_damaged_library_is_built_again(home, tmp_path, damage):
    (tmp_path / "core.cpp").write_text('extern "C" int answer() { return 42; }')
    path = cpp.build(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    assert load_library(tmp_path, {}).answer() == 42
    assert len(list((home / ".cache" / "quantbench").iterdir())) == 1


def test_the_files_used_longest_ago_go_first_and_others_are_left_alone(home, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 250)

    def get(name):
        return cached_file(f"{name}.bin", "recipe", lambda path: path.write_bytes(bytes(100)))

    first, second = get("first"), get("second")
    (notes := first.with_name("notes.txt")).write_bytes(bytes(1000))
    for age, path in enumerate((notes, first, second)):
        os.utime(path, (age, age))
    get("first")
    third = get("third")
    assert set(first.parent.iterdir()) == {first, third, notes}


def test_a_build_that_fails_leaves_nothing(home):
    def fail(path):
        path.write_text("half")
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        cached_file("a.bin", "recipe", fail)
    assert list((home / ".cache" / "quantbench").iterdir()) == []


def test_only_a_cache_that_cannot_be_written_is_moved(home, tmp_path, monkeypatch):
    assert stand_ins_for_unwritable_caches() == {}
    home.touch()  # below a file not even root can write
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    moved = stand_ins_for_unwritable_caches()
    assert set(moved) == set(VARIABLES) - {"TORCH_EXTENSIONS_DIR"}
    assert cached_file("a.bin", "recipe", Path.touch).parent == Path(moved["QUANTBENCH_CACHE_DIR"])


@pytest.mark.slow
def test_triton_and_cuda_cases_pass_in_a_home_that_cannot_be_written(home, tmp_path, command):
    home.touch()
    (scratch := tmp_path / "tmp").mkdir()
    selection = "-m", "sm120", "--shape=256x256", "--batch=1", "-k", "test_compiles and (triton_int4 or cuda_int4)"
    outcome = command("-m", "pytest", "bench/test_triton.py", *selection, TMPDIR=str(scratch))
    assert (outcome.code, "2 passed" in outcome.output) == (0, True), outcome.output
    assert list(scratch.glob("quantbench-*")) == []
