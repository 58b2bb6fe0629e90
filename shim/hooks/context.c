#include "context.h"
#include "hooks/hook.h"

// A layer below us may answer one form of these calls with another, through our exports.
static THREAD_LOCAL bool inside;

#define BELOW(call) (inside = true, result = (call), inside = false, result)

static bool primary_is_active(CUdevice device) {
    unsigned flags;
    int active = 1;
    CUDA_CALL(cuDevicePrimaryCtxGetState, device, &flags, &active);
    return active;
}

#define CREATE(name, is_primary, undo, parameters, arguments)                                     \
    CUresult name parameters {                                                                    \
        REQUIRE_TENANT(name, UNPACK arguments);                                                   \
        if (inside || !context) return cuda.name arguments;                                       \
        struct birth birth = {.device = device, .primary = (is_primary)};                         \
        TRY(context_prepare(&birth));                                                             \
        CUresult result;                                                                          \
        if (context_finish(&birth, BELOW(cuda.name arguments) == CUDA_SUCCESS ? *context : NULL)) \
            return result;                                                                        \
        undo;                                                                                     \
        return CUDA_ERROR_OUT_OF_MEMORY;                                                          \
    }

static void release_primary(CUdevice device) {
    if (cuDevicePrimaryCtxRelease_v2(device) == CUDA_ERROR_NOT_FOUND)
        cuDevicePrimaryCtxRelease(device);
}

// clang-format off
CREATE(cuDevicePrimaryCtxRetain, true, release_primary(device),
       (CUcontext *context, CUdevice device), (context, device))
CREATE(cuCtxCreate, false, cuCtxDestroy_v2(*context),
       (CUcontext *context, unsigned flags, CUdevice device), (context, flags, device))
CREATE(cuCtxCreate_v2, false, cuCtxDestroy_v2(*context),
       (CUcontext *context, unsigned flags, CUdevice device), (context, flags, device))
CREATE(cuCtxCreate_v3, false, cuCtxDestroy_v2(*context),
       (CUcontext *context, void *affinity, int count, unsigned flags, CUdevice device),
       (context, affinity, count, flags, device))
CREATE(cuCtxCreate_v4, false, cuCtxDestroy_v2(*context),
       (CUcontext *context, void *parameters, unsigned flags, CUdevice device),
       (context, parameters, flags, device))
// clang-format on

#define END(name, Type, argument, find, has_ended)                                         \
    CUresult name(Type argument) {                                                         \
        REQUIRE_TENANT(name, argument);                                                    \
        struct context *ending = inside ? NULL : find(argument);                           \
        if (!ending) return cuda.name(argument);                                           \
        context_suspend(ending);                                                           \
        CUresult result;                                                                   \
        context_resume(ending, BELOW(cuda.name(argument)) == CUDA_SUCCESS && (has_ended)); \
        return result;                                                                     \
    }

END(cuDevicePrimaryCtxRelease, CUdevice, device, context_find_primary, !primary_is_active(device))
END(cuDevicePrimaryCtxRelease_v2, CUdevice, device, context_find_primary,
    !primary_is_active(device))
END(cuDevicePrimaryCtxReset, CUdevice, device, context_find_primary, true)
END(cuDevicePrimaryCtxReset_v2, CUdevice, device, context_find_primary, true)
END(cuCtxDestroy, CUcontext, context, context_find, true)
END(cuCtxDestroy_v2, CUcontext, context, context_find, true)
