// Memory that the driver takes and gives back in its own time: stream-ordered pools, each card's
// pool for graphs, and frees that wait their turn in a stream.
//
// A pool is charged what the driver says it holds. Before a call that may grow it, the most that it
// could grow is reserved; afterwards, and at each sync, the charge is set to the driver's figure.
#pragma once

#include "memory/blocks.h"
#include "memory_abi.h"

struct pool;

// Set once the process has any of this; until then a sync costs nothing more.
extern atomic_bool pools_in_use;

// `card` is negative for host memory or a foreign card.
void pools_add(CUpool handle, int card, bool managed);
// NULL if the pool takes nothing of a card: host memory, or an import.
CUresult pools_find(CUpool handle, const struct context *context, struct pool **pool);
struct pool *pools_of_graphs(int card);

// Around a call that takes up to `bytes` of the pool, for work on `stream`. If the first gives
// true the second must follow; it gives false if the pool grew past the limit regardless.
// `user` is an executable graph, whose memory the next run of it uses again.
struct growth {
    struct pool *pool;
    CUstream stream;
    const void *user;
    uint64_t bytes, reserved_bytes;
    int card;
};

bool pools_begin_growth(struct growth *growth);
bool pools_end_growth(const struct growth *growth, CUresult result, CUdeviceptr address);

// Around a free of something that is no block. `stream` is NULL if the free is synchronous.
struct pool *pools_take(CUdeviceptr address);
void pools_freed(struct pool *pool, CUdeviceptr address, CUstream stream, CUresult result);
// A block that cuMemFreeAsync has freed stays charged until the free has run.
void pools_defer(struct block block, CUstream stream);

CUresult pools_destroy(CUpool handle);

void pools_refresh_slowly(void);

// After a call at which the driver may have given memory back.
INLINE void pools_refresh(void) {
    if (UNLIKELY(PEEK(pools_in_use))) pools_refresh_slowly();
}

// Has the pools give up what is idle, and reserves `bytes` if they fit then.
bool pools_make_room(int card, uint64_t bytes);

void pools_forget_stream(CUstream stream);
void pools_forget_user(const void *user);
// Returns once nobody is using an event of a context that has been marked as suspended.
void pools_before_context(void);
void pools_after_context(const struct context *context);
void pools_after_fork(void);
