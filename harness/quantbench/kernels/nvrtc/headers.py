"""The C and C++ headers that kernels include by habit. NVRTC has no host compiler to take them from."""

# Most kernels need only these, so they do without libcu++, which torch does not bring.
_INTEGERS = """
#if __has_include(<cuda/std/cstdint>)
#include <cuda/std/cstdint>
namespace std { using namespace ::cuda::std; }
#else
namespace std { namespace integers {
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long long int64_t, intptr_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;
typedef unsigned long long uint64_t, uintptr_t;
} using namespace integers; }
using namespace std::integers;
#endif
typedef unsigned short ushort;
typedef unsigned uint;
"""
_FLOATS = """
#ifndef INFINITY
#define INFINITY __int_as_float(0x7F800000)
#define NAN __int_as_float(0x7FC00000)
#endif
#ifndef FLT_MAX
#define FLT_MAX 0x1.FFFFFEp127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#endif
#ifndef M_PI
#define M_PI 3.14159265358979323846
#define M_LN2 0.69314718055994530942
#define M_LOG2E 1.4426950408889634074
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440
#define M_2_SQRTPI 1.12837916709551257390
#endif
"""
_MIN_AND_MAX = """
namespace std {
template <class T> constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
}
"""


def _from_libcudacxx(name: str) -> str:
    return f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}"


def _if_installed(name: str) -> str:
    """For a header whose global names are built in."""
    return f"#if __has_include(<cuda/std/{name}>)\n{_from_libcudacxx(name)}\n#endif\n"


_BODIES = {
    **dict.fromkeys(["stdint.h", "cstdint"], _INTEGERS),
    **dict.fromkeys(["math.h", "float.h", "cfloat"], _FLOATS),
    "cmath": _if_installed("cmath") + _FLOATS,
    "cstddef": _if_installed("cstddef"),
    "algorithm": _MIN_AND_MAX,
    **dict.fromkeys(["limits.h", "climits"], "#include <cuda/std/climits>"),
    **{name: _from_libcudacxx(name) for name in ("array", "limits", "tuple", "type_traits", "utility")},
    # What device code may use of these is built in.
    **dict.fromkeys(["assert.h", "stddef.h", "stdio.h", "stdlib.h", "string.h"], ""),
    **dict.fromkeys(["cassert", "cstdio", "cstdlib", "cstring"], ""),
}
STANDARD_HEADERS = {name: f"#pragma once\n{body}\n" for name, body in _BODIES.items()}
