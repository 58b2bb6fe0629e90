// What the program is told of the card's memory: its tenant's own share.
#include "context.h"
#include "hooks/hook.h"
#include "memory/quota.h"
#include "tenant/cards.h"

struct view {
    uint64_t total, used, free;
};

// Never promises more than the card has, nor more than it has left.
static struct view view_of(int card, uint64_t usable, uint64_t card_free) {
    struct view view = {.total = MIN(quota_limit(card), usable)};
    uint64_t used = quota_used(card);
    view.used = MIN(used, view.total);
    view.free = MIN(view.total - view.used, card_free);
    return view;
}

static bool is_limited(int card) { return card >= 0 && quota_limit(card) != NO_MEMORY_LIMIT; }

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    REQUIRE_TENANT(cuMemGetInfo_v2, free_bytes, total_bytes);
    struct context *context;
    TRY(context_of(current_handle(), &context));
    if (!context || !is_limited(context->card))
        return cuda.cuMemGetInfo_v2(free_bytes, total_bytes);
    size_t card_free, card_total;
    TRY(cuda.cuMemGetInfo_v2(&card_free, &card_total));
    struct view view = view_of(context->card, card_total, card_free);
    if (free_bytes) *free_bytes = view.free;
    if (total_bytes) *total_bytes = view.total;
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
    REQUIRE_TENANT(cuDeviceTotalMem_v2, bytes, device);
    TRY(cuda.cuDeviceTotalMem_v2(bytes, device));
    int card = card_of_device(device);
    if (is_limited(card)) *bytes = MIN(*bytes, quota_limit(card));
    return CUDA_SUCCESS;
}

// Rewrites the driver's answer. What neighbours have taken of the share shows as reserved, and so
// does the whole of a card that is not the tenant's.
static nvmlReturn show_share(nvmlDevice device, nvmlMemory_v2 *memory) {
    enum tenant_state state = tenant_view();
    if (state < TENANT_VIEWING)
        return state == TENANT_FREE ? NVML_SUCCESS : NVML_ERROR_NO_PERMISSION;
    int card = card_of_nvml_device(device);
    if (card >= 0 && !is_limited(card)) return NVML_SUCCESS;
    struct view view = {.total = memory->total};
    if (card >= 0)
        view = view_of(card, saturating_sub(memory->total, memory->reserved), memory->free);
    memory->total = view.total;
    memory->used = view.used;
    memory->free = view.free;
    memory->reserved = view.total - view.used - view.free;
    return NVML_SUCCESS;
}

nvmlReturn nvmlDeviceGetMemoryInfo_v2(nvmlDevice device, nvmlMemory_v2 *memory) {
    REQUIRE_NVML(nvmlDeviceGetMemoryInfo_v2);
    nvmlReturn status = nvml.nvmlDeviceGetMemoryInfo_v2(device, memory);
    return status == NVML_SUCCESS ? show_share(device, memory) : status;
}

nvmlReturn nvmlDeviceGetMemoryInfo(nvmlDevice device, nvmlMemory *memory) {
    REQUIRE_NVML(nvmlDeviceGetMemoryInfo);
    nvmlReturn status = nvml.nvmlDeviceGetMemoryInfo(device, memory);
    if (status != NVML_SUCCESS || tenant_view() == TENANT_FREE) return status;
    // Only the second form tells the driver's reserve, which no program can have.
    nvmlMemory_v2 parts = {.version = NVML_STRUCT_VERSION(nvmlMemory_v2, 2)};
    if (NVML_CALL(nvmlDeviceGetMemoryInfo_v2, device, &parts) != NVML_SUCCESS)
        parts = (nvmlMemory_v2){.total = memory->total, .free = memory->free, .used = memory->used};
    status = show_share(device, &parts);
    *memory = (nvmlMemory){parts.total, parts.free, parts.total - parts.free};
    return status;
}
