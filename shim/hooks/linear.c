// Plain, pitched and managed memory.
#include "hooks/block.h"
#include "memory/reserve.h"

// No card is known to pad a row further. If one does, the rest is reserved afterwards.
enum { PITCH_ALIGNMENT = 512 };

CUresult cuMemAlloc(unsigned *address, unsigned bytes) {
    ALLOCATE_BLOCK(cuMemAlloc, address, cuMemFree, bytes, BLOCK_DEVICE, address, bytes);
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    ALLOCATE_BLOCK(cuMemAlloc_v2, address, cuMemFree_v2, bytes, BLOCK_DEVICE, address, bytes);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags) {
    ALLOCATE_BLOCK(cuMemAllocManaged, address, cuMemFree_v2, bytes, BLOCK_MANAGED, address, bytes,
                   flags);
}

// Makes the reservation match what the driver turned out to take.
static bool resize(struct block *block, uint64_t bytes) {
    int card = block->context->card;
    if (bytes > block->bytes && !memory_reserve(card, bytes - block->bytes)) return false;
    if (bytes < block->bytes) quota_release(card, block->bytes - bytes);
    block->bytes = bytes;
    return true;
}

#define PITCHED(name, Address, Size, undo)                                                  \
    CUresult name(Address address, Size pitch[], Size width, Size height,                   \
                  unsigned element_bytes) {                                                 \
        uint64_t expected = saturating_mul(round_up(width, PITCH_ALIGNMENT), height);       \
        RESERVE_BLOCK(name, address, expected, BLOCK_DEVICE, address, pitch, width, height, \
                      element_bytes);                                                       \
        CUresult result = cuda.name(address, pitch, width, height, element_bytes);          \
        KEEP_BLOCK(result, resize(&block, saturating_mul(*pitch, height)), address, undo);  \
    }

PITCHED(cuMemAllocPitch, unsigned *, unsigned, cuMemFree)
PITCHED(cuMemAllocPitch_v2, CUdeviceptr *, size_t, cuMemFree_v2)

#define FREE(name, Address)                                         \
    CUresult name(Address address) {                                \
        REQUIRE_TENANT(name, address);                              \
        struct block block;                                         \
        CUresult result;                                            \
        if (LIKELY(blocks_take(address, &block))) {                 \
            FREE_BLOCK(result, address, block, cuda.name(address)); \
            return result;                                          \
        }                                                           \
        struct pool *pool = pools_take(address);                    \
        result = cuda.name(address);                                \
        pools_freed(pool, address, NULL, result);                   \
        return result;                                              \
    }

FREE(cuMemFree, unsigned)
FREE(cuMemFree_v2, CUdeviceptr)
