#include "compute/meter.h"
#include "hooks/hook.h"

#if __has_attribute(musttail)
#define JUMP __attribute__((musttail))
#else
#define JUMP
#endif

// The wrapper itself is one test and a jump, which is all that a tenant with no compute limit pays.
// The limited path is apart, so that the wrapper has no frame to set up.
#define LAUNCH(name, enter, parameters, arguments)                                        \
    static NOINLINE CUresult metered_##name parameters {                                  \
        REQUIRE_CUDA(name);                                                               \
        struct lane *lane = enter;                                                        \
        return meter_leave(lane, cuda.name arguments);                                    \
    }                                                                                     \
    CUresult name parameters {                                                            \
        if (!tenant_is_metered() &&                                                       \
            atomic_load_explicit(&cuda_library.bound, memory_order_acquire) && cuda.name) \
            JUMP return cuda.name arguments;                                              \
        JUMP return metered_##name arguments;                                             \
    }

#define KERNEL_ARGUMENTS \
    function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, arguments

// clang-format off
#define KERNEL_LAUNCHES(suffix, meaning) \
    LAUNCH(cuLaunchKernel##suffix, meter_enter(meaning(stream)), \
           (KERNEL_PARAMETERS, void **extra), (KERNEL_ARGUMENTS, extra)) \
    LAUNCH(cuLaunchCooperativeKernel##suffix, meter_enter(meaning(stream)), \
           (KERNEL_PARAMETERS), (KERNEL_ARGUMENTS)) \
    LAUNCH(cuLaunchKernelEx##suffix, config ? meter_enter(meaning(config->stream)) : NULL, \
           (const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra), \
           (config, function, arguments, extra)) \
    LAUNCH(cuGraphLaunch##suffix, executable ? meter_enter_slowly(meaning(stream), executable) : NULL, \
           (CUgraphExec executable, CUstream stream), (executable, stream))
// clang-format on

KERNEL_LAUNCHES(, legacy)
KERNEL_LAUNCHES(_ptsz, per_thread)
