// CUDA's runtime API.
#pragma once

#include "state.h"

// The device
RUNTIME(cudaGetDeviceCount, (int* count), answer(count, 1))
RUNTIME(cudaGetDevice, (int* device), answer(device, 0))
RUNTIME(cudaSetDevice, (int device), device ? refuse(cudaErrorInvalidDevice, "invalid device ordinal") : cudaSuccess)
RUNTIME(cudaDriverGetVersion, (int* version), answer(version, CUDA_VERSION))
RUNTIME(cudaRuntimeGetVersion, (int* version), answer(version, CUDART_VERSION))
RUNTIME(cudaMemGetInfo, (size_t* free, size_t* total), answer(free, state.memory), answer(total, state.memory))

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    if (state.attributes.count(attribute)) return answer(value, state.attributes[attribute]);
    return note(qb_lacks(("device attribute " + std::to_string(attribute)).c_str()));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
    auto& of = state.attributes;
    *p = {};
    strcpy(p->name, state.name.c_str());
    p->totalGlobalMem = state.memory, p->unifiedAddressing = p->cooperativeLaunch = 1;
    p->major = of[cudaDevAttrComputeCapabilityMajor], p->minor = of[cudaDevAttrComputeCapabilityMinor];
    p->multiProcessorCount = of[cudaDevAttrMultiProcessorCount], p->warpSize = of[cudaDevAttrWarpSize];
    p->maxThreadsPerBlock = of[cudaDevAttrMaxThreadsPerBlock], p->l2CacheSize = of[cudaDevAttrL2CacheSize];
    p->maxThreadsPerMultiProcessor = of[cudaDevAttrMaxThreadsPerMultiProcessor];
    p->maxBlocksPerMultiProcessor = of[cudaDevAttrMaxBlocksPerMultiprocessor];
    p->regsPerBlock = p->regsPerMultiprocessor = of[cudaDevAttrMaxRegistersPerBlock];
    p->sharedMemPerBlock = of[cudaDevAttrMaxSharedMemoryPerBlock];
    p->sharedMemPerBlockOptin = of[cudaDevAttrMaxSharedMemoryPerBlockOptin];
    p->sharedMemPerMultiprocessor = of[cudaDevAttrMaxSharedMemoryPerMultiprocessor];
    p->reservedSharedMemPerBlock = of[cudaDevAttrReservedSharedMemoryPerBlock];
    p->memoryBusWidth = of[cudaDevAttrGlobalMemoryBusWidth], p->clusterLaunch = of[cudaDevAttrClusterLaunch];
    for (int axis = 0; axis < 3; axis++) {
        p->maxThreadsDim[axis] = of[cudaDevAttrMaxBlockDimX + axis];
        p->maxGridSize[axis] = of[cudaDevAttrMaxGridDimX + axis];
    }
    return cudaSuccess;
}

// Errors. The text is that of the latest one, so torch's exception carries the executor's message.
RUNTIME(cudaPeekAtLastError, (), cudaError_t(last_error))
cudaError_t cudaGetLastError() {
    const int error = last_error;
    return last_error = 0, cudaError_t(error);
}
const char* cudaGetErrorString(cudaError_t error) { return error ? state.message.c_str() : "no error"; }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// Memory. New bytes are NaN in every float type, so an output that nothing writes shows.
cudaError_t cudaMalloc(void** pointer, size_t size) {
    constexpr size_t ALIGNMENT = 256, LEAST_MAPPED = 1 << 28;
    *pointer = size > state.memory ? nullptr : aligned_alloc(ALIGNMENT, (size / ALIGNMENT + 2) * ALIGNMENT);  // its end is never another's start
    if (!*pointer) return refuse(cudaErrorMemoryAllocation, "out of memory");
    if (size < LEAST_MAPPED) memset(*pointer, 0xFF, size);
    else if (const cudaError_t error = ask("new_memory", *pointer, size)) return free(*pointer), error;
    const Lock lock(state.mutex);
    state.allocations[uintptr_t(*pointer)] = {size, state.graph};
    return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
    const Lock lock(state.mutex);
    const auto found = state.allocations.find(uintptr_t(pointer));
    if (found == state.allocations.end()) return cudaSuccess;
    found->second.is_freed = true;
    if (!state.graph_handles.count(found->second.graph)) state.allocations.erase(found), free(pointer);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
    *attributes = {};
    const uintptr_t start = qb_find(uintptr_t(pointer), nullptr);
    if (const Lock lock(state.mutex); start)
        *attributes = {state.allocations[start].is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice, 0, (void*)pointer};
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
    if (const cudaError_t error = cudaMalloc(pointer, size)) return error;
    const Lock lock(state.mutex);
    return state.allocations[uintptr_t(*pointer)].is_pinned = true, cudaSuccess;
}

RUNTIME(cudaMallocHost, (void** pointer, size_t size), cudaHostAlloc(pointer, size, 0))
RUNTIME(cudaFreeHost, (void* pointer), cudaFree(pointer))
RUNTIME(cudaMallocAsync, (void** pointer, size_t size, cudaStream_t), cudaMalloc(pointer, size))
RUNTIME(cudaFreeAsync, (void* pointer, cudaStream_t), cudaFree(pointer))
RUNTIME(cudaMemcpyAsync, (void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream), ask("copy", is_captured(stream), to, from, size))
RUNTIME(cudaMemcpy, (void* to, const void* from, size_t size, cudaMemcpyKind), state.graph ? synchronize(true) : ask("copy", false, to, from, size))
RUNTIME(cudaMemsetAsync, (void* to, int byte, size_t size, cudaStream_t stream), ask("fill", is_captured(stream), to, byte, size))
RUNTIME(cudaMemset, (void* to, int byte, size_t size), cudaMemsetAsync(to, byte, size, nullptr))

// __device__ and __constant__ variables
RUNTIME(cudaGetSymbolAddress, (void** address, const void* symbol), ask_about(symbol, "variable", address))

cudaError_t cudaMemcpyToSymbolAsync(const void* symbol, const void* from, size_t size, size_t offset, cudaMemcpyKind kind, cudaStream_t stream) {
    char* start;
    if (const cudaError_t error = cudaGetSymbolAddress((void**)&start, symbol)) return error;
    return cudaMemcpyAsync(start + offset, from, size, kind, stream);
}

cudaError_t cudaMemcpyFromSymbolAsync(void* to, const void* symbol, size_t size, size_t offset, cudaMemcpyKind kind, cudaStream_t stream) {
    char* start;
    if (const cudaError_t error = cudaGetSymbolAddress((void**)&start, symbol)) return error;
    return cudaMemcpyAsync(to, start + offset, size, kind, stream);
}

RUNTIME(cudaMemcpyToSymbol, (const void* symbol, const void* from, size_t size, size_t offset, cudaMemcpyKind kind),
        state.graph ? synchronize(true) : cudaMemcpyToSymbolAsync(symbol, from, size, offset, kind, nullptr))
RUNTIME(cudaMemcpyFromSymbol, (void* to, const void* symbol, size_t size, size_t offset, cudaMemcpyKind kind),
        state.graph ? synchronize(true) : cudaMemcpyFromSymbolAsync(to, symbol, size, offset, kind, nullptr))

// Streams and events
RUNTIME(cudaDeviceSynchronize, (), synchronize(state.graph))
RUNTIME(cudaStreamSynchronize, (cudaStream_t stream), synchronize(is_captured(stream)))
RUNTIME(cudaStreamQuery, (cudaStream_t stream), cudaStreamSynchronize(stream))
RUNTIME(cudaStreamCreate, (cudaStream_t* stream), new_handle(stream))
RUNTIME(cudaStreamCreateWithFlags, (cudaStream_t* stream, unsigned), new_handle(stream))
RUNTIME(cudaStreamCreateWithPriority, (cudaStream_t* stream, unsigned, int), new_handle(stream))
RUNTIME(cudaStreamDestroy, (cudaStream_t), cudaSuccess)
RUNTIME(cudaDeviceGetStreamPriorityRange, (int* least, int* most), answer(least, 0), answer(most, -5))
RUNTIME(cudaEventCreate, (cudaEvent_t* event), answer(event, new Event))
RUNTIME(cudaEventCreateWithFlags, (cudaEvent_t* event, unsigned), cudaEventCreate(event))
RUNTIME(cudaEventDestroy, (cudaEvent_t event), delete (Event*)event, cudaSuccess)
RUNTIME(cudaEventSynchronize, (cudaEvent_t event), synchronize(state.graph && ((Event*)event)->graph == state.graph))
RUNTIME(cudaEventQuery, (cudaEvent_t event), cudaEventSynchronize(event))
RUNTIME(cudaEventElapsedTime, (float* to, cudaEvent_t start, cudaEvent_t end), answer(to, ((Event*)end)->milliseconds - ((Event*)start)->milliseconds))
RUNTIME(cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t stream, unsigned), cudaEventRecord(event, stream))

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    ((Event*)event)->graph = is_captured(stream) ? state.graph : 0;
    return ask("event", is_captured(stream), &((Event*)event)->milliseconds);
}

// Graphs. One is captured at a time. A stream joins the capture by waiting for one that is in it, and the work of any
// other stream runs at once and is missing from the graph, as on a GPU.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    if (const Lock lock(state.mutex); state.graph && ((Event*)event)->graph == state.graph) state.captured_streams.insert(stream);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    {
        const Lock lock(state.mutex);
        state.graph = state.handles += 16, state.captured_streams = {stream}, state.graph_handles[state.graph] = 1;
    }
    return ask("capture", state.graph);
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
    const Lock lock(state.mutex);
    return answer(graph, state.graph), state.graph = 0, state.captured_streams.clear(), cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* dependencies) {
    answer(id, state.graph), answer(graph, state.graph), answer(dependencies, 0);
    return answer(status, is_captured(stream));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long) {
    const Lock lock(state.mutex);
    return state.graph_handles[i64(graph)]++, answer(instance, graph);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    std::vector<void*> unused;
    {
        const Lock lock(state.mutex);
        if (--state.graph_handles[i64(graph)]) return cudaSuccess;
        state.graph_handles.erase(i64(graph));
        for (const auto& [start, allocation] : state.allocations)
            if (allocation.graph == i64(graph) && allocation.is_freed) unused.push_back((void*)start);
    }
    for (void* pointer : unused) cudaFree(pointer);
    return state.python ? ask("forget", graph) : cudaSuccess;
}

RUNTIME(cudaGraphExecDestroy, (cudaGraphExec_t instance), cudaGraphDestroy(cudaGraph_t(instance)))
RUNTIME(cudaGraphInstantiate, (cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long), cudaGraphInstantiateWithFlags(instance, graph, 0))
RUNTIME(cudaGraphLaunch, (cudaGraphExec_t instance, cudaStream_t stream), ask("replay", is_captured(stream), instance))
RUNTIME(cudaGraphGetNodes, (cudaGraph_t graph, cudaGraphNode_t*, size_t* count), ask("nodes", graph, count))
RUNTIME(cudaStreamIsCapturing, (cudaStream_t stream, cudaStreamCaptureStatus* status), answer(status, is_captured(stream)))
RUNTIME(cudaThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode*), cudaSuccess)

// What nvcc's generated host code calls. torch registers all its own kernels here too, so nothing is read yet.
struct Configuration { dim3 grid, block; size_t shared; void* stream; };
static thread_local std::vector<Configuration> configurations;

extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) { return (void**)wrapper; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}

void __cudaRegisterFunction(void** image, const char* stub, char*, const char* name) {
    const Lock lock(state.mutex);
    state.functions[stub] = {image, name};
}

void __cudaRegisterVar(void** image, const char* shadow, char*, const char* name) { __cudaRegisterFunction(image, shadow, nullptr, name); }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
    return configurations.push_back({grid, block, shared, stream}), 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
    const Configuration top = configurations.back();
    *grid = top.grid, *block = top.block, *shared = top.shared, *stream = top.stream;
    return configurations.pop_back(), cudaSuccess;
}
}

// Functions
RUNTIME(cudaLaunchKernel, (const void* key, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream),
        launch(key, grid, block, {}, shared, arguments, stream))
RUNTIME(cudaLaunchCooperativeKernel, (const void* key, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream),
        launch(key, grid, block, {true}, shared, arguments, stream))
RUNTIME(__cudaLaunchKernel, (cudaKernel_t key, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream),
        cudaLaunchKernel(key, grid, block, arguments, shared, stream))
RUNTIME(cudaLaunchKernelExC, (const cudaLaunchConfig_t* c, const void* key, void** arguments),
        launch(key, c->gridDim, c->blockDim, options_of(c), c->dynamicSmemBytes, arguments, c->stream))
RUNTIME(__cudaGetKernel, (cudaKernel_t* kernel, const void* stub), answer(kernel, stub))
RUNTIME(cudaFuncSetAttribute, (const void* key, cudaFuncAttribute which, int to), ask_about(key, "set", which, to))
RUNTIME(cudaFuncSetCacheConfig, (const void*, cudaFuncCache), cudaSuccess)
RUNTIME(cudaOccupancyMaxActiveBlocksPerMultiprocessor, (int* to, const void* key, int threads, size_t shared),
        ask_about(key, "occupancy", threads, shared, to))
RUNTIME(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, (int* to, const void* key, int threads, size_t shared, unsigned),
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(to, key, threads, shared))

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* to, const void* key) {
    int of[CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES + 1] = {};
    for (int which : {0, 1, 3, 4, 5, 6, 8})
        if (const cudaError_t error = ask_about(key, "get", which, &of[which])) return error;
    *to = {};
    to->maxThreadsPerBlock = of[0], to->sharedSizeBytes = of[1], to->localSizeBytes = of[3], to->numRegs = of[4];
    to->ptxVersion = of[5], to->binaryVersion = of[6], to->maxDynamicSharedSizeBytes = of[8];
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
    static void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(self, (std::string(name) + "_v2").c_str());
    if (!*function) *function = dlsym(self, name);
    return answer(status, *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}
