// This file decides when a thread may open its next batch, and how many launches go into it.
#include <string.h>

#include "meter/parts.h"

// The sums that set how often to sample are halved after this long, which spans most steps.
#define BUDGET_WINDOW_NS (500 * MS)
// A kernel may be waiting for the very launch that is held back, so a wait ends this much late.
#define TIMEOUT_NS (250 * MS)
// A tenant with little credit may have this much queued, which bounds what a jump in cost overruns.
#define QUEUED_NS (5 * MS)
// Any tenant may have this much queued, which bounds how long a neighbour waits for its share.
#define MAX_QUEUED_NS (150 * MS)
// Short launches may be followed by long ones, so with little credit a batch has at most so many.
enum { THROTTLED_LAUNCHES = 32 };
// Such a tenant may have so many full batches queued, which keeps the card busy while it sleeps.
enum { QUEUED_BATCHES = 3 };
// No batch has more launches than this, which is half of what the driver queues.
enum { MAX_LAUNCHES = 512 };
// Batches double in length with every so many that are queued, since a backlog needs few events.
enum { BATCHES_TO_DOUBLE = 8 };
// A queue whose batches have doubled this often is a long one.
enum { LONG_QUEUE_DOUBLINGS = 3 };
// A yielding tenant's queue is split into this many batches, so it is refilled before it runs dry.
enum { BATCHES_IN_SHORT_QUEUE = 4 };
// Its limit is for each stream, but all streams together may have only this many times as much.
enum { STREAMS_IN_SHORT_QUEUE = 3 };
// Every launch has at least this chance to be a sample, however cheap the launches seem.
#define MIN_CHANCE 1e-4

// A tenant with credit may queue as much as it can prepay, once it knows what a launch costs.
// Holding it back would keep its host work from overlapping the GPU's.
static bool may_queue_freely(const struct meter *meter, struct throttle throttle) {
    // A new tenant may have the full rate only because it has used nothing yet.
    if (!meter->cost_ns) return throttle.rate >= 1 && throttle.sharing != SHARING_SHARED;
    return throttle.rate >= 1 || bucket_has_credit(&meter->accounts, throttle);
}

// Returns the oldest batch if so much is queued that a launch must wait for it, and otherwise NULL.
static const struct batch *in_the_way(const struct meter_context *context,
                                      struct throttle throttle) {
    const struct batch *oldest = NULL;
    int count = 0, launches = 0;
    int64_t expected_ns = 0;
    for (int i = context->pending_count; i-- > 0;) {
        const struct batch *batch = &context->pending[i];
        if (batch->overdue) continue;
        oldest = batch;
        count++;
        launches += batch->launches;
        expected_ns += batch->launches * batch->cost_ns;
    }
    if (count >= PENDING_BATCHES - BATCHES_TO_DOUBLE) return oldest;
    if (count >= 2 && expected_ns >= MAX_QUEUED_NS) return oldest;
    bool too_much =
        launches >= QUEUED_BATCHES * THROTTLED_LAUNCHES || (count >= 2 && expected_ns >= QUEUED_NS);
    return too_much && !may_queue_freely(context->meter, throttle) ? oldest : NULL;
}

static int size_in_short_queue(int limit) { return (limit + 1) / BATCHES_IN_SHORT_QUEUE ?: 1; }

// Returns the batch that a yielding tenant must wait for, or NULL if its queue is short enough.
// Each stream has its own limit, so that a long kernel on one does not hold up the others.
static const struct batch *over_limit(const struct meter_context *context, CUstream stream,
                                      int limit) {
    const struct batch *oldest = NULL, *oldest_on_stream = NULL;
    int launches = size_in_short_queue(limit); // The next batch counts too.
    int on_stream = launches;
    for (int i = context->pending_count; i-- > 0;) {
        const struct batch *batch = &context->pending[i];
        if (batch->overdue) continue;
        oldest = batch;
        launches += batch->launches;
        if (batch_find_stream(batch, stream) < 0) continue;
        oldest_on_stream = batch;
        on_stream += batch->launches;
    }
    if (on_stream > limit) return oldest_on_stream;
    return launches > STREAMS_IN_SHORT_QUEUE * limit ? oldest : NULL;
}

// Little else is queued, so the card idles for as long as the thread oversleeps. It therefore
// sleeps through only the first half of the batch, and then polls until the batch is overdue.
static int64_t short_queue_delay(const struct meter *meter, const struct batch *oldest, int64_t now,
                                 int64_t waited_ns) {
    int64_t expected_ns = oldest->launches * oldest->cost_ns;
    int64_t running_ns = now - MAX(oldest->closed_ns, meter->settled_until_ns);
    int64_t sleep_ns = expected_ns / 2 - running_ns - SLOP_NS;
    if (sleep_ns > 0) return MIN(sleep_ns, MS);
    return waited_ns < expected_ns + MS ? 1 : SLOP_NS / 4;
}

// Returns how long a batch may take among rivals, even if its estimate is well short.
static int64_t longest_run_ns(const struct batch *batch, struct throttle throttle) {
    return (int64_t)(4 * (double)(batch->launches * batch->cost_ns) / throttle.backlog_share);
}

// Returns how long to wait for the GPU before looking again, or 0 if there is no need to wait.
static int64_t queue_delay(struct meter_context *context, struct throttle throttle, CUstream stream,
                           int64_t now, int64_t waited) {
    int limit = yield_queue_limit(context->meter, throttle, now);
    const struct batch *oldest = limit ? over_limit(context, stream, limit) : NULL;
    bool is_short = oldest;
    if (!oldest) oldest = in_the_way(context, throttle);
    if (!oldest) return 0;
    int64_t expected = oldest->launches * oldest->cost_ns;
    if (waited >= TIMEOUT_NS + longest_run_ns(oldest, throttle)) {
        for (int i = 0; i < context->pending_count; i++) context->pending[i].overdue = true;
        return 0;
    }
    if (is_short) return short_queue_delay(context->meter, oldest, now, waited);
    return CLAMP(MAX(expected, waited) / 2, SLOP_NS, MS);
}

// A program's first kernel may be spinning until a later launch, as a collective does. A new bucket
// is nearly empty, so that launch would wait for a debt that grows for ever. A small debt is
// therefore let pass until some work has finished.
static int64_t debt_delay(const struct meter_context *context, struct throttle throttle,
                          int64_t now) {
    const struct meter *meter = context->meter;
    int64_t ns = bucket_delay(&meter->accounts, now);
    if (meter->cost_ns || !context->pending_count || !context->pending[0].charged_ahead) return ns;
    return bucket_debt_is_small(&meter->accounts, throttle) ? 0 : ns;
}

static void note_resumed(struct meter_context *context, int64_t now, enum pause_kind after) {
    struct batch *last = newest(context);
    if (!last || last->resumed_ns) return;
    last->resumed_ns = now;
    last->followed_by = after;
}

// Counts time that the program spent on the host toward the sampling budget.
static void add_host_time(struct meter *meter, int64_t ns, int launches) {
    double usual = usual_host_ns(meter, launches);
    if ((double)ns - usual <= PAUSE_NS + usual) {
        meter->host_ns += (double)ns;
        return;
    }
    int64_t budget = pauses_budget(meter, ns - (int64_t)usual);
    meter->host_ns += usual;
    meter->pause_ns += (double)MIN(budget, BUDGET_WINDOW_NS);
}

void meter_resume(struct meter_context *context, int64_t now) {
    struct meter *meter = context->meter;
    note_resumed(context, now, PAUSE_ON_HOST);
    if (!meter->last_close_ns) return;
    int64_t gap = MAX(0, now - meter->last_close_ns);
    if (gap > PAUSE_NS) meter_settle(context, now); // This shows how busy the pause was.
    if (gap <= PAUSE_NS || !meter->waited_since_close) add_host_time(meter, gap, 0);
}

struct delay meter_delay(struct meter_context *context, CUstream stream, int64_t now,
                         int64_t waited_ns) {
    struct meter *meter = context->meter;
    meter_settle(context, now);
    struct throttle throttle = throttle_of(&meter->accounts, now);
    bool is_only_billed = throttle.sharing == SHARING_EXCLUSIVE && throttle.rate >= 1;
    struct delay delay = {DELAY_QUEUE, 0};
    if (!is_only_billed) delay.ns = queue_delay(context, throttle, stream, now, waited_ns);
    if (!delay.ns) delay = (struct delay){DELAY_DEBT, debt_delay(context, throttle, now)};
    if (!delay.ns) delay = (struct delay){DELAY_YIELD, yield_delay(meter, throttle, now)};
    if (!delay.ns) return (struct delay){0};
    // Had the last launch not ended its batch, the end event would have come before this delay.
    const struct batch *last = newest(context);
    if (last) note_mark(context, 2 * last->closed_ns - last->opened_ns);
    return delay;
}

// This is Marsaglia's xorshift generator, seeded from the clock.
static uint64_t next_random(struct meter *meter, int64_t now) {
    uint64_t bits = meter->random ?: (uint64_t)now * UINT64_C(0x9e3779b97f4a7c15) | 1;
    bits ^= bits << 13;
    bits ^= bits >> 7;
    return meter->random = bits ^ bits << 17;
}

// Returns the natural logarithm of a number in (0, 1], to five places. The shim links no libm.
static double logarithm(double x) {
    int doublings = 0;
    while (x < 0.7) {
        x *= 2;
        doublings++;
    }
    double z = (x - 1) / (x + 1), square = z * z;
    return 2 * z * (1 + square * (1.0 / 3 + square / 5)) - doublings * 0.69314718;
}

// Returns a random number that is above 0 and below 1.
static double next_uniform(struct meter *meter, int64_t now) {
    return (double)(next_random(meter, now) >> 11 | 1) * 0x1p-53;
}

// Every launch has the same chance, whatever came before it, so no rhythm of the program's can hide
// a kernel from the samples.
static void draw(struct meter *meter, struct countdown *countdown, int64_t every_ns, int doublings,
                 int64_t now) {
    double time_ns = MAX(meter->host_ns + meter->pause_ns, meter->gpu_ns) + BATCH_NS;
    double chance = CLAMP(time_ns / (meter->launches + 1) / (double)every_ns, MIN_CHANCE, 1);
    chance = MAX(chance / (1 << doublings), MIN(chance, 1 / (double)MAX_LAUNCHES));
    double uniform = next_uniform(meter, now);
    countdown->weight = 1 / chance;
    countdown->doublings = doublings;
    countdown->launches = chance < 1 ? (int)(logarithm(uniform) / logarithm(1 - chance)) : 0;
}

void meter_open(struct meter_context *context, struct batch *batch, struct countdown *countdown,
                int64_t now) {
    struct meter *meter = context->meter;
    struct throttle throttle = throttle_of(&meter->accounts, now);
    bool has_credit = may_queue_freely(meter, throttle);
    int doublings = context->pending_count / BATCHES_TO_DOUBLE;
    int64_t every_ns = throttle.sample_every_ns;
    if (countdown->weight == 0 || doublings < countdown->doublings)
        draw(meter, countdown, every_ns, doublings, now);

    int64_t cost_ns = meter->cost_ns ?: BATCH_NS;
    // When neighbours begin to yield, a backlog is charged at its old fraction for a moment, and
    // its launches seem too cheap. So a long queue is prepaid as if it had the whole card. A
    // tenant that is short of its guarantee is exempt, or the refunds could take it over its
    // ceiling for a few seconds.
    if (throttle.announces && !throttle.is_short && doublings >= LONG_QUEUE_DOUBLINGS)
        cost_ns = (int64_t)((double)cost_ns / throttle.backlog_share);
    // A tenant that is sampled less often has longer batches too.
    int64_t aim_ns = BATCH_NS / SAMPLE_EVERY_NS * every_ns;
    if (has_credit) aim_ns <<= doublings;
    int size = (int)CLAMP(aim_ns / cost_ns, 1, has_credit ? MAX_LAUNCHES : THROTTLED_LAUNCHES);
    int limit = yield_queue_limit(meter, throttle, now);
    if (limit) size = MIN(size, size_in_short_queue(limit));
    if (countdown->until_full > 0) size = MIN(size, countdown->until_full);
    countdown->until_full = size;
    memset(batch, 0, offsetof(struct batch, spans));
    batch->wants_sample = countdown->launches < size;
    batch->size = MIN(size, countdown->launches);
    // A program that waits very often gets end events before only some of its waits.
    batch->marks_wait = doublings || meter->between_waits_ns >= (double)every_ns ||
                        next_uniform(meter, now) * (double)every_ns < meter->between_waits_ns;
    batch->follows_wait = meter->waited_since_close;
    batch->has_credit = has_credit && !limit;
    batch->sample_weight = countdown->weight;
    batch->opened_ns = now;
    batch->cost_ns = cost_ns;
    sample_plan(meter, throttle, batch);
    announce_batch(context, throttle, batch);
    if (!meter->unsettled++) POKE(meter->accounts.activity->running_since_ns, now);
}

void meter_submit(struct meter_context *context, struct batch *batch, struct countdown *countdown) {
    struct meter *meter = context->meter;
    int64_t now = batch->closed_ns, expected_ns = batch->launches * batch->cost_ns;
    countdown->launches = MAX(0, countdown->launches - batch->launches);
    countdown->until_full -= batch->launches;
    if (countdown->until_full <= 0 || batch->is_full) batch->next_mark_ns = now;
    if (batch->sample.weight > 0) countdown->weight = 0;
    if (!batch->drained) {
        note_mark(context, now);
        add_host_time(meter, now - batch->opened_ns, batch->launches);
    }
    meter->launches += batch->launches;
    if (MAX(meter->host_ns + meter->pause_ns, meter->gpu_ns) > BUDGET_WINDOW_NS) {
        meter->launches /= 2;
        meter->host_ns /= 2;
        meter->pause_ns /= 2;
        meter->gpu_ns /= 2;
    }
    meter->last_close_ns = now;
    meter->waited_since_close = false;
    if (meter->unsettled == 1) POKE(meter->accounts.activity->running_since_ns, now);

    batch->prepaid_ns = expected_ns;
    bucket_draw(&meter->accounts, expected_ns);
    _Atomic int64_t *due = &usage_in_ledger(&meter->accounts)->due_ns;
    POKE(*due, MAX(PEEK(*due), now) + expected_ns);
    if (context->pending_count == PENDING_BATCHES)
        settle_overflow(context, batch, now);
    else
        memcpy(&context->pending[context->pending_count++], batch, batch_bytes(batch));
}

void meter_begin_wait(struct meter_context *context, CUstream stream, bool drains, bool is_open,
                      int64_t now) {
    struct meter *meter = context->meter;
    struct batch *last = newest(context);
    if (last && !is_open && !(drains && batch_may_drain(last, stream))) note_mark(context, now);
    if (last && now - last->closed_ns > PAUSE_NS) note_resumed(context, now, PAUSE_ON_HOST);
    int64_t since = MIN(now - meter->last_wait_ns, PAUSE_NS);
    follow(&meter->between_waits_ns, (double)since, meter->last_wait_ns ? USUAL_MEAN : 1);
    meter->last_wait_ns = now;
    announce_wait(meter, now);
}

void meter_end_wait(struct meter_context *context, int64_t now) {
    note_resumed(context, now, PAUSE_IN_WAIT);
    context->meter->last_close_ns = now;
    context->meter->waited_since_close = true;
    meter_settle(context, now);
    meter_abandon_wait(context->meter, now);
}

void meter_count_poll(const struct accounts *accounts, struct polling *polling,
                      const struct batch *batch, bool is_done, int64_t now) {
    int64_t progress = batch->opened_ns + batch->launches, gap = now - polling->at_ns;
    // After a longer gap the thread has been doing something else. The ledger's figure is doubled.
    if (polling->at_ns && progress == polling->progress && gap < PAUSE_NS)
        usage_in_ledger(accounts)->waited += 2 * gap;
    *polling = (struct polling){is_done ? 0 : now, progress};
}

void meter_poll(struct meter_context *context, int64_t now) {
    const struct batch *last = newest(context);
    if (last && now - last->closed_ns <= PAUSE_NS) return;
    note_resumed(context, now, PAUSE_ON_HOST);
    meter_settle(context, now);
}
