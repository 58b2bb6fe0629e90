// The two files that the daemon and the shim share. vgpud/store/layout.py declares the same, and a
// test compares every offset. docs/architecture.md explains the protocol.
//
// Both are little-endian. A field that changes is one aligned word, written whole and meaningful by
// itself, so neither side locks and a kill can leave nothing half written. New fields take the
// place of `spare` bytes, and read 0 in an older file. The version changes only if that can't work.
#pragma once

#include "cuda_abi.h"

#define POLICY_MAGIC UINT64_C(0x4c4f504455504756) // "VGPUDPOL"
#define LEDGER_MAGIC UINT64_C(0x47444c4455504756) // "VGPUDLDG"
#define NO_MEMORY_LIMIT UINT64_MAX

enum {
    LAYOUT_VERSION = 1,
    MAX_CARDS = 16,   // of one tenant
    MAX_SLOTS = 1024, // processes of one tenant
    PPM = 1000000,    // all of a card's time
    // Hidden memory is one word: KiB in the low bits, and above them an epoch that the shim moves
    // with each change of its own. The daemon's correction counts only while the epochs agree.
    HIDDEN_KIB_BITS = 40,
};

enum manners { MANNERS_NONE, MANNERS_POLITE, MANNERS_YIELDING };

struct file_header {
    uint64_t magic;
    uint32_t version;
    uint32_t length;
};

// The daemon's own counters, which no shim reads.
struct bill {
    uint64_t gpu_ns;
    uint64_t charged_ns; // the ledger's, when it was last added to gpu_ns
    uint64_t lent_ns;    // the part of gpu_ns that was beyond the guarantee
};

struct policy_card {
    CUuuid uuid;
    _Atomic uint64_t memory_limit_bytes;
    _Atomic uint32_t ceiling_ppm;
    _Atomic uint32_t rate_ppm; // at which the bucket fills now
    _Atomic uint32_t fit_ppm;  // scales every charge, so that the card's charges match its use
    _Atomic uint32_t manners;  // toward a tenant of higher priority that is at work
    struct bill bill;
    _Atomic uint64_t spill_limit_bytes; // of host memory, past the memory limit
    uint8_t spare[56];
};

struct policy_process {
    _Atomic uint64_t hidden;
    _Atomic uint32_t own_ppm; // the part of its measured time that was its own; 0 if unknown
    uint8_t spare[4];
};

// The file holds one row of `processes` for each of its cards, indexed by ledger slot.
struct policy {
    struct file_header header;
    _Atomic uint32_t confirmed;
    uint32_t card_count;
    _Atomic uint32_t metered; // 0 while the tenant has its cards to itself
    uint32_t padding;
    _Atomic int64_t heartbeat_ns;       // CLOCK_MONOTONIC
    _Atomic int64_t shun_nvml_until_ns; // it does not answer the daemon, so it may hang us too
    uint8_t spare[80];
    struct policy_card cards[MAX_CARDS];
    struct policy_process processes[][MAX_SLOTS];
};

// What a tenant's processes share for one card. Cards are in the policy's order.
struct ledger_card {
    _Atomic int64_t balance_ns;
    _Atomic int64_t refilled_at_ns;
    _Atomic uint64_t resting; // in debt, or not yet far enough out of it
    _Atomic uint64_t charged_ns;
    _Atomic uint64_t throttled_ns;
    _Atomic int64_t throttled_until_ns;
    _Atomic uint64_t estimated_batches; // that events failed to time
    uint8_t spare_compute[72];
    _Atomic uint64_t reservations;
    _Atomic uint64_t refused_allocations;
    _Atomic uint64_t last_refused_bytes;
    _Atomic uint64_t context_bytes;      // 1 more than the least that one took; 0 if never measured
    _Atomic uint64_t card_full_refusals; // within the limit, and refused by the driver
    _Atomic uint64_t last_was_card_full;
    uint8_t spare[80];
};

// One process on one card. Only that process writes it, or a sibling once it is dead.
struct ledger_usage {
    _Atomic uint64_t held_bytes;    // what calls asked for
    _Atomic uint64_t managed_bytes; // the part of that which may not be on the card
    _Atomic uint64_t hidden;        // what no call asked for
    // While these are equal, no call is changing what the process holds.
    _Atomic uint64_t changes_begun;
    _Atomic uint64_t changes_ended;
    _Atomic uint64_t guessing; // a context is being made, and its reservation is a guess
    _Atomic uint64_t spilled_bytes;
    _Atomic int64_t due_ns;    // when its batches should be done; 0 if none, or with one card
    _Atomic uint64_t busy_ns;  // between the events of its batches
    _Atomic uint64_t clean_ns; // the part of that taken as uncontended
    _Atomic uint64_t slept_ns; // in debt
    // Time blocked on the GPU, doubled. If odd, a wait is under way: halve it and add the clock.
    _Atomic int64_t waited;
    _Atomic uint64_t recent[4]; // charges of the last second, for tools inside: compute/recent.h
};

// Slot N belongs to the process that holds a write lock on byte N of the file.
struct ledger_slot {
    _Atomic uint32_t generation; // grows with each owner
    uint32_t pid;                // in its own namespace
    uint64_t pid_namespace;      // the inode of /proc/self/ns/pid
    uint64_t start_ticks;        // field 22 of /proc/self/stat
    uint8_t spare[40];
    struct ledger_usage cards[MAX_CARDS];
};

struct ledger {
    struct file_header header;
    _Atomic uint32_t slot_span;            // no slot at or past this was ever claimed
    _Atomic uint32_t unknown_entry_points; // forms of a limited call that this shim can't wrap
    uint8_t spare[104];
    struct ledger_card cards[MAX_CARDS];
    struct ledger_slot slots[MAX_SLOTS];
};
