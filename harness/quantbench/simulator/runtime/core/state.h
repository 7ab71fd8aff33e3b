// What the stand-in remembers, and how it asks bridge.py for whatever needs the PTX.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

using i64 = int64_t;
using Lock = std::lock_guard<std::mutex>;

struct Function {
    const void* image;  // a fat binary, or a module's handle
    const char* name;
};

struct Allocation {
    size_t size;
    i64 graph;  // that was being captured when it was made. It lives as long as that does
    bool is_freed = false, is_pinned = false;
};

struct Event {
    double milliseconds = 0;
    i64 graph = 0;  // that its stream was captured in
};

struct State {
    std::mutex mutex;  // never held while Python runs
    std::map<uintptr_t, Allocation> allocations;
    std::unordered_map<const void*, Function> functions;  // and variables: by the address that the host has for it, or by handle
    std::unordered_map<int, int> attributes;
    std::map<i64, int> graph_handles;  // the graph itself, and each instance
    std::set<const void*> captured_streams;
    std::map<const void*, const void*> cublas_streams;  // by handle
    std::string name, message;
    size_t memory = 0;
    int (*python)(const char*, const i64*) = nullptr;
    int fault = 0;     // every synchronization returns it, until Python has raised it
    i64 graph = 0;     // the one that is being captured
    uintptr_t handles = 0x1000;
};

static State& state = *new State;  // never destroyed: torch frees memory while the process exits
static thread_local int last_error = 0;

static cudaError_t note(int error) {
    if (error) last_error = error;
    return cudaError_t(error);
}

static cudaError_t refuse(cudaError_t error, const char* message) { return state.message = message, note(error); }

template <class... Values> static cudaError_t ask(const char* what, Values... values) {
    const i64 packed[] = {i64(values)..., 0};
    return note(state.python ? state.python(what, packed) : cudaErrorCudartUnloading);
}

template <class... Values> static cudaError_t ask_about(const void* key, const char* what, Values... values) {
    Function function{};
    if (const Lock lock(state.mutex); state.functions.count(key)) function = state.functions[key];
    return ask(what, function.image, function.name, values...);
}

template <class Handle> static cudaError_t new_handle(Handle* handle) {
    const Lock lock(state.mutex);
    *handle = Handle(state.handles += 16);
    return cudaSuccess;
}

template <class T, class Value> static cudaError_t answer(T* to, Value value) {
    if (to) *to = T(value);
    return cudaSuccess;
}

static bool is_captured(const void* stream) {
    const Lock lock(state.mutex);
    return state.captured_streams.count(stream);
}

static cudaError_t synchronize(bool is_in_a_capture) {
    if (!is_in_a_capture) return state.fault || !state.python ? note(state.fault) : ask("synchronize");
    return refuse(cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing");
}

struct LaunchOptions { bool is_cooperative = false, overlaps = false; dim3 cluster; };

static cudaError_t launch(const void* key, dim3 grid, dim3 block, LaunchOptions options, size_t shared, void** arguments, const void* stream) {
    const dim3 sizes[] = {grid, block, options.cluster};
    return ask_about(key, "launch", is_captured(stream), arguments, shared, sizes, options.overlaps, options.is_cooperative);
}

template <class Config> static LaunchOptions options_of(const Config* config) {  // the runtime's and the driver's are alike
    LaunchOptions options;
    for (unsigned i = 0; i < config->numAttrs; i++) {
        const auto& attribute = ((const cudaLaunchAttribute*)config->attrs)[i];
        const auto& value = attribute.val;
        if (attribute.id == cudaLaunchAttributeClusterDimension) options.cluster = {value.clusterDim.x, value.clusterDim.y, value.clusterDim.z};
        if (attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization) options.overlaps = value.programmaticStreamSerializationAllowed;
        if (attribute.id == cudaLaunchAttributeCooperative) options.is_cooperative = value.cooperative;
    }
    return options;
}

#define RUNTIME(name, parameters, ...) extern "C" cudaError_t name parameters { return __VA_ARGS__; }
#define DRIVER(name, parameters, ...) extern "C" CUresult name parameters { return CUresult((__VA_ARGS__)); }
