#include "context.h"

#include <stdlib.h>

#include "compute/meter.h"
#include "log.h"
#include "memory/blocks.h"
#include "memory/hidden.h"
#include "memory/pools.h"
#include "memory/quota.h"
#include "memory/reserve.h"
#include "tenant/cards.h"

static _Atomic(struct context *) contexts;
static struct lock listing;
// One context is made or ended at a time on a card, so that its cost can be told from the next.
static struct lock lifecycle[MAX_CARDS];

struct context *context_find(CUcontext handle) {
    struct context *context = handle ? contexts : NULL;
    while (context && context->handle != handle) context = context->next;
    return context;
}

struct context *context_find_primary(CUdevice device) {
    LOCK_SCOPE(&listing);
    struct context *context = contexts;
    while (context && !(context->handle && context->primary && context->device == device))
        context = context->next;
    return context;
}

// A record keeps its card for good, so a thread that still holds it can't charge another.
static struct context *enlist(const struct birth *birth, CUcontext handle, struct context *parent) {
    LOCK_SCOPE(&listing);
    struct context *context = contexts;
    while (context && (context->handle || context->card != birth->card)) context = context->next;
    if (!context) {
        if (!(context = calloc(1, sizeof *context))) return NULL;
        context->card = birth->card;
        context->next = contexts;
        contexts = context;
    }
    context->device = birth->device;
    context->primary = birth->primary;
    context->parent = parent;
    context->attachments = 0;
    context->overhead_bytes = 0;
    context->handle = handle;
    return context;
}

void context_add_green(CUcontext handle, CUdevice device) {
    struct context *parent = context_find_primary(device);
    if (parent && !context_find(handle))
        enlist(&(struct birth){.device = device, .card = parent->card}, handle, parent);
}

static bool has_context(int card) {
    for (struct context *context = contexts; context; context = context->next)
        if (context->handle && context->card == card) return true;
    return false;
}

// Ends the change that made a context, turning its reservation into its real cost if NVML tells
// that. False if it does not fit.
static bool charge(const struct birth *birth, CUcontext handle) {
    int card = birth->card;
    bool first = !has_context(card);
    struct context *context = enlist(birth, handle, NULL);
    uint64_t before = own_hidden_bytes(card);
    hidden_store(&tenant.slot->cards[card], before + hidden_context_estimate(card));
    quota_release(card, birth->reserved_bytes);
    quota_end_change(card);
    bool measured = hidden_measure(card);
    uint64_t bytes = saturating_sub(own_hidden_bytes(card), before);
    if (context) context->overhead_bytes = bytes;
    // The least so far: a process may hold other memory that we can't tell from its context's.
    _Atomic uint64_t *least = &tenant.ledger->cards[card].context_bytes;
    if (measured && first && (!*least || bytes < *least)) *least = bytes + 1;
    if (bytes <= birth->reserved_bytes || quota_used(card) <= quota_limit(card)) return true;
    quota_count_refusal(card, bytes);
    return false;
}

static NOINLINE CUresult adopt(CUcontext handle, struct context **context) {
    struct birth birth = {0};
    bool switched = current_handle() != handle;
    if (switched && CUDA_CALL(cuCtxPushCurrent_v2, handle) != CUDA_SUCCESS) return CUDA_SUCCESS;
    CUresult result = CUDA_CALL(cuCtxGetDevice, &birth.device);
    if (switched) CUDA_CALL(cuCtxPopCurrent_v2, &(CUcontext){0});
    birth.card = result == CUDA_SUCCESS ? card_of_device(birth.device) : CARD_INVALID;
    if (birth.card == CARD_INVALID) return CUDA_SUCCESS;
    if (birth.card == CARD_FOREIGN) return refuse_foreign_card();

    // The CUDA runtime makes primary contexts through private tables, and no others.
    unsigned flags;
    int active = 0;
    CUDA_CALL(cuDevicePrimaryCtxGetState, birth.device, &flags, &active);
    LOCK_SCOPE(&lifecycle[birth.card]);
    birth.primary = active && !context_find_primary(birth.device);
    if (!context_find(handle)) {
        quota_begin_change(birth.card);
        charge(&birth, handle);
    }
    *context = context_find(handle);
    return *context ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult context_of(CUcontext handle, struct context **context) {
    *context = context_find(handle);
    return LIKELY(*context) || !handle ? CUDA_SUCCESS : adopt(handle, context);
}

static _Atomic uint64_t *own_guess(int card) { return &tenant.slot->cards[card].guessing; }

// If true, a change has begun.
static bool reserve_estimate(struct birth *birth) {
    int card = birth->card;
    quota_begin_change(card);
    // The estimate is taken anew each time: the sibling that we wait for may have measured one.
    for (int64_t until = 0;;) {
        *own_guess(card) = 1;
        birth->reserved_bytes = hidden_context_estimate(card);
        if (quota_reserve(card, birth->reserved_bytes)) return true;
        *own_guess(card) = 0;
        if (!quota_await_guesses(card, &until)) break;
    }
    birth->reserved_bytes = hidden_context_estimate(card);
    if (memory_reserve(card, birth->reserved_bytes)) {
        *own_guess(card) = 1;
        return true;
    }
    quota_end_change(card);
    return false;
}

CUresult context_prepare(struct birth *birth) {
    int card = birth->card = card_of_device(birth->device);
    if (card < 0) return card == CARD_FOREIGN ? refuse_foreign_card() : CUDA_SUCCESS;
    lock_take(&lifecycle[card]);
    if (birth->primary && context_find_primary(birth->device)) return CUDA_SUCCESS;
    if (reserve_estimate(birth)) return CUDA_SUCCESS;
    lock_release(&lifecycle[card]);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static void forget(struct context *context) {
    int card = context->card;
    blocks_release_all(context);
    pools_after_context(context);
    log_debug("a context on device %d has ended", context->device);
    uint64_t left = saturating_sub(own_hidden_bytes(card), context->overhead_bytes);
    context->handle = NULL;
    hidden_store(&tenant.slot->cards[card], has_context(card) ? left : 0);
}

bool context_finish(const struct birth *birth, CUcontext handle) {
    int card = birth->card;
    if (card < 0) return true;
    bool fits = true;
    if (!birth->primary || !context_find_primary(birth->device)) {
        struct context *known = context_find(handle);
        if (known) { // its handle is new to the driver, so it ended unseen
            account_hold(known);
            account_release(known, true);
            forget(known);
        }
        if (handle) {
            fits = charge(birth, handle);
        } else {
            quota_release(card, birth->reserved_bytes);
            quota_end_change(card);
        }
    }
    *own_guess(card) = 0;
    lock_release(&lifecycle[card]);
    return fits;
}

void context_suspend(struct context *context) {
    if (!context) return;
    meter_close_context(context);
    lock_take(&lifecycle[context->card]);
    quota_begin_change(context->card);
    context->suspended = true;
    pools_before_context();
    account_hold(context);
}

void context_resume(struct context *context, bool ended) {
    if (!context) return;
    int card = context->card;
    account_release(context, ended);
    if (ended && context->handle) forget(context);
    context->suspended = false;
    quota_end_change(card);
    lock_release(&lifecycle[card]);
}

void context_after_fork(void) {
    contexts = NULL;
    lock_release(&listing);
    for (int card = 0; card < MAX_CARDS; card++) lock_release(&lifecycle[card]);
}
