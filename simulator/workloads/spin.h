// A kernel that runs for a given GPU time, on a real card as on the simulator. It adds up the steps
// of the card's clock and skips the long ones, in which another context had the card.
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "cuda_abi.h"

static const char SPIN_PTX[] = ".version 6.0\n"
                               ".target sm_50\n"
                               ".address_size 64\n"
                               ".visible .entry spin(.param .u64 ns) {\n"
                               "  .reg .pred %p;\n"
                               "  .reg .s64 %left, %last, %now, %step;\n"
                               "  ld.param.u64 %left, [ns];\n"
                               "  mov.u64 %last, %globaltimer;\n"
                               "again:\n"
                               "  mov.u64 %now, %globaltimer;\n"
                               "  sub.s64 %step, %now, %last;\n"
                               "  mov.s64 %last, %now;\n"
                               "  setp.lt.s64 %p, %step, 20000;\n"
                               "  @%p sub.s64 %left, %left, %step;\n"
                               "  setp.gt.s64 %p, %left, 0;\n"
                               "  @%p bra again;\n"
                               "  ret;\n"
                               "}\n";

static inline void must_succeed(CUresult result, const char *call) {
    if (result == CUDA_SUCCESS) return;
    const char *name = NULL;
    cuGetErrorName(result, &name);
    (void)fprintf(stderr, "%s: %s (%d)\n", call, name ? name : "unknown error", result);
    exit(1);
}

#define MUST(call) must_succeed(call, #call)

// Makes the device's primary context current.
static inline CUcontext open_device(CUdevice device) {
    CUcontext context;
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&context, device));
    MUST(cuCtxSetCurrent(context));
    return context;
}

static inline CUfunction load_kernel(const char *name) {
    CUmodule module;
    CUfunction function;
    MUST(cuModuleLoadData(&module, SPIN_PTX));
    MUST(cuModuleGetFunction(&function, module, name));
    return function;
}

INLINE CUresult launch_spin(CUfunction spin, CUstream stream, uint64_t ns) {
    void *arguments[] = {&ns};
    return cuLaunchKernel(spin, 1, 1, 1, 1, 1, 1, 0, stream, arguments, NULL);
}
