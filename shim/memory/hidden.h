// Memory that no call's arguments reveal: contexts, code, stacks. It is NVML's figure for the
// process less what we counted. A change in cuMemGetInfo would not do: that includes the
// neighbours.
#pragma once

#include "tenant/tenant.h"

#define HIDDEN_KIB_MASK ((UINT64_C(1) << HIDDEN_KIB_BITS) - 1)

// The daemon's figure if it was made for the process's present epoch, else the process's own.
INLINE uint64_t hidden_bytes(const struct ledger_slot *slot, int card, uint32_t index) {
    uint64_t packed = slot->cards[card].hidden;
    uint64_t corrected = tenant.standalone ? 0 : PEEK(tenant.policy->processes[card][index].hidden);
    if (corrected && (corrected ^ packed) <= HIDDEN_KIB_MASK) packed = corrected;
    return (packed & HIDDEN_KIB_MASK) << 10;
}

INLINE uint64_t memory_of(const struct ledger_slot *slot, int card, uint32_t index) {
    // In this order: a context's reservation becomes hidden before it stops being held.
    uint64_t held = slot->cards[card].held_bytes;
    return saturating_add(held, hidden_bytes(slot, card, index));
}

INLINE uint64_t own_hidden_bytes(int card) {
    return hidden_bytes(tenant.slot, card, tenant.slot_index);
}

void hidden_store(struct ledger_usage *usage, uint64_t bytes);

// What to reserve for a context that is about to be made.
uint64_t hidden_context_estimate(int card);

// Takes this process's figure from NVML. False if NVML does not show it, or another thread is
// allocating or freeing.
bool hidden_measure(int card);

enum { HIDDEN_CHECK_BYTES = 32 << 20 };
void hidden_check_slowly(int card, uint64_t bytes);

// Measures again before an allocation that would take most of what is left. Code and stacks grow
// with no call that tells us, and the daemon's packed comes a second late, or never.
INLINE void hidden_check(int card, uint64_t bytes) {
    if (UNLIKELY(bytes >= HIDDEN_CHECK_BYTES)) hidden_check_slowly(card, bytes);
}

// Drivers 535 to 575 list a process under the id of the thread that opened them.
void hidden_note_first_thread(void);
void hidden_after_fork(void);
