// Linear memory. Addresses are only names: no bytes stand behind them.
#include <stdlib.h>

#include "map.h"
#include "sim.h"

enum { ALIGNMENT = 512 };
enum { DEVICE_BLOCK, MANAGED_BLOCK };

static struct map blocks;
static CUdeviceptr next_address = UINT64_C(0x7000) << 32;
static struct map_entry last_freed; // handed out again, as a real allocator would

CUresult take_memory(int card, uint64_t bytes) {
    engine_lock(&sim.engine);
    bool taken = memory_take(&sim.engine, sim.process, card, bytes);
    engine_unlock(&sim.engine);
    return taken ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

void give_memory(int card, uint64_t bytes) {
    engine_lock(&sim.engine);
    memory_give(sim.engine.machine, sim.process, card, bytes);
    engine_unlock(&sim.engine);
}

static uint64_t aligned(uint64_t bytes) {
    return saturating_add(bytes, ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static CUdeviceptr new_address(uint64_t bytes) {
    CUdeviceptr address = last_freed.key;
    if (address && bytes <= last_freed.bytes) {
        last_freed.key = 0;
        return address;
    }
    address = next_address;
    next_address += aligned(bytes);
    return address;
}

static CUresult allocate(CUdeviceptr *address, uint64_t bytes, uint64_t kind) {
    CUcontext context;
    TRY(current_context(&context));
    VALID(address && bytes);
    TRY(check_unsafe_call());
    TRY(take_memory(context->card, bytes));
    struct map_entry *block = map_put(&blocks, new_address(bytes));
    if (!block) {
        give_memory(context->card, bytes);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *block = (struct map_entry){block->key, bytes, context, kind};
    *address = block->key;
    return CUDA_SUCCESS;
}

static bool free_if_owned(const struct map_entry *block, void *owner) {
    if (block->owner != owner) return false;
    give_memory(((CUcontext)owner)->card, block->bytes);
    return true;
}

void free_memory_of(CUcontext context) { map_sweep(&blocks, free_if_owned, context); }

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    ENTER();
    return allocate(address, bytes, DEVICE_BLOCK);
}

// Resident at once: the worst that a neighbour can meet.
CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags) {
    ENTER();
    VALID(flags == 1 || flags == 2);
    return allocate(address, bytes, MANAGED_BLOCK);
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
                            unsigned element_bytes) {
    ENTER();
    VALID(pitch && (element_bytes == 4 || element_bytes == 8 || element_bytes == 16));
    TRY(allocate(address, saturating_mul(aligned(width), height), DEVICE_BLOCK));
    *pitch = aligned(width);
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    ENTER();
    if (!address) return CUDA_SUCCESS;
    TRY(check_unsafe_call());
    struct map_entry *block = map_find(&blocks, address);
    VALID(block);
    struct map_entry freed = *block;
    map_remove(&blocks, block);
    TRY(drain_context(freed.owner));
    free_if_owned(&freed, freed.owner);
    last_freed = freed;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    ENTER_UNLOCKED();
    CUcontext context;
    TRY(current_context(&context));
    engine_lock(&sim.engine);
    if (!instant()) engine_reap(&sim.engine);
    if (free_bytes) *free_bytes = card_free_bytes(sim.engine.machine, context->card);
    engine_unlock(&sim.engine);
    if (total_bytes)
        *total_bytes = (size_t)(sim.settings->memory_bytes - sim.settings->reserved_bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemAllocHost_v2(void **address, size_t bytes) {
    ENTER();
    CUcontext context;
    TRY(current_context(&context));
    VALID(address);
    TRY(check_unsafe_call());
    *address = malloc(bytes);
    return *address ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFreeHost(void *address) {
    ENTER_UNLOCKED();
    free(address);
    return CUDA_SUCCESS;
}
