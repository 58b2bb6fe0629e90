#include <stdlib.h>

#include "sim.h"

static CUstream all_streams;

// A destroyed stream keeps its queue until that has drained. Then its handle is used again.
static CUstream reusable_stream(CUcontext context) {
    for (CUstream stream = context->streams; stream; stream = stream->next)
        if (stream->of.destroyed && has_reached(stream, stream_tail(stream))) return stream;
    return NULL;
}

static CUresult set_up(CUstream made, CUcontext context, bool blocking, CUstream *stream) {
    if (!made) {
        engine_lock(&sim.engine);
        int queue = queue_open(sim.engine.machine, context->slot);
        engine_unlock(&sim.engine);
        made = queue == NONE ? NULL : calloc(1, sizeof *made);
        CHECK(made, CUDA_ERROR_OUT_OF_MEMORY);
        made->queue = queue;
        made->next = context->streams;
        context->streams = made;
        made->older = all_streams;
        all_streams = made;
    }
    made->of = child_of(context);
    made->blocking = blocking;
    made->ordered_at = stream_tail(made);
    *stream = made;
    return CUDA_SUCCESS;
}

CUresult new_stream(CUcontext context, bool blocking, CUstream *stream) {
    return set_up(NULL, context, blocking, stream);
}

CUresult find_stream(CUstream handle, CUstream *stream) {
    *stream = handle;
    if (handle > CU_STREAM_PER_THREAD)
        return is_live(handle) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
    CUcontext context;
    TRY(current_context(&context));
    *stream = context->legacy;
    if (handle != CU_STREAM_PER_THREAD) return CUDA_SUCCESS;
    for (*stream = context->streams; *stream; *stream = (*stream)->next)
        if ((*stream)->thread == &sim_calls) return CUDA_SUCCESS;
    TRY(new_stream(context, true, stream));
    (*stream)->thread = &sim_calls;
    return CUDA_SUCCESS;
}

CUresult drain_context(CUcontext context) {
    for (CUstream stream = context->streams; stream; stream = stream->next)
        wait_for(stream, stream_tail(stream));
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER();
    CUcontext context;
    TRY(current_context(&context));
    VALID(stream && flags <= CU_STREAM_NON_BLOCKING);
    return set_up(reusable_stream(context), context, !flags, stream);
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    ENTER();
    CHECK(stream > CU_STREAM_PER_THREAD && is_live(stream), CUDA_ERROR_INVALID_HANDLE);
    abandon_capture(stream);
    stream->of.destroyed = true;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) { return cuStreamDestroy_v2(stream); }

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    ENTER_UNLOCKED();
    VALID(context);
    if (stream <= CU_STREAM_PER_THREAD) return current_context(context);
    CHECK(is_live(stream), CUDA_ERROR_INVALID_HANDLE);
    *context = stream->of.context;
    return CUDA_SUCCESS;
}

static CUresult finish(CUstream handle, bool wait) {
    ENTER();
    CUstream stream;
    TRY(find_stream(handle, &stream));
    TRY(check_not_capturing(stream));
    TRY(check_unsafe_call());
    CUcontext context = stream->of.context;
    for (CUstream each = context->streams; each; each = each->next) {
        if (each != stream && !(stream == context->legacy && each->blocking)) continue;
        if (wait)
            wait_for(each, stream_tail(each));
        else
            CHECK(has_reached(each, stream_tail(each)), CUDA_ERROR_NOT_READY);
    }
    if (wait) release_at_sync();
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) { return finish(stream, false); }
CUresult cuStreamQuery_ptsz(CUstream stream) { return finish(per_thread(stream), false); }
CUresult cuStreamSynchronize(CUstream stream) { return finish(stream, true); }
CUresult cuStreamSynchronize_ptsz(CUstream stream) { return finish(per_thread(stream), true); }

// For tests: waits until the card has done all of this process's work, and changes nothing else.
EXPORT CUresult simDrain(void);
CUresult simDrain(void) {
    ENTER();
    for (CUstream stream = all_streams; stream; stream = stream->older)
        wait_for(stream, stream_tail(stream));
    return CUDA_SUCCESS;
}
