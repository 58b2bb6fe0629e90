// Calls that wait for the GPU. The batch ends before them, or it would be billed for the idle time
// that follows, and the time spent in them tells the daemon that the tenant wants more. They are
// also when pools give memory back.
#include "compute/meter.h"
#include "hooks/hook.h"
#include "memory/pools.h"

#define WAIT(name, stream, parameters, arguments)                                        \
    CUresult name parameters {                                                           \
        REQUIRE_CUDA(name);                                                              \
        struct context *waiting = tenant_is_metered() ? meter_begin_wait(stream) : NULL; \
        CUresult result = cuda.name arguments;                                           \
        meter_end_wait(waiting);                                                         \
        pools_refresh();                                                                 \
        return result;                                                                   \
    }

// clang-format off
WAIT(cuCtxSynchronize, NULL, (void), ())
WAIT(cuCtxSynchronize_v2, NULL, (CUcontext context), (context))
WAIT(cuEventSynchronize, NULL, (CUevent event), (event))
WAIT(cuStreamSynchronize, legacy(stream), (CUstream stream), (stream))
WAIT(cuStreamSynchronize_ptsz, per_thread(stream), (CUstream stream), (stream))
// clang-format on
