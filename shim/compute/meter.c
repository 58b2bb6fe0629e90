#include "compute/meter.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "compute/bucket.h"
#include "compute/pace.h"
#include "loader.h"

// A batch that stays open for this long, twice the GPU time it aims at, holds an unseen wait.
#define STALE_NS (4 * MS)
// A thread can sit in a launch for as long as a kernel runs.
#define LANE_PATIENCE_NS (100 * MS)

THREAD_LOCAL struct lane *meter_lane;
#define THIS_THREAD ((const void *)&meter_lane)

static _Atomic(struct lane *) lanes; // never freed
static atomic_int captures;

static bool uses(const struct lane *lane, CUstream stream) {
    for (int i = 0; i < lane->batch.stream_count; i++)
        if (lane->batch.spans[i].stream == stream) return true;
    return false;
}

// Needs the lane's lock.
static void close_lane(struct lane *lane, bool stale, CUcontext current) {
    if (!PEEK(lane->open)) return;
    lane->room = 0;
    POKE(lane->open, false);
    if (lane->life != lane->context->account.life) return;
    lane->batch.stale = stale;
    // Only its own thread can reach a per-thread stream.
    bool out_of_reach = lane->owner != THIS_THREAD && uses(lane, CU_STREAM_PER_THREAD);
    if (lane->tainted || out_of_reach) lane->batch.stale = lane->batch.untimed = true;
    VISIT_SCOPE(lane->context, current);
    account_close(lane->context, &lane->batch);
}

static void close_early(struct lane *lane) {
    if (PEEK(lane->open)) close_lane(lane, lane_is_stale(lane), current_handle());
}

void meter_close_full(struct lane *lane) {
    // A batch of one has no pause in it, however long its launch took.
    bool stale = lane->batch.launches > 1 && lane_is_stale(lane);
    close_lane(lane, stale, lane->stream > CU_STREAM_PER_THREAD ? current_handle() : lane->handle);
}

// No driver call is safe this late in a thread's life, so whoever comes next closes its batches.
static void thread_ended(void *owner) {
    meter_lane = NULL;
    for (struct lane *lane = lanes; lane; lane = lane->next)
        if (lane->owner == owner) lane->owner = NULL;
}

static struct lock watching;

static void watch_this_thread(void) {
    static pthread_key_t key;
    static bool has_key;
    __typeof__(pthread_key_create) *create = LIBC(pthread_key_create);
    __typeof__(pthread_setspecific) *set = LIBC(pthread_setspecific);
    if (!create || !set) return; // then there are no other threads
    LOCK_SCOPE(&watching);
    has_key = has_key || create(&key, thread_ended) == 0;
    if (has_key) set(key, THIS_THREAD);
}

static struct lane *new_lane(struct context *context) {
    struct lane *lane = aligned_alloc(_Alignof(struct lane), sizeof *lane);
    if (!lane) return NULL;
    struct timespec tick = {0};
    clock_getres(CLOCK_MONOTONIC_COARSE, &tick);
    *lane = (struct lane){
        .context = context,
        .owner = THIS_THREAD,
        .stale_after_ns = MAX(STALE_NS, tick.tv_nsec) + tick.tv_nsec / 2,
        .next = lanes,
    };
    while (!atomic_compare_exchange_weak(&lanes, &lane->next, lane)) continue;
    return lane;
}

static bool take_over(struct lane *lane) {
    if (lane->owner) return false;
    LOCK_SCOPE(&lane->lock);
    if (lane->owner) return false;
    close_early(lane);
    lane->owner = THIS_THREAD;
    return true;
}

static struct lane *own_lane(struct context *context) {
    if (meter_lane && meter_lane->context == context) return meter_lane;
    for (struct lane *lane = lanes; lane; lane = lane->next)
        if (lane->context == context && lane->owner == THIS_THREAD) return lane;
    watch_this_thread();
    for (struct lane *lane = lanes; lane; lane = lane->next)
        if (lane->context == context && take_over(lane)) return lane;
    return new_lane(context);
}

// Also true of the legacy stream when a launch on it would offend a capture.
bool stream_is_capturing(CUstream stream) {
    int status = CU_CAPTURE_STATUS_NONE;
    CUresult result = CUDA_CALL(cuStreamIsCapturing, stream, &status);
    return status != CU_CAPTURE_STATUS_NONE || result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
}

// Needs the lane's lock, and lets it go while it waits: nobody must queue behind our sleep.
static void open_batch(struct lane *lane, CUstream stream, CUgraphExec graph, CUcontext current) {
    struct context *context = lane->context;
    VISIT_SCOPE(context, current);
    lock_release(&lane->lock);
    struct batch batch = {.graph = graph};
    int size = pace_open(context, &batch);
    lock_take(&lane->lock);
    lane->batch = batch;
    lane->tainted = false;
    lane->stale_at_ns = read_clock(CLOCK_MONOTONIC_COARSE) + lane->stale_after_ns;
    lane->handle = context->handle;
    lane->life = context->account.life;
    lane->open = true; // before we look at `captures`: a capture that begins later sees it
    lane->room = captures ? 1 : size;
    account_add_stream(context, &lane->batch, stream);
}

struct lane *meter_enter_slowly(CUstream stream, CUgraphExec graph) {
    if (tenant_join() != TENANT_JOINED || !tenant_is_metered()) return NULL;
    if (meter_lane && meter_lane->launching) return NULL;
    CUcontext current = current_handle();
    struct context *context;
    context_of(handle_of_stream(stream, current), &context);
    struct lane *lane = context ? own_lane(context) : NULL;
    if (!lane || lane->launching) return NULL;
    meter_lane = lane;

    lock_take(&lane->lock);
    bool known = PEEK(lane->open) && uses(lane, stream);
    bool stale = PEEK(lane->open) && lane_is_stale(lane);
    if (graph || stale || lane->life != context->account.life ||
        (!known && lane->batch.stream_count == BATCH_STREAMS))
        close_lane(lane, stale, current);
    if (!PEEK(lane->open) || !known) {
        if (stream_is_capturing(stream)) { // recorded, not run
            lock_release(&lane->lock);
            return NULL;
        }
        if (PEEK(lane->open)) {
            VISIT_SCOPE(context, current);
            account_add_stream(context, &lane->batch, stream);
        } else {
            open_batch(lane, stream, graph, current);
        }
    }
    lane->stream = stream;
    lane->launching = true;
    return lane;
}

static bool is_inside_launch(const struct lane *lane) {
    return lane == meter_lane && lane->launching;
}

void meter_close_own(void) {
    struct lane *lane = meter_lane;
    if (!lane || !PEEK(lane->open) || lane->launching) return;
    LOCK_SCOPE(&lane->lock);
    close_early(lane);
}

void meter_settle_other_cards(const struct context *resting) {
    for (struct lane *lane = lanes; lane; lane = lane->next) {
        if (lane->owner != THIS_THREAD || lane->context->card == resting->card ||
            !lock_try(&lane->lock))
            continue;
        close_early(lane);
        lock_release(&lane->lock);
        if (!PEEK(tenant.slot->cards[lane->context->card].due_ns)) continue;
        VISIT_SCOPE(lane->context, resting->handle);
        account_settle(lane->context);
    }
}

// A wait often ends the work that another thread launched, as in PyTorch's backward pass.
struct context *meter_begin_wait(CUstream stream) {
    if (tenant.state != TENANT_JOINED) return NULL;
    for (struct lane *lane = lanes; lane; lane = lane->next) {
        if (!PEEK(lane->open) || !lock_try(&lane->lock)) continue;
        const void *owner = lane->owner;
        bool awaited = stream <= CU_STREAM_LEGACY || uses(lane, stream);
        if (owner == THIS_THREAD || !owner || (awaited && !uses(lane, CU_STREAM_PER_THREAD)))
            close_early(lane);
        lock_release(&lane->lock);
    }
    struct context *context = context_find(current_handle());
    if (context) bucket_begin_wait(context->card);
    return context;
}

void meter_end_wait(struct context *context) {
    if (!context) return;
    bucket_end_wait(context->card);
    VISIT_SCOPE(context, context->handle);
    account_settle(context);
}

// Closes the open batches that use the stream or the context, or all if neither is given.
static void close_lanes(CUstream stream, const struct context *context) {
    for (struct lane *lane = lanes; lane; lane = lane->next) {
        if (!lane->open || (context && lane->context != context)) continue;
        if (is_inside_launch(lane) || !lock_wait(&lane->lock, LANE_PATIENCE_NS)) {
            lane->tainted = true;
            continue;
        }
        if (!stream || uses(lane, stream)) close_early(lane);
        lock_release(&lane->lock);
    }
}

void meter_close_stream(CUstream stream) {
    if (stream) close_lanes(stream, NULL);
}

void meter_close_context(const struct context *context) { close_lanes(NULL, context); }

void meter_begin_capture(void) {
    captures++;
    close_lanes(NULL, NULL);
}

void meter_end_capture(void) {
    int count = captures;
    while (count > 0 && !atomic_compare_exchange_weak(&captures, &count, count - 1)) continue;
}

void meter_after_fork(void) {
    lanes = NULL;
    meter_lane = NULL;
    captures = 0;
    lock_release(&watching);
    bucket_after_fork();
}
