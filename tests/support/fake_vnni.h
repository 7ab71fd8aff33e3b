// A fake of the VNNI dot product, from Intel's description of VPDPBUSD, for CPUs that lack the instruction.
#include <immintrin.h>

static inline __m256i fake_dpbusd(__m256i sums, __m256i unsigned_bytes, __m256i signed_bytes) {
    __v8si result = (__v8si)sums;
    for (int i = 0; i < 32; i++)
        result[i / 4] += (unsigned char)((__v32qi)unsigned_bytes)[i] * (signed char)((__v32qi)signed_bytes)[i];
    return (__m256i)result;
}

#define DPBUSD fake_dpbusd
