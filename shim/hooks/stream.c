// A batch must end before its stream does, and before a capture could swallow its end event.
#include "compute/meter.h"
#include "hooks/hook.h"
#include "memory/pools.h"

#define DESTROY(name)                \
    CUresult name(CUstream stream) { \
        REQUIRE_CUDA(name);          \
        meter_close_stream(stream);  \
        pools_forget_stream(stream); \
        return cuda.name(stream);    \
    }

DESTROY(cuStreamDestroy)
DESTROY(cuStreamDestroy_v2)

// Counted even while nothing is metered, since that can change during the capture.
#define BEGIN(name, parameters, arguments)               \
    CUresult name parameters {                           \
        REQUIRE_CUDA(name);                              \
        meter_begin_capture();                           \
        CUresult result = cuda.name arguments;           \
        if (result != CUDA_SUCCESS) meter_end_capture(); \
        return result;                                   \
    }

// A ruined capture ends with an error, so the result does not tell whether one ended.
#define END(name, meaning)                                                               \
    CUresult name(CUstream stream, CUgraph *graph) {                                     \
        REQUIRE_CUDA(name);                                                              \
        bool was_capturing = stream_is_capturing(meaning(stream));                       \
        CUresult result = cuda.name(stream, graph);                                      \
        if (was_capturing && !stream_is_capturing(meaning(stream))) meter_end_capture(); \
        return result;                                                                   \
    }

#define END_CIG(name)                \
    CUresult name(CUstream stream) { \
        REQUIRE_CUDA(name);          \
        TRY(cuda.name(stream));      \
        meter_end_capture();         \
        return CUDA_SUCCESS;         \
    }

// clang-format off
#define CAPTURES(suffix, meaning) \
    BEGIN(cuStreamBeginCapture##suffix, (CUstream stream), (stream)) \
    BEGIN(cuStreamBeginCapture_v2##suffix, (CUstream stream, int mode), (stream, mode)) \
    BEGIN(cuStreamBeginCaptureToGraph##suffix, \
          (CUstream stream, CUgraph graph, const CUgraphNode *after, const void *edges, \
           size_t count, int mode), \
          (stream, graph, after, edges, count, mode)) \
    BEGIN(cuStreamBeginRecaptureToGraph##suffix, \
          (CUstream stream, int mode, CUgraph graph, void *callback, void *data), \
          (stream, mode, graph, callback, data)) \
    BEGIN(cuStreamBeginCaptureToCig##suffix, (CUstream stream, void *parameters), (stream, parameters)) \
    END_CIG(cuStreamEndCaptureToCig##suffix) \
    END(cuStreamEndCapture##suffix, meaning)
// clang-format on

CAPTURES(, legacy)
CAPTURES(_ptsz, per_thread)
