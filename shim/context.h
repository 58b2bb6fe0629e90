// The program's contexts: which card each is on, and what it takes just by existing.
#pragma once

#include "compute/account.h"
#include "driver.h"

// Never freed, so a pointer to one is always safe. It is used again once its handle is NULL.
struct context {
    struct context *next;
    _Atomic(CUcontext) handle;
    CUdevice device;
    int card;
    bool primary;
    atomic_bool suspended;  // a call that may end it is under way
    atomic_int attachments; // by cuCtxAttach
    struct context *parent; // of a green context: the primary one, which owns its memory
    uint64_t overhead_bytes;
    struct account account;
};

struct context *context_find(CUcontext handle);
struct context *context_find_primary(CUdevice device);

// Also takes on a context that was made by a way we don't see. On success `*context` is NULL if the
// handle is no usable context, which the driver will report; an error is our own refusal.
CUresult context_of(CUcontext handle, struct context **context);

INLINE CUcontext current_handle(void) {
    CUcontext handle = NULL;
    CUDA_CALL(cuCtxGetCurrent, &handle);
    return handle;
}

INLINE CUcontext handle_of_stream(CUstream stream, CUcontext current) {
    if (stream <= CU_STREAM_PER_THREAD || !cuda.cuStreamGetCtx) return current;
    return cuda.cuStreamGetCtx(stream, &current) == CUDA_SUCCESS ? current : NULL;
}

void context_add_green(CUcontext handle, CUdevice device);

// A context being made: context_prepare, then the driver's call, then context_finish.
struct birth {
    CUdevice device;
    int card; // negative if it is not ours to count
    bool primary;
    uint64_t reserved_bytes;
};

CUresult context_prepare(struct birth *birth);
// `handle` is NULL if the driver failed. False if the context proves too large, and must be ended.
bool context_finish(const struct birth *birth, CUcontext handle);

// A call that may end a context: context_suspend, then the driver's call, then context_resume.
void context_suspend(struct context *context);
void context_resume(struct context *context, bool ended);

void context_after_fork(void);
