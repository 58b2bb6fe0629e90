// The stretches of a context's time that were charged last. Streams and threads overlap on the
// GPU, and a moment is paid for only once.
#pragma once

#include "base.h"

enum { TIMELINE_STRETCHES = 16 };

struct timeline {
    int count;
    struct stretch {
        int64_t from, to;
    } stretches[TIMELINE_STRETCHES]; // in order, and apart from each other
};

// Marks a stretch as charged, and gives how much of it was not already.
int64_t timeline_cover(struct timeline *timeline, int64_t from, int64_t to);
