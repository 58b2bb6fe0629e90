#include "compute/timeline.h"

#include <string.h>

int64_t timeline_cover(struct timeline *timeline, int64_t from, int64_t to) {
    if (to <= from) return 0;
    struct stretch *all = timeline->stretches;
    // Those from `first` to before `after` touch the new one, and merge with it.
    int after = timeline->count;
    while (after > 0 && all[after - 1].from > to) after--;
    int first = after;
    int64_t uncovered = to - from;
    struct stretch merged = {from, to};
    while (first > 0 && all[first - 1].to >= from) {
        const struct stretch *old = &all[--first];
        uncovered -= MIN(to, old->to) - MAX(from, old->from);
        merged = (struct stretch){MIN(merged.from, old->from), MAX(merged.to, old->to)};
    }
    if (first == after && timeline->count == TIMELINE_STRETCHES) { // the oldest makes room
        if (first == 0) return uncovered;
        memmove(all, all + 1, (size_t)(first - 1) * sizeof *all);
        all[first - 1] = merged;
        return uncovered;
    }
    memmove(all + first + 1, all + after, (size_t)(timeline->count - after) * sizeof *all);
    all[first] = merged;
    timeline->count += first + 1 - after;
    return uncovered;
}
