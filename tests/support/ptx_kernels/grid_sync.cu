#include <cooperative_groups.h>

extern "C" __global__ void grid_sync(int* y, int* pieces, int* rounds) {
    for (int round = 0; round < *rounds; round++) {
        pieces[blockIdx.x * 64 + threadIdx.x] = (blockIdx.x + 1) * (threadIdx.x + 1) + round;
        cooperative_groups::this_grid().sync();
        if (blockIdx.x == round) {
            y[threadIdx.x] = 0;
            for (int block = 0; block < 4; block++) y[threadIdx.x] += pieces[block * 64 + threadIdx.x] - round;
        }
        cooperative_groups::this_grid().sync();
    }
}
