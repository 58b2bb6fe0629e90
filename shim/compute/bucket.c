#include "compute/bucket.h"

#include "lock.h"
#include "tenant/tenant.h"

// Credit saved while idle, as time at the tenant's rate. It absorbs a burst of requests.
#define CREDIT_NS (200 * MS)
// A tenant in debt rests until it can run for this long times its rate. The daemon's correction
// holds only for runs that span many of the card's slices.
#define RUN_NS (40 * MS)
// Each rest of a job on several cards costs it a little time in collectives.
#define SPANNING_RUN_NS (120 * MS)
#define LONGEST_NAP_NS (10 * MS)
// With the daemon silent, nobody would end politeness; later its rate is too old to trust.
#define POLITE_FOR_NS SECOND
#define RATE_FOR_NS (60 * SECOND)
// A tenant with no guarantee on a full card still moves.
#define LEAST_RATE 0.01

static struct process_card {
    struct lock lock;
    int waiters;
    _Atomic int64_t slept_until_ns;
} process[MAX_CARDS];

static atomic_bool spans_cards;

static double fraction(uint32_t ppm) { return ppm && ppm < PPM ? ppm / (double)PPM : 1; }

struct terms bucket_terms(int card, int64_t now) {
    const struct policy_card *policy = &tenant.policy->cards[card];
    double ceiling = fraction(PEEK(policy->ceiling_ppm));
    int64_t heartbeat = PEEK(tenant.policy->heartbeat_ns);
    if (!heartbeat || now - heartbeat > RATE_FOR_NS)
        return (struct terms){ceiling, 1, 1, MANNERS_NONE};
    double rate = PEEK(policy->rate_ppm) / (double)PPM;
    return (struct terms){
        .rate = MIN(ceiling, MAX(rate, LEAST_RATE)),
        .fit = fraction(PEEK(policy->fit_ppm)),
        .own = fraction(PEEK(tenant.policy->processes[card][tenant.slot_index].own_ppm)),
        .manners = now - heartbeat < POLITE_FOR_NS
                       ? (enum manners)MIN(PEEK(policy->manners), MANNERS_YIELDING)
                       : MANNERS_NONE,
    };
}

void bucket_draw(int card, int64_t ns) { tenant.ledger->cards[card].balance_ns -= ns; }

// Moves a shared clock up to `now`, and gives the time that this caller alone may count.
static int64_t advance(_Atomic int64_t *clock, int64_t now) {
    int64_t was = *clock;
    // A value far ahead of ours comes from an earlier boot, and is simply replaced.
    while (was < now || was > now + SECOND)
        if (atomic_compare_exchange_weak(clock, &was, now))
            return was >= 0 && was < now ? now - was : 0;
    return 0;
}

static int64_t refill(struct ledger_card *bucket, double rate, int64_t now) {
    int64_t earned = (int64_t)((double)advance(&bucket->refilled_at_ns, now) * rate);
    int64_t full = (int64_t)(CREDIT_NS * rate);
    int64_t balance = bucket->balance_ns;
    int64_t refilled;
    // At the full rate nothing repays a debt, so small overcharges would add up for hours, and fall
    // due all at once when the rate is next lowered.
    int64_t lowest = rate < 1 ? INT64_MIN : -RUN_NS;
    do refilled = MAX(lowest, balance > full - earned ? full : balance + earned);
    while (!atomic_compare_exchange_weak(&bucket->balance_ns, &balance, refilled));
    return refilled;
}

static int64_t rest_on(int card, int64_t now) {
    struct ledger_card *bucket = &tenant.ledger->cards[card];
    double rate = bucket_terms(card, now).rate;
    int64_t balance = refill(bucket, rate, now);
    int64_t target =
        (int64_t)((double)(PEEK(spans_cards) ? SPANNING_RUN_NS : RUN_NS) * rate * (1 - rate));
    bool resting = rate < 1 && (balance < 0 || (PEEK(bucket->resting) && balance < target));
    if (resting != PEEK(bucket->resting)) POKE(bucket->resting, resting);
    return resting ? (int64_t)MIN(((double)target - (double)balance) / rate + 1, LONGEST_NAP_NS)
                   : 0;
}

// A tenant rests on all its cards together. Otherwise one rank of a job would sleep while its
// peer's collective spins and is billed, and then they would swap.
int64_t bucket_rest(int64_t now) {
    int64_t longest = 0;
    int used = 0;
    for (uint32_t card = 0; card < tenant.card_count; card++) {
        const struct ledger_card *bucket = &tenant.ledger->cards[card];
        if (!PEEK(bucket->balance_ns) && !PEEK(bucket->refilled_at_ns)) continue;
        int64_t ns = rest_on((int)card, now);
        longest = MAX(longest, ns);
        used++;
    }
    if (used > 1 && !PEEK(spans_cards)) POKE(spans_cards, true);
    return longest;
}

bool bucket_spans_cards(void) { return PEEK(spans_cards); }

bool bucket_is_ample(int card, struct terms terms) {
    return (double)PEEK(tenant.ledger->cards[card].balance_ns) > CREDIT_NS * terms.rate / 2;
}

bool bucket_can_lend(int card, struct terms terms) {
    return (double)PEEK(tenant.ledger->cards[card].balance_ns) > -CREDIT_NS * terms.rate;
}

// Time in which several threads or processes slept counts once.
void bucket_count_sleep(int card, int64_t from, int64_t to) {
    struct ledger_card *bucket = &tenant.ledger->cards[card];
    int64_t of_process = advance(&process[card].slept_until_ns, to);
    int64_t of_tenant = advance(&bucket->throttled_until_ns, to);
    tenant.slot->cards[card].slept_ns += (uint64_t)MIN(of_process, to - from);
    bucket->throttled_ns += (uint64_t)MIN(of_tenant, to - from);
}

void bucket_begin_wait(int card) {
    LOCK_SCOPE(&process[card].lock);
    if (process[card].waiters++ == 0) tenant.slot->cards[card].waited += 1 - 2 * now_ns();
}

void bucket_end_wait(int card) {
    LOCK_SCOPE(&process[card].lock);
    if (--process[card].waiters == 0) tenant.slot->cards[card].waited += 2 * now_ns() - 1;
}

void bucket_after_fork(void) {
    for (int card = 0; card < MAX_CARDS; card++) process[card] = (struct process_card){0};
}
