#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

void launch(const void* x, const void* w, void* y, int m, int n, int k, const std::string& fault, cudaStream_t stream);
decltype(launch) launch_with_cublas;

static at::Tensor product(const at::Tensor& x, const at::Tensor& w, std::string fault) {
    TORCH_CHECK(x.is_cuda() && w.is_cuda());
    at::Tensor y = x.new_empty({x.size(0), w.size(0)});
    const auto chosen = fault.find("cublas") == 0 ? launch_with_cublas : launch;
    chosen(x.data_ptr(), w.data_ptr(), y.data_ptr(), x.size(0), w.size(0), w.size(1), fault, c10::cuda::getCurrentCUDAStream());
    return y;
}

TORCH_LIBRARY(planted, library) { library.def("product", product); }
