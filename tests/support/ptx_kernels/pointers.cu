// Kernels whose pointers are not plain arguments.
#define KERNEL extern "C" __global__ void
#define T threadIdx.x

struct Job { int count; float factor; const int* in; int* out; };

KERNEL scale(Job job, float bias) { if (T < job.count) job.out[T] = job.in[T] * job.factor + bias; }
KERNEL gather(const int* const* table, int* out) { out[T] = table[T % 2][T / 2]; }
KERNEL list_halves(int* of, int** table) { table[T] = of + 16 * T; }
KERNEL spoil(int* const* table) {
    __shared__ int tile[32];
    if (T) tile[T] = T;
    __syncthreads();
    table[0][T] = tile[31 - T], table[1][T] = T;
}

__device__ __forceinline__ void clear(int* out) {
    out[T] = 0;  // inlined
}
KERNEL __launch_bounds__(96) either(int* out, int clears) {
    if (clears) {
        clear(out);  // calls
    } else {
        atomicAdd(out, 3);  // adds
    }
}

// A persistent block, which works long for each output.
KERNEL persist(unsigned* out, int outputs, int steps) {
    for (int i = 0; i < outputs; i++) {
        unsigned value = i;
        for (int step = 0; step < steps; step++) value = value * value + 1;
        out[i] = value;
    }
}
