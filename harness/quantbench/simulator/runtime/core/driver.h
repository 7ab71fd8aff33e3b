// CUDA's driver API, as far as torch, Triton, TileLang and cuda-bindings use it.
#pragma once

#include "runtime.h"

DRIVER(cuGetProcAddress, (const char* name, void** to, int, cuuint64_t, CUdriverProcAddressQueryResult* status),
       cudaGetDriverEntryPointByVersion(name, to, 0, 0, (cudaDriverEntryPointQueryResult*)status))
DRIVER(cuGetExportTable, (const void**, const CUuuid*), ask("export_table"), CUDA_ERROR_NOT_SUPPORTED)
DRIVER(cuInit, (unsigned), 0)
DRIVER(cuLogsRegisterCallback, (CUlogsCallback, void*, CUlogsCallbackHandle*), 0)
DRIVER(cuLogsUnregisterCallback, (CUlogsCallbackHandle), 0)
DRIVER(cuDriverGetVersion, (int* version), cudaDriverGetVersion(version))
DRIVER(cuGetErrorString, (CUresult error, const char** text), answer(text, cudaGetErrorString(cudaError_t(error))))
DRIVER(cuGetErrorName, (CUresult error, const char** text), cuGetErrorString(error, text))

// The device, and its one context
DRIVER(cuDeviceGetCount, (int* count), answer(count, 1))
DRIVER(cuDeviceGet, (CUdevice* device, int), answer(device, 0))
DRIVER(cuDeviceGetName, (char* name, int size, CUdevice), strncpy(name, state.name.c_str(), size), 0)
DRIVER(cuDeviceGetAttribute, (int* to, CUdevice_attribute which, CUdevice), cudaDeviceGetAttribute(to, cudaDeviceAttr(which), 0))
DRIVER(cuDevicePrimaryCtxGetState, (CUdevice, unsigned* flags, int* active), answer(flags, 0), answer(active, 1))
DRIVER(cuDevicePrimaryCtxRetain, (CUcontext* context, CUdevice), answer(context, &state))
DRIVER(cuCtxGetCurrent, (CUcontext* context), answer(context, &state))
DRIVER(cuCtxSetCurrent, (CUcontext), 0)
DRIVER(cuCtxGetDevice, (CUdevice* device), answer(device, 0))
DRIVER(cuCtxGetDevice_v2, (CUdevice* device, CUcontext), answer(device, 0))
DRIVER(cuStreamSynchronize, (CUstream stream), cudaStreamSynchronize(stream))

CUresult cuPointerGetAttribute(void* to, CUpointer_attribute which, CUdeviceptr pointer) {
    if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUresult(qb_lacks("this attribute of a pointer"));
    return qb_find(pointer, nullptr) ? CUresult(answer((CUdeviceptr*)to, pointer)) : CUDA_ERROR_INVALID_VALUE;
}

DRIVER(cuTensorMapEncodeTiled,
       (CUtensorMap* to, CUtensorMapDataType type, cuuint32_t rank, void* address, const cuuint64_t* dims, const cuuint64_t* strides,
        const cuuint32_t* box, const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
        CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill),
       ask("tensor_map", to, type, rank, address, dims, strides, box, steps, interleave, swizzle, fill))

// Modules and their functions. A library is taken for a module, and its kernel for a function.
DRIVER(cuModuleLoad, (CUmodule* module, const char* path), new_handle(module), ask("load_file", *module, path))
DRIVER(cuModuleLoadData, (CUmodule* module, const void* image), new_handle(module), ask("load", *module, image))
DRIVER(cuModuleLoadDataEx, (CUmodule* module, const void* image, unsigned, CUjit_option*, void**), cuModuleLoadData(module, image))
DRIVER(cuModuleUnload, (CUmodule), 0)
DRIVER(cuModuleGetFunction, (CUfunction* function, CUmodule module, const char* name),
       new_handle(function), __cudaRegisterFunction((void**)module, (const char*)*function, nullptr, strdup(name)), 0)
DRIVER(cuLibraryLoadData, (CUlibrary* library, const void* image, CUjit_option*, void**, unsigned, CUlibraryOption*, void**, unsigned),
       cuModuleLoadData((CUmodule*)library, image))
DRIVER(cuLibraryUnload, (CUlibrary), 0)
DRIVER(cuLibraryGetKernel, (CUkernel* kernel, CUlibrary library, const char* name), cuModuleGetFunction((CUfunction*)kernel, CUmodule(library), name))
DRIVER(cuKernelGetFunction, (CUfunction* function, CUkernel kernel), answer(function, kernel))
DRIVER(cuKernelSetAttribute, (CUfunction_attribute which, int to, CUkernel key, CUdevice), ask_about(key, "set", which, to))
DRIVER(cuFuncSetCacheConfig, (CUfunction, CUfunc_cache), 0)
DRIVER(cuFuncSetAttribute, (CUfunction key, CUfunction_attribute which, int to), ask_about(key, "set", which, to))
DRIVER(cuFuncGetAttribute, (int* to, CUfunction_attribute which, CUfunction key), ask_about(key, "get", which, to))
DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor, (int* to, CUfunction key, int threads, size_t shared),
       cudaOccupancyMaxActiveBlocksPerMultiprocessor(to, key, threads, shared))

DRIVER(cuLaunchKernel,
       (CUfunction key, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared, CUstream stream,
        void** arguments, void** packed),
       packed ? qb_lacks("launches with packed arguments") : launch(key, {gx, gy, gz}, {bx, by, bz}, {}, shared, arguments, stream))
DRIVER(cuLaunchKernelEx, (const CUlaunchConfig* c, CUfunction key, void** arguments, void** packed),
       packed ? qb_lacks("launches with packed arguments")
              : launch(key, {c->gridDimX, c->gridDimY, c->gridDimZ}, {c->blockDimX, c->blockDimY, c->blockDimZ}, options_of(c),
                       c->sharedMemBytes, arguments, c->hStream))
