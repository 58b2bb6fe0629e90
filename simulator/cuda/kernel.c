// Modules and launches. Code is never read. A kernel named "spin" runs for the nanoseconds in its
// first argument, as the PTX of that name does on a real card; any other runs for 10 us.
//
// "collective" stands for one of NCCL's: it keeps its card busy until as many ranks as its second
// argument says have begun theirs, and then runs like "spin".
#include <stdlib.h>
#include <string.h>

#include "sim.h"

#define DEFAULT_KERNEL_NS (10 * US)

struct CUfunction {
    CUmodule module;
    bool spins, meets;
    uint64_t meetings;
};

struct CUmodule {
    struct child of;
    struct CUfunction spin, collective, other;
};

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ENTER();
    CUcontext context;
    TRY(current_context(&context));
    VALID(module && image);
    CUmodule made = malloc(sizeof *made);
    CHECK(made, CUDA_ERROR_OUT_OF_MEMORY);
    *made = (struct CUmodule){.of = child_of(context),
                              .spin = {.module = made, .spins = true},
                              .collective = {.module = made, .spins = true, .meets = true},
                              .other = {.module = made}};
    *module = made;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    ENTER();
    CHECK(is_live(module), CUDA_ERROR_INVALID_HANDLE);
    module->of.destroyed = true;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    ENTER();
    VALID(function && name);
    CHECK(is_live(module), CUDA_ERROR_INVALID_HANDLE);
    TRY(grow_context(module->of.context, (uint64_t)sim.settings->function_bytes));
    *function = strcmp(name, "spin") == 0         ? &module->spin
                : strcmp(name, "collective") == 0 ? &module->collective
                                                  : &module->other;
    return CUDA_SUCCESS;
}

static NOINLINE CUresult launch(CUfunction function, bool has_threads, CUstream handle,
                                void **arguments) {
    LOCK_SCOPE(&sim.lock);
    CUstream stream;
    TRY(find_stream(handle, &stream));
    CHECK(function && is_live(function->module), CUDA_ERROR_INVALID_HANDLE);
    CHECK(function->module->of.context == stream->of.context, CUDA_ERROR_INVALID_HANDLE);
    VALID(has_threads && (!function->spins || (arguments && arguments[0])));
    if (function->spins && function->meets) {
        VALID(arguments[1]);
        CHECK(!stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        sim.engine.machine->has_collectives = true;
        uint64_t arrivals = ++function->meetings * *(uint64_t *)arguments[1];
        submit(stream, (struct operation){.kind = OP_ARRIVE});
        submit(stream, (struct operation){.kind = OP_MEET, .value = arrivals});
    }
    return submit_kernel(stream, function->spins ? *(uint64_t *)arguments[0] : DEFAULT_KERNEL_NS);
}

#define LAUNCH(has_threads, stream) \
    ENTER_UNLOCKED();               \
    return instant() ? CUDA_SUCCESS : launch(function, has_threads, stream, arguments)
#define LAUNCH_GRID(stream) \
    (void)shared_bytes;     \
    LAUNCH(grid_x && grid_y && grid_z && block_x && block_y && block_z, stream)
#define LAUNCH_CONFIG(stream) \
    (void)extra;              \
    VALID(config);            \
    LAUNCH(config->grid[0] && config->block[0], stream)

CUresult cuLaunchKernel(KERNEL_PARAMETERS, void **extra) {
    (void)extra;
    LAUNCH_GRID(stream);
}

CUresult cuLaunchKernel_ptsz(KERNEL_PARAMETERS, void **extra) {
    (void)extra;
    LAUNCH_GRID(per_thread(stream));
}

CUresult cuLaunchCooperativeKernel(KERNEL_PARAMETERS) { LAUNCH_GRID(stream); }
CUresult cuLaunchCooperativeKernel_ptsz(KERNEL_PARAMETERS) { LAUNCH_GRID(per_thread(stream)); }

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra) {
    LAUNCH_CONFIG(config->stream);
}

CUresult cuLaunchKernelEx_ptsz(const CUlaunchConfig *config, CUfunction function, void **arguments,
                               void **extra) {
    LAUNCH_CONFIG(per_thread(config->stream));
}

CUresult cuLaunchGridAsync(CUfunction function, int width, int height, CUstream stream) {
    void **arguments = NULL;
    LAUNCH(width > 0 && height > 0, stream);
}

CUresult cuLaunchGrid(CUfunction function, int width, int height) {
    return cuLaunchGridAsync(function, width, height, NULL);
}
CUresult cuLaunch(CUfunction function) { return cuLaunchGrid(function, 1, 1); }

CUresult cuLaunchCooperativeKernelMultiDevice(CUdeviceLaunch *launches, unsigned count,
                                              unsigned flags) {
    ENTER_UNLOCKED();
    VALID(launches && count && flags < 4);
    for (const CUdeviceLaunch *each = launches; each < launches + count; each++) {
        VALID(each->stream > CU_STREAM_PER_THREAD);
        TRY(launch(each->function, each->grid[0] && each->block[0], each->stream, each->arguments));
    }
    return CUDA_SUCCESS;
}
