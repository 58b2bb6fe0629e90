#include "compute/account.h"

#include <inttypes.h>
#include <string.h>

#include "compute/recent.h"
#include "context.h"
#include "log.h"
#include "tenant/tenant.h"

// A start event fires only once the context runs, so a fresh batch's first turn is undisturbed.
#define CLEAN_NS MS
// Longer than the runs between a tenant's rests.
#define LONG_NS (20 * MS)

struct visit visit_begin(const struct context *context, CUcontext current) {
    struct visit visit = {.mode = relax_captures()};
    CUcontext wanted = context->handle;
    visit.pushed =
        wanted && wanted != current && CUDA_CALL(cuCtxPushCurrent_v2, wanted) == CUDA_SUCCESS;
    return visit;
}

void visit_end(const struct visit *visit) {
    if (visit->pushed) CUDA_CALL(cuCtxPopCurrent_v2, &(CUcontext){0});
    restore_captures(&visit->mode);
}

static CUevent take_event(struct account *account) {
    if (account->spare_count) return account->spares[--account->spare_count];
    CUevent event;
    return CUDA_CALL(cuEventCreate, &event, 0) == CUDA_SUCCESS ? event : NULL;
}

static void return_event(struct account *account, CUevent event) {
    if (event && account->spare_count < SPARE_EVENTS)
        account->spares[account->spare_count++] = event;
    else if (event)
        CUDA_CALL(cuEventDestroy_v2, event);
}

static struct graph_cost *graph_cost(struct account *account, CUgraphExec graph) {
    return &account->graph_costs[((uintptr_t)graph * UINT64_C(0x9e3779b97f4a7c15) >> 32) %
                                 GRAPH_COSTS];
}

static int64_t expected_cost(struct account *account, CUgraphExec graph) {
    int64_t cost = account->cost_ns;
    if (graph) {
        const struct graph_cost *known = graph_cost(account, graph);
        cost = known->graph == graph ? known->cost_ns : account->graph_cost_ns;
    }
    return cost ? cost : BATCH_NS;
}

// A rise is believed at once, a fall by halves.
static void learn_cost(struct account *account, const struct batch *batch, int64_t ns) {
    int64_t cost = expected_cost(account, batch->graph);
    int64_t seen = ns / batch->launches;
    // A stale batch teaches nothing, and must not be a way to run for free: shorten the next.
    cost = batch->stale ? MAX(cost, MIN(2 * cost, BATCH_NS)) : MAX(seen, (cost + seen + 1) / 2);
    if (!batch->graph) {
        account->cost_ns = cost;
        return;
    }
    account->graph_cost_ns = cost;
    *graph_cost(account, batch->graph) = (struct graph_cost){batch->graph, cost};
}

static bool elapsed(CUevent from, CUevent to, int64_t *ns) {
    float ms;
    if (CUDA_CALL(cuEventElapsedTime, &ms, from, to) != CUDA_SUCCESS) return false;
    *ns = (int64_t)((double)ms * MS);
    return true;
}

// The time that the batch's streams add to what is already charged. False if the driver won't say.
static bool measure(struct account *account, struct batch *batch, int64_t *total) {
    *total = 0;
    for (struct span *span = batch->spans; span < batch->spans + batch->stream_count; span++) {
        int64_t length;
        int64_t offset = 0;
        if (!elapsed(span->start, span->end, &length)) return false;
        if (account->anchor) elapsed(account->anchor, span->start, &offset);
        int64_t from = account->anchor_ns + offset;
        *total += timeline_cover(&account->timeline, from, from + length);
        CUevent old = account->anchor;
        account->anchor = span->end;
        account->anchor_ns = from + length;
        span->end = old;
    }
    return true;
}

// How long a long kernel seems depends on who happened to share the card with it, so its charge is
// right only on average. Drawing a running mean, and the difference by degrees, keeps that noise
// out of the tenant's pace. Nothing is lost: what is not drawn now is carried.
static int64_t smoothed(struct account *account, const struct batch *batch, int64_t charge) {
    enum { WEIGHT = 8, MOST_RATIO = 6 };
    int64_t usual = charge;
    if (batch->cost_ns > LONG_NS) {
        usual = account->usual_charge_ns;
        bool alike = charge < MOST_RATIO * usual && usual < MOST_RATIO * charge;
        usual = account->usual_charge_ns = alike ? usual + (charge - usual) / WEIGHT : charge;
    }
    int64_t carried = account->carried_ns + charge - usual;
    account->carried_ns = carried - carried / WEIGHT;
    return usual + carried / WEIGHT;
}

static void settle(struct context *context, struct batch *batch, struct terms terms) {
    struct account *account = &context->account;
    struct ledger_card *shared = &tenant.ledger->cards[context->card];
    struct ledger_usage *usage = &tenant.slot->cards[context->card];
    int64_t estimate = batch->launches * batch->cost_ns;
    int64_t ns;
    if (batch->launches && !batch->untimed && measure(account, batch, &ns)) {
        if (batch->stale) ns = MIN(ns, estimate);
    } else {
        ns = estimate;
        if (batch->launches && !batch->stale) shared->estimated_batches++;
    }
    if (batch->launches) learn_cost(account, batch, ns);
    account->last_batch_ns = ns;
    int64_t clean = batch->fresh ? MIN(ns, CLEAN_NS) : 0;
    int64_t charge = (int64_t)(terms.fit * ((double)clean + terms.own * (double)(ns - clean)));
    bucket_draw(context->card, smoothed(account, batch, charge) - batch->prepaid_ns);
    shared->charged_ns += (uint64_t)charge;
    recent_add(usage, charge);
    usage->busy_ns += (uint64_t)ns;
    usage->clean_ns += (uint64_t)clean;
    log_debug("card %d: %d launches took %" PRId64 " us, charged %" PRId64 " us at rate %.3f",
              context->card, batch->launches, ns / US, charge / US, terms.rate);
    for (int i = 0; i < batch->stream_count; i++) {
        return_event(account, batch->spans[i].start);
        return_event(account, batch->spans[i].end);
    }
}

static size_t batch_bytes(const struct batch *batch) {
    return offsetof(struct batch, spans) + (size_t)batch->stream_count * sizeof(struct span);
}

// Any answer but "not ready" ends the wait: an error then shows in the measuring.
static bool is_running(const struct batch *batch) {
    for (int i = 0; i < batch->stream_count && !batch->untimed; i++)
        if (CUDA_CALL(cuEventQuery, batch->spans[i].end) == CUDA_ERROR_NOT_READY) return true;
    return false;
}

// Oldest first. Batches that we gave up on do not hold up those behind them.
void account_settle_locked(struct context *context, struct terms terms) {
    struct account *account = &context->account;
    int kept = 0;
    bool blocked = false;
    for (int i = 0; i < account->pending_count; i++) {
        struct batch *batch = &account->pending[i];
        if (!blocked && !is_running(batch)) {
            settle(context, batch, terms);
            continue;
        }
        blocked |= !batch->overdue;
        if (kept != i) memcpy(&account->pending[kept], batch, batch_bytes(batch));
        kept++;
    }
    account->pending_count = kept;
    if (!kept && bucket_spans_cards()) POKE(tenant.slot->cards[context->card].due_ns, 0);
}

void account_settle(struct context *context) {
    if (!lock_try(&context->account.lock)) return;
    if (context->account.pending_count)
        account_settle_locked(context, bucket_terms(context->card, now_ns()));
    lock_release(&context->account.lock);
}

static void take_events(struct account *account, struct span *span) {
    span->start = take_event(account);
    span->end = take_event(account);
}

void account_begin(struct account *account, struct batch *batch) {
    batch->fresh = !account->pending_count;
    batch->cost_ns = expected_cost(account, batch->graph);
    take_events(account, &batch->spans[0]);
}

void account_add_stream(struct context *context, struct batch *batch, CUstream stream) {
    struct span *span = &batch->spans[batch->stream_count];
    if (batch->stream_count++) {
        LOCK_SCOPE(&context->account.lock);
        take_events(&context->account, span);
    }
    span->stream = stream;
    if (!span->start || !span->end || CUDA_CALL(cuEventRecord, span->start, stream) != CUDA_SUCCESS)
        batch->untimed = true;
}

void account_close(struct context *context, struct batch *batch) {
    struct account *account = &context->account;
    for (int i = 0; i < batch->stream_count && !batch->untimed; i++)
        batch->untimed =
            CUDA_CALL(cuEventRecord, batch->spans[i].end, batch->spans[i].stream) != CUDA_SUCCESS;
    struct terms terms = bucket_terms(context->card, read_clock(CLOCK_MONOTONIC_COARSE));
    batch->prepaid_ns =
        (int64_t)((double)(batch->launches * batch->cost_ns) * terms.own * terms.fit);

    LOCK_SCOPE(&account->lock);
    if (batch->cost_ns > LONG_NS && account->usual_charge_ns)
        batch->prepaid_ns = batch->launches * account->usual_charge_ns;
    bucket_draw(context->card, batch->prepaid_ns);
    if (bucket_spans_cards()) {
        _Atomic int64_t *due = &tenant.slot->cards[context->card].due_ns;
        int64_t now = now_ns();
        POKE(*due, MAX(PEEK(*due), now) + batch->launches * batch->cost_ns);
    }
    if (account->pending_count < PENDING_BATCHES) {
        memcpy(&account->pending[account->pending_count++], batch, batch_bytes(batch));
    } else {
        batch->untimed = true;
        settle(context, batch, terms);
    }
}

void account_hold(struct context *context) {
    VISIT_SCOPE(context, context->handle);
    lock_take(&context->account.lock);
    account_settle_locked(context, bucket_terms(context->card, now_ns()));
}

void account_release(struct context *context, bool ended) {
    struct account *account = &context->account;
    if (ended) { // what was still running stays paid at its estimate
        for (int i = 0; i < account->pending_count; i++)
            tenant.ledger->cards[context->card].charged_ns +=
                (uint64_t)account->pending[i].prepaid_ns;
        tenant.slot->cards[context->card].due_ns = 0;
        account->life++;
        account->pending_count = account->spare_count = account->timeline.count = 0;
        account->anchor = NULL;
    }
    lock_release(&account->lock);
}
