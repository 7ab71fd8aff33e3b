// Copying from global to shared memory, ahead of the step that needs it.
//
// sm70 has no cp.async. There a copy is made in two legs: it leaves for registers before a step's arithmetic, and
// arrives after it. So only one step can be under way.
#pragma once
#include "instructions.cuh"

enum Leg { LEAVING, ARRIVING };
constexpr bool COPIES_STOP_IN_REGISTERS = __CUDA_ARCH__ < 800;

#if __CUDA_ARCH__ >= 800
__device__ inline void copy16(u32 to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> __device__ inline void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

template <int COUNT> struct Copies {
    __device__ void move(Leg, int, u32 to, const void* from) { copy16(to, from); }
};
#else
static_assert(STAGES == 2);

__device__ inline void load16(uint4& to, const void* from) {
    asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w) : "l"(from));
}
__device__ inline void store16(u32 to, uint4 from) {
    asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(from.x), "r"(from.y), "r"(from.z), "r"(from.w)
                 : "memory");
}
__device__ inline void copy16(u32 to, const void* from) { store16(to, *(const uint4*)from); }
__device__ inline void commit_copies() {}
template <int PENDING> __device__ inline void await_copies() {}

template <int COUNT> struct Copies {
    uint4 held[COUNT];

    __device__ void move(Leg leg, int number, u32 to, const void* from) {
        if (leg == LEAVING) load16(held[number], from);
        else store16(to, held[number]);
    }
};
#endif
