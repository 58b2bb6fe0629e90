// Plain, pitched and managed memory.
#include "compute/meter.h"
#include "hooks/hook.h"
#include "memory/blocks.h"
#include "memory/quota.h"

// No card is known to pad a row further. If one does, the rest is reserved afterwards.
enum { PITCH_ALIGNMENT = 512 };

static CUresult keep(CUresult result, const CUdeviceptr *address, struct block block) {
    if (LIKELY(result == CUDA_SUCCESS)) {
        if (LIKELY(blocks_add(*address, block))) return result;
        CUDA_CALL(cuMemFree_v2, *address);
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    block_release(block);
    return result;
}

// A call that can't allocate is left to the driver, which has the right error for it.
#define RESERVE(block, size, block_kind, call)                                 \
    struct block block = {.bytes = (size), .kind = (block_kind)};              \
    TRY(context_of(current_handle(), &(block).context));                       \
    if (UNLIKELY(!(block).context || !address || !(block).bytes)) return call; \
    CHANGE_SCOPE((block).context->card);                                       \
    if (!block_reserve(block)) return CUDA_ERROR_OUT_OF_MEMORY

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
    REQUIRE_TENANT(cuMemAlloc_v2, address, bytes);
    RESERVE(block, bytes, BLOCK_DEVICE, cuda.cuMemAlloc_v2(address, bytes));
    return keep(cuda.cuMemAlloc_v2(address, bytes), address, block);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags) {
    REQUIRE_TENANT(cuMemAllocManaged, address, bytes, flags);
    RESERVE(block, bytes, BLOCK_MANAGED, cuda.cuMemAllocManaged(address, bytes, flags));
    return keep(cuda.cuMemAllocManaged(address, bytes, flags), address, block);
}

// Makes the reservation match what the driver turned out to take.
static bool resize(struct block *block, uint64_t bytes) {
    int card = block->context->card;
    if (bytes > block->bytes && !quota_reserve(card, bytes - block->bytes)) return false;
    if (bytes < block->bytes) quota_release(card, block->bytes - bytes);
    block->bytes = bytes;
    return true;
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
                            unsigned element_bytes) {
    REQUIRE_TENANT(cuMemAllocPitch_v2, address, pitch, width, height, element_bytes);
    uint64_t row = saturating_add(width, PITCH_ALIGNMENT - 1) / PITCH_ALIGNMENT * PITCH_ALIGNMENT;
    RESERVE(block, saturating_mul(row, height), BLOCK_DEVICE,
            cuda.cuMemAllocPitch_v2(address, pitch, width, height, element_bytes));
    CUresult result = cuda.cuMemAllocPitch_v2(address, pitch, width, height, element_bytes);
    if (result == CUDA_SUCCESS && !resize(&block, saturating_mul(*pitch, height))) {
        CUDA_CALL(cuMemFree_v2, *address);
        result = CUDA_ERROR_OUT_OF_MEMORY;
    }
    return keep(result, address, block);
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    REQUIRE_TENANT(cuMemFree_v2, address);
    struct block block;
    if (!address || !blocks_take(address, &block)) return cuda.cuMemFree_v2(address);
    meter_close_own(); // a free waits for the GPU
    CHANGE_SCOPE(block.context->card);
    CUresult result = cuda.cuMemFree_v2(address);
    if (LIKELY(result == CUDA_SUCCESS) || !blocks_add(address, block)) block_release(block);
    return result;
}
