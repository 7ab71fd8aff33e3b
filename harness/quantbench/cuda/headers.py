"""The C and C++ headers that kernels include by habit. NVRTC has no host compiler to take them from."""

_INTEGERS = """
#include <cuda/std/cstdint>
typedef unsigned short ushort;
typedef unsigned uint;
namespace std { using namespace ::cuda::std; }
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
"""


def _from_libcudacxx(name: str) -> str:
    return f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}"


_BODIES = {
    **dict.fromkeys(["stdint.h", "cstdint"], _INTEGERS),
    **dict.fromkeys(["math.h", "cmath", "float.h", "cfloat"], _FLOATS),
    **dict.fromkeys(["limits.h", "climits"], "#include <cuda/std/climits>"),
    **{name: _from_libcudacxx(name) for name in ("array", "limits", "tuple", "type_traits", "utility")},
    "cuda.h": "#include <stdint.h>",  # as the real one does, and Marlin relies on it
    # What device code may use of these is built in.
    **dict.fromkeys(["assert.h", "stddef.h", "stdio.h", "stdlib.h", "string.h"], ""),
    **dict.fromkeys(["cassert", "cstddef", "cstdio", "cstdlib", "cstring"], ""),
}
STANDARD_HEADERS = {name: f"#pragma once\n{body}\n" for name, body in _BODIES.items()}
