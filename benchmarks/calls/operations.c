#include <string.h>

#include "calls.h"

enum { BLOCK_BYTES = 4096 };

static CUfunction spin;

static void prepare_kernel(long argument) {
    (void)argument;
    spin = load_kernel("spin");
}

// On the default stream, as PyTorch launches.
static void launch(long count) {
    while (count--) MUST(launch_spin(spin, NULL, 0));
}

static void hold_blocks(long count) {
    for (CUdeviceptr address; count--;) MUST(cuMemAlloc_v2(&address, BLOCK_BYTES));
}

static void allocate_and_free(long count) {
    for (CUdeviceptr address; count--;) {
        MUST(cuMemAlloc_v2(&address, BLOCK_BYTES));
        MUST(cuMemFree_v2(address));
    }
}

static void ask_memory(long count) {
    for (size_t free_bytes, total_bytes; count--;) MUST(cuMemGetInfo_v2(&free_bytes, &total_bytes));
}

// Half of the names are wrapped by any library that limits a GPU, and half are not.
static void look_up(long count) {
    static const char *const NAMES[] = {"cuMemAlloc", "cuDeviceGetCount", "cuLaunchKernel",
                                        "cuGetErrorName"};
    for (void *function; count--;)
        MUST(
            cuGetProcAddress_v2(NAMES[(size_t)count % COUNT_OF(NAMES)], &function, 12000, 0, NULL));
}

const struct operation *operation_named(const char *name) {
    static const struct operation ALL[] = {
        {"launch", prepare_kernel, launch},
        {"allocate", hold_blocks, allocate_and_free},
        {"meminfo", hold_blocks, ask_memory},
        {"lookup", hold_blocks, look_up},
    };
    for (size_t i = 0; i < COUNT_OF(ALL); i++)
        if (strcmp(ALL[i].name, name) == 0) return &ALL[i];
    return NULL;
}
