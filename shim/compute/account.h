// A context's closed batches: prepaid at an estimate, then settled by what their events measured.
#pragma once

#include "compute/bucket.h"
#include "compute/timeline.h"
#include "cuda_abi.h"
#include "lock.h"

// A batch aims at this much GPU time. Its two events then cost 0.3% beside 20 us kernels.
#define BATCH_NS (2 * MS)

enum { BATCH_STREAMS = 8, PENDING_BATCHES = 64, SPARE_EVENTS = 64, GRAPH_COSTS = 256 };

struct batch {
    CUgraphExec graph; // set if the batch is one launch of this graph
    int launches;
    int stream_count;
    bool fresh;      // nothing was in flight when it opened
    bool stale;      // the program paused unseen, so its events span idle time
    bool untimed;    // an event is missing: the estimate stands
    bool overdue;    // we gave up waiting for it
    int64_t cost_ns; // expected of each launch
    int64_t prepaid_ns;
    struct span {
        CUstream stream;
        CUevent start, end;
    } spans[BATCH_STREAMS];
};

struct account {
    struct lock lock;
    _Atomic uint64_t life; // grows when the context ends, and its events with it
    int64_t cost_ns;       // of a launch; 0 until one is timed
    int64_t graph_cost_ns; // of the graph timed last: the guess for a new one
    int64_t last_batch_ns;
    int64_t usual_charge_ns, carried_ns; // of long kernels
    int pending_count, spare_count;
    // Events tell only differences, so the last one settled is kept, with its place in time.
    CUevent anchor;
    int64_t anchor_ns;
    struct timeline timeline;
    CUevent spares[SPARE_EVENTS];
    struct batch pending[PENDING_BATCHES]; // oldest first
    struct graph_cost {
        CUgraphExec graph;
        int64_t cost_ns;
    } graph_costs[GRAPH_COSTS];
};

struct context;

// Makes our own driver calls harmless to the program: no capture minds them, and its current
// context is put back.
struct visit {
    int mode;
    bool pushed;
};

struct visit visit_begin(const struct context *context, CUcontext current);
void visit_end(const struct visit *visit);

#define VISIT_SCOPE(context, current)                                            \
    __attribute__((cleanup(visit_end), unused)) const struct visit scope_visit = \
        visit_begin(context, current)

// These need a visit.

// These two also need the lock.
void account_settle_locked(struct context *context, struct terms terms);
void account_begin(struct account *account, struct batch *batch);

void account_add_stream(struct context *context, struct batch *batch, CUstream stream);
// Records the end events, unless the batch is untimed, and prepays.
void account_close(struct context *context, struct batch *batch);
// Settles what has finished, unless another thread is at it.
void account_settle(struct context *context);

// Keeps every thread off the context's events during a call that may destroy them.
void account_hold(struct context *context);
void account_release(struct context *context, bool ended);
