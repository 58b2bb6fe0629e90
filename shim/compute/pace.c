#include "compute/pace.h"

#include <inttypes.h>
#include <sched.h>

#include "compute/bucket.h"
#include "compute/meter.h"
#include "log.h"
#include "tenant/files.h"

// An eighth of a slice, so that the queue runs dry and the card's turn ends early.
#define POLITE_BATCH_NS (250 * US)
// A kernel may be waiting for the very launch that we hold back.
#define PATIENCE_NS (250 * MS)
// A sleep overshoots by about this much, and a batch's turn is this late for no reason.
#define SLOP_NS (150 * US)
#define LONGEST_YIELD_NS (20 * MS)
// Together these bound what a sudden jump in cost can overrun.
enum { MOST_LAUNCHES = 64, IN_FLIGHT = 2 };

// The oldest batch that a launch must wait for, if too many are in flight.
static const struct batch *in_the_way(const struct account *account, int allowed) {
    const struct batch *oldest = NULL;
    int count = 0;
    for (int i = account->pending_count; i-- > 0;) {
        if (account->pending[i].overdue) continue;
        oldest = &account->pending[i];
        count++;
    }
    return count > allowed ? oldest : NULL;
}

// A tenant far below its share may queue as much as it can prepay. Holding it back would keep its
// host work from overlapping the GPU's.
static int allowed_in_flight(int card, struct terms terms) {
    if (terms.manners != MANNERS_NONE) return 0;
    return bucket_is_ample(card, terms) ? PENDING_BATCHES / 2 : IN_FLIGHT;
}

// How long to wait for the GPU before looking again; 0 if there is no need.
static int64_t queue_rest(struct context *context, struct terms terms, int64_t waited) {
    struct account *account = &context->account;
    const struct batch *oldest = in_the_way(account, allowed_in_flight(context->card, terms));
    if (!oldest) return 0;
    int64_t expected = oldest->launches * oldest->cost_ns;
    if (waited >= PATIENCE_NS + 4 * expected) {
        log_debug("gave up waiting for a batch after %" PRId64 " ms", waited / MS);
        for (int i = 0; i < account->pending_count; i++) account->pending[i].overdue = true;
        return 0;
    }
    if (terms.manners == MANNERS_NONE)
        return MAX(SLOP_NS, MIN((int64_t)((double)expected * terms.own / 2), MS));
    // Nothing is queued behind a polite batch, so the card idles for as long as we oversleep.
    int64_t early = expected - waited - SLOP_NS;
    return early > 0 ? MIN(early, MS) : waited < expected + SLOP_NS ? 1 : SLOP_NS / 4;
}

enum peers { PEERS_IDLE, PEERS_WORKING, PEERS_STUCK };

// A collective spins until every rank has launched it, and is billed meanwhile. If one rank went to
// rest a launch ahead of another, that bill would bring the next rest, and so on until no work is
// done. So a rest begins only when no work is late on the tenant's other cards: until then the
// others launch on, one at a time, and so stop at the same place.
static enum peers look_at_peers(int own_card, int64_t now) {
    enum peers peers = PEERS_IDLE;
    for (uint32_t index = 0, span = ledger_span(tenant.ledger); index < span; index++) {
        const struct ledger_slot *slot = &tenant.ledger->slots[index];
        for (int card = 0; card < (int)tenant.card_count; card++) {
            int64_t due = PEEK(slot->cards[card].due_ns);
            // Only a process that is waiting would have noticed the end of its work.
            bool watched = slot == tenant.slot || PEEK(slot->cards[card].waited) % 2;
            if (card == own_card || !due || !watched) continue;
            if (now > due + SLOP_NS) return PEERS_STUCK;
            peers = PEERS_WORKING;
        }
    }
    return peers;
}

// The rest of a tenant that works on several cards; 0 if this thread is to make one more launch.
static int64_t rest_with_peers(struct context *context, struct terms terms, bool drained,
                               int64_t now) {
    meter_settle_other_cards(context);
    enum peers peers = look_at_peers(context->card, now);
    if (peers == PEERS_STUCK && bucket_can_lend(context->card, terms)) return drained ? 0 : 1;
    return peers == PEERS_WORKING || !drained ? SLOP_NS / 4 : MS / 2;
}

// Gives the time afterwards.
static int64_t rest(int card, int64_t ns, bool for_gpu, bool for_debt, int64_t began) {
    if (for_gpu) bucket_begin_wait(card);
    if (ns > 1)
        nap(ns);
    else
        sched_yield();
    if (for_gpu) bucket_end_wait(card);
    int64_t now = now_ns();
    if (for_debt) bucket_count_sleep(card, began, now);
    return now;
}

// By the tenant's own time. The cost includes others' turns, and a queue that is cut short by
// those would run dry before the end of its own.
static int batch_size(const struct batch *batch, struct terms terms) {
    double aim = terms.manners == MANNERS_NONE ? BATCH_NS / terms.own : POLITE_BATCH_NS;
    // The lower the rate, the longer an overrun takes to repay.
    double most = (double)MOST_LAUNCHES * MIN(1, MAX(0.25, 3 * terms.rate));
    return (int)MAX(1, MIN(aim / (double)batch->cost_ns, most));
}

int pace_open(struct context *context, struct batch *batch) {
    struct account *account = &context->account;
    int card = context->card;
    int64_t waited = 0;
    for (int64_t now = now_ns();;) {
        struct terms terms = bucket_terms(card, now);
        lock_take(&account->lock);
        account_settle_locked(context, terms);
        bool drained = !account->pending_count;
        int64_t for_gpu = queue_rest(context, terms, waited);
        int64_t for_debt = for_gpu ? 0 : bucket_rest(now);
        // A batch that took longer to come back than to run stood behind another tenant's turn.
        // That tenant has more to do, so one that gives way keeps off the card for twice as long.
        int64_t excess = waited - account->last_batch_ns;
        bool yields = !for_gpu && terms.manners == MANNERS_YIELDING && excess > 2 * SLOP_NS;
        bool one_more = false;
        if (for_debt && bucket_spans_cards()) {
            lock_release(&account->lock);
            for_debt = rest_with_peers(context, terms, drained, now);
            one_more = !for_debt;
            lock_take(&account->lock);
        }
        if (!for_gpu && !for_debt && !yields) {
            account_begin(account, batch);
            lock_release(&account->lock);
            return batch->graph || one_more ? 1 : batch_size(batch, terms);
        }
        lock_release(&account->lock);

        int64_t before = now;
        if (for_gpu)
            now = rest(card, for_gpu, true, false, now);
        else if (for_debt)
            now = rest(card, for_debt, !drained, true, now);
        else
            now = rest(card, MIN(2 * excess, LONGEST_YIELD_NS), true, false, now);
        waited = for_gpu ? waited + now - before : 0;
    }
}
