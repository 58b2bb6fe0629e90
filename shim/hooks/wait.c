// Calls that wait for the GPU. The batch ends before them, or it would be billed for the idle time
// that follows, and the time spent in them tells the daemon that the tenant wants more.
#include "compute/meter.h"
#include "hooks/hook.h"

#define WAIT(name, stream, parameters, arguments)             \
    CUresult name parameters {                                \
        REQUIRE_CUDA(name);                                   \
        if (!tenant_is_metered()) return cuda.name arguments; \
        struct context *waiting = meter_begin_wait(stream);   \
        CUresult result = cuda.name arguments;                \
        meter_end_wait(waiting);                              \
        return result;                                        \
    }

// clang-format off
WAIT(cuCtxSynchronize, NULL, (void), ())
WAIT(cuCtxSynchronize_v2, NULL, (CUcontext context), (context))
WAIT(cuEventSynchronize, NULL, (CUevent event), (event))

#define STREAM_WAITS(ptsz, ptds, meaning) \
    WAIT(cuStreamSynchronize##ptsz, meaning(stream), (CUstream stream), (stream)) \
    WAIT(cuMemcpy##ptds, meaning(NULL), \
         (CUdeviceptr to, CUdeviceptr from, size_t bytes), (to, from, bytes)) \
    WAIT(cuMemcpyHtoD_v2##ptds, meaning(NULL), \
         (CUdeviceptr to, const void *from, size_t bytes), (to, from, bytes)) \
    WAIT(cuMemcpyDtoH_v2##ptds, meaning(NULL), \
         (void *to, CUdeviceptr from, size_t bytes), (to, from, bytes)) \
    WAIT(cuMemcpyDtoHAsync_v2##ptsz, meaning(stream), \
         (void *to, CUdeviceptr from, size_t bytes, CUstream stream), (to, from, bytes, stream))
// clang-format on

STREAM_WAITS(, , legacy)
STREAM_WAITS(_ptsz, _ptds, per_thread)
