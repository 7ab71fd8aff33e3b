// to = from + weights, with 64 threads. A comment names each line that a test expects.
#define KERNEL(name) extern "C" __global__ void name(const int* from, const int* weights, int* to)
#define T threadIdx.x

__device__ void wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
__device__ void launch_next() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
__device__ int read(const int* from) { return __ldcg(from + T); }  // reads
__device__ void write(int* to, int value) { to[T] = value; }       // writes

KERNEL(waits) {
    const int weight = read(weights);
    wait(), launch_next(), write(to, read(from) + weight);
}

KERNEL(launches_first) {
    const int weight = read(weights);
    launch_next(), wait(), write(to, read(from) + weight);
}

KERNEL(never_launches) { wait(), write(to, read(from) + read(weights)); }
KERNEL(never_waits) { write(to, read(from) + read(weights)); }

KERNEL(one_warp_waits) {
    if (T == 0) wait();
    __syncthreads(), write(to, read(from) + read(weights));
}

KERNEL(one_warp_waits_alone) {
    if (T == 0) wait();
    write(to, read(from) + read(weights));
}

KERNEL(discards_an_early_read) { read(from), wait(), write(to, read(from) + read(weights)); }
KERNEL(clears_early) { write(to, 0), wait(), write(to, read(from) + read(weights)); }
