// One library that answers for CUDA's runtime and for its driver. Device memory is host memory, and all work is done
// before its call returns. A stand-in for the driver alone would not do: NVIDIA's runtime asks it for undocumented tables.
#include "state.h"

extern "C" {

void qb_connect(decltype(state.python) python, const char* name, size_t memory) { state.python = python, state.name = name, state.memory = memory; }
void qb_disconnect() { state.python = nullptr; }
void qb_set_attribute(int attribute, int value) { state.attributes[attribute] = value; }
void qb_set_message(const char* message) { state.message = message; }
void qb_set_fault(int error) { state.fault = last_error = error; }

// For the generated functions that stand for all the rest.
int qb_lacks(const char* name) { return ask("lack", name), cudaErrorNotSupported; }

// The start of the allocation that an address lies in or ends at, or 0.
uintptr_t qb_find(uintptr_t address, size_t* size) {
    const Lock lock(state.mutex);
    auto found = state.allocations.upper_bound(address);
    if (found == state.allocations.begin() || (--found, address > found->first + found->second.size)) return 0;
    return answer(size, found->second.size), found->first;
}
}

#include "cublas.h"
#include "runtime.h"
// After it, since the driver's functions call the runtime's.
#include "driver.h"
