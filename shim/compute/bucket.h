// The tenant's GPU time: one bucket a card, which the clock refills and all its processes draw on.
#pragma once

#include "layout.h"

// What the policy asks of this process on one card just now.
struct terms {
    double rate; // of the card's time
    double fit;
    double own;
    enum manners manners;
};

struct terms bucket_terms(int card, int64_t now);

// Takes `ns` from the bucket; a negative amount is a refund.
void bucket_draw(int card, int64_t ns);

// Refills, and gives how long to sleep before asking again: 0 if the tenant may launch.
int64_t bucket_rest(int64_t now);

// As of the last bucket_rest: whether the tenant has worked on more than one card.
bool bucket_spans_cards(void);
// At least half full.
bool bucket_is_ample(int card, struct terms terms);
// Not so deep in debt that it must rest whatever waits for it.
bool bucket_can_lend(int card, struct terms terms);

// For the daemon, which tells from these how much more a tenant wants.
void bucket_count_sleep(int card, int64_t from, int64_t to);
void bucket_begin_wait(int card);
void bucket_end_wait(int card);

void bucket_after_fork(void);
