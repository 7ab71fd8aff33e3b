"""The rules of experiments/mutations.py."""

import ast
import runpy

from support.samples import ROOT

mutations_of = runpy.run_path(str(ROOT / "experiments" / "mutations_rules.py"))["mutations_of"]

CUDA = """#define TWO 1 + 1
template <int N> __global__ void f(const float* x, size_t n) {
    __syncthreads();  // a < b
    if (n > 0x18) return;
    sum += fminf(x[i], 0.5f);
    prefetch(x + 64);
}
"""
TRITON = '''@triton.jit
def f(x, k: int | None):
    """1 + 1"""
    tl.store(x, y.to(tl.int64), mask=inside)

def g(k):
    if k > 3:
        raise Unsupported("why")
    return max(k, (k) // j)
'''


def changes(file, source):
    return sorted((mutation.rule, mutation.after.partition("  //")[0]) for mutation in mutations_of(file, source))


def test_each_rule_changes_cuda_code_and_no_comment_macro_pointer_or_prefetch():
    assert changes("f.cu", CUDA) == [
        ("arithmetic", "sum = fminf(x[i], 0.5f);"),
        ("constant", "if (n > 0x10) return;"),
        ("constant", "sum += fminf(x[i], 0.53125f);"),
        ("dropped mask", "if (false) return;"),
        ("dropped statement", ";"),
        ("dropped wait", ";"),
        ("min and max", "sum += fmaxf(x[i], 0.5f);"),
        ("narrowed type", "template <int N> __global__ void f(const float* x, int n) {"),
        ("relational", "if (n >= 0x18) return;"),
    ]


def test_each_rule_changes_python_code_and_no_text_annotation_or_refusal():
    assert changes("f.py", TRITON) == [
        ("arithmetic", "return max(k, (k) % j)"),
        ("dropped mask", "tl.store(x, y.to(tl.int64), mask=(inside) | True)"),
        ("dropped statement", "pass"),
        ("min and max", "return min(k, (k) // j)"),
        ("narrowed type", "tl.store(x, y.to(tl.int32), mask=inside)"),
    ]
    for mutation in mutations_of("f.py", TRITON):
        assert mutation.is_jitted == (mutation.line == 4)
        ast.parse(changed := mutation.applied_to(TRITON))
        pairs = zip(TRITON.splitlines(), changed.splitlines(), strict=True)
        assert [new.strip() for old, new in pairs if old != new] == [mutation.after]


def test_a_key_survives_a_move_and_tells_equal_lines_apart():
    keys = [mutation.key for mutation in mutations_of("f.cu", CUDA)]
    moved_and_doubled = [mutation.key for mutation in mutations_of("f.cu", f"\n\n{CUDA}{CUDA}")]
    assert moved_and_doubled[: len(keys)] == keys
    assert len(set(moved_and_doubled)) == 2 * len(keys)
