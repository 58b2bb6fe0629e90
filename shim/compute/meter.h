// Launches are paid for in GPU time, measured a batch at a time between two CUDA events.
//
// Each thread fills a batch of its own for each context, in a lane, so a launch that joins an open
// batch touches nothing that another thread writes. Everything dear happens between batches, in
// pace.c and account.c. The shim has no thread, so a batch ends only when the program calls in:
// with the launch that fills it, before a call that waits for the GPU, or, after a pause that we
// did not see, with one of the next few launches.
#pragma once

#include "context.h"
#include "tenant/tenant.h"

struct lane {
    struct lock lock; // held across a launch; another thread takes it only to close the batch
    bool launching; // only the owner looks: a call that comes back to us from below is not counted
    _Atomic bool open;
    int room;        // for more launches
    CUstream stream; // of the last launch
    CUcontext handle;
    int64_t stale_at_ns; // on the coarse clock
    int64_t stale_after_ns;
    struct batch batch;

    struct lane *next;
    struct context *context;
    uint64_t life;
    _Atomic(const void *) owner; // NULL once its thread has ended
    _Atomic bool tainted;        // one of its streams may be gone or capturing: record nothing
} __attribute__((aligned(128)));

// The lane of this thread's last launch.
extern THREAD_LOCAL struct lane *meter_lane;

// Gives the locked lane that the launch belongs to, or NULL if it is not to be counted.
struct lane *meter_enter_slowly(CUstream stream, CUgraphExec graph);
void meter_close_full(struct lane *lane);

// Open for so long that the program must have paused, and the card with it.
INLINE bool lane_is_stale(const struct lane *lane) {
    return read_clock(CLOCK_MONOTONIC_COARSE) >= lane->stale_at_ns;
}

INLINE struct lane *meter_enter(CUstream stream) {
    struct lane *lane = meter_lane;
    if (LIKELY(lane && lock_try(&lane->lock))) {
        // Even the coarse clock costs as much as the rest, so it is read at every eighth launch.
        // A default stream belongs to whichever context is current.
        if (LIKELY(lane->room && lane->stream == stream &&
                   (lane->room % 8 || !lane_is_stale(lane)) &&
                   (stream > CU_STREAM_PER_THREAD || current_handle() == lane->handle))) {
            lane->launching = true;
            return lane;
        }
        lock_release(&lane->lock);
    }
    return meter_enter_slowly(stream, NULL);
}

INLINE CUresult meter_leave(struct lane *lane, CUresult result) {
    if (UNLIKELY(!lane)) return result;
    lane->batch.launches += result == CUDA_SUCCESS;
    if (UNLIKELY(--lane->room == 0)) meter_close_full(lane);
    lane->launching = false;
    lock_release(&lane->lock);
    return result;
}

// Around a call that waits for the GPU. `stream` is NULL if it may wait for any.
struct context *meter_begin_wait(CUstream stream);
void meter_end_wait(struct context *context);

void meter_close_own(void);
// Of this thread's batches, while it rests in a visit to another context.
void meter_settle_other_cards(const struct context *resting);
// Before a stream or a context ends.
void meter_close_stream(CUstream stream);
void meter_close_context(const struct context *context);

// While any capture is under way no batch stays open, as a capture can spread to any stream.
void meter_begin_capture(void);
void meter_end_capture(void);
bool stream_is_capturing(CUstream stream);

void meter_after_fork(void);
