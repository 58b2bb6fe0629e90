// Virtual memory. An allocation lives while anything refers to it, and no context owns it.
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "map.h"
#include "sim.h"

#define GRANULE (2 * MIB)

struct allocation {
    CUmemHandle handle;
    int card; // NONE for host memory, an import or a multicast object
    uint64_t bytes;
    int handles, references;
};

enum use { MAPPED, IN_ARRAY, BOUND, EXPORTED };

static struct reference {
    struct reference *next;
    struct allocation *allocation;
    enum use use;
    uint64_t within, from, bytes; // of an export, `within` is our end of its pipe
} *references;
static struct map allocations;
static int export_count;

static struct allocation *held(CUmemHandle handle) {
    const struct map_entry *entry = map_find(&allocations, handle);
    struct allocation *allocation = entry ? entry->owner : NULL;
    return allocation && allocation->handles ? allocation : NULL;
}

static void free_if_unused(struct allocation *allocation) {
    if (allocation->handles || allocation->references) return;
    if (allocation->card != NONE) give_memory(allocation->card, allocation->bytes);
    map_remove(&allocations, map_find(&allocations, allocation->handle));
    free(allocation);
}

static CUresult make(CUmemHandle *handle, int card, uint64_t bytes) {
    struct allocation *allocation = malloc(sizeof *allocation);
    CUmemHandle key = 0x100; // the lowest free one, so that handles are soon used again
    while (map_find(&allocations, key)) key += 0x100;
    struct map_entry *entry = allocation ? map_put(&allocations, key) : NULL;
    if (!entry) {
        free(allocation);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    *allocation = (struct allocation){key, card, bytes, .handles = 1};
    entry->owner = allocation;
    *handle = key;
    return CUDA_SUCCESS;
}

static CUresult refer(struct allocation *allocation, enum use use, uint64_t within, uint64_t from,
                      uint64_t bytes) {
    VALID(allocation);
    struct reference *reference = malloc(sizeof *reference);
    CHECK(reference, CUDA_ERROR_OUT_OF_MEMORY);
    *reference = (struct reference){references, allocation, use, within, from, bytes};
    references = reference;
    allocation->references++;
    return CUDA_SUCCESS;
}

static void unlink_reference(struct reference **link) {
    struct reference *reference = *link;
    *link = reference->next;
    reference->allocation->references--;
    free_if_unused(reference->allocation);
    free(reference);
}

// Gives the bytes of the references that lie in the range, and drops them if asked.
static uint64_t in_range(enum use use, uint64_t within, uint64_t from, uint64_t bytes, int card,
                         bool drop) {
    uint64_t total = 0;
    for (struct reference **link = &references; *link;) {
        const struct reference *each = *link;
        bool inside = each->use == use && each->within == within && each->from >= from &&
                      each->from + each->bytes <= saturating_add(from, bytes) &&
                      (card == NONE || card == each->allocation->card);
        if (inside) total += each->bytes;
        if (inside && drop)
            unlink_reference(link);
        else
            link = &(*link)->next;
    }
    return total;
}

static struct allocation *overlapping(CUdeviceptr address, uint64_t bytes) {
    for (const struct reference *each = references; each; each = each->next)
        if (each->use == MAPPED && address < each->from + each->bytes &&
            each->from < address + bytes)
            return each->allocation;
    return NULL;
}

CUresult locate(CUmemLocation location, int *card) {
    *card = NONE;
    if (location.type > CU_LOCATION_DEVICE && location.type <= CU_LOCATION_HOST_NUMA_CURRENT)
        return CUDA_SUCCESS;
    VALID(location.type == CU_LOCATION_DEVICE || location.type == CU_LOCATION_PART_OF_DEVICE);
    CUdevice device = location.type == CU_LOCATION_DEVICE ? location.id : location.id & 0xff;
    TRY(check_device(device));
    *card = sim.cards[device];
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemHandle *handle, size_t bytes, const CUmemProperties *properties,
                     uint64_t flags) {
    ENTER();
    VALID(handle && properties && !flags && bytes && bytes % GRANULE == 0);
    int card;
    TRY(locate(properties->location, &card));
    if (card != NONE) TRY(take_memory(card, bytes));
    return make(handle, card, bytes);
}

CUresult cuMemRelease(CUmemHandle handle) {
    ENTER();
    struct allocation *allocation = held(handle);
    VALID(allocation);
    in_range(BOUND, handle, 0, UINT64_MAX, NONE, true);
    allocation->handles--;
    free_if_unused(allocation);
    notice_closed_exports();
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemHandle *handle, CUdeviceptr address) {
    ENTER();
    struct allocation *allocation = overlapping(address, 1);
    VALID(handle && allocation);
    allocation->handles++;
    *handle = allocation->handle;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemProperties *properties,
                                       int option) {
    ENTER_UNLOCKED();
    VALID(bytes && properties && option >= 0);
    *bytes = GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint,
                             uint64_t flags) {
    ENTER();
    (void)hint;
    VALID(address && bytes && bytes % GRANULE == 0 && alignment <= GRANULE && !flags);
    *address = new_address(bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
    ENTER();
    VALID(is_device_address(address) && !overlapping(address, bytes));
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemHandle handle,
                  uint64_t flags) {
    ENTER();
    struct allocation *allocation = held(handle);
    VALID(allocation && bytes && bytes <= allocation->bytes && !offset && !flags);
    VALID(is_device_address(address) && (address | bytes) % GRANULE == 0 &&
          !overlapping(address, bytes));
    return refer(allocation, MAPPED, 0, address, bytes);
}

// Of one or more whole mappings, side by side.
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    ENTER();
    VALID(bytes && in_range(MAPPED, 0, address, bytes, NONE, false) == bytes);
    in_range(MAPPED, 0, address, bytes, NONE, true);
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const void *access, size_t count) {
    ENTER();
    VALID(access && count && overlapping(address, bytes));
    return CUDA_SUCCESS;
}

// An array has one tile for each level.
CUresult cuMemMapArrayAsync(CUarrayMapInfo *list, unsigned count, CUstream stream) {
    ENTER();
    TRY(find_stream(stream, &stream));
    VALID(list);
    for (const CUarrayMapInfo *info = list; info < list + count; info++) {
        uint64_t array = (uint64_t)info->array;
        VALID(has_block(array, ARRAY_BLOCK) || has_block(array, MIPMAP_BLOCK));
        VALID(info->operation == CU_OPERATION_UNMAP || held(info->handle));
        in_range(IN_ARRAY, array, info->region.level[0], 1, NONE, true);
        if (info->operation == CU_OPERATION_MAP)
            TRY(refer(held(info->handle), IN_ARRAY, array, info->region.level[0], 1));
    }
    return CUDA_SUCCESS;
}

CUresult cuMemMapArrayAsync_ptsz(CUarrayMapInfo *list, unsigned count, CUstream stream) {
    return cuMemMapArrayAsync(list, count, per_thread(stream));
}

void unmap_array(CUarray array) { in_range(IN_ARRAY, (uint64_t)array, 0, UINT64_MAX, NONE, true); }

// The descriptor is one end of a pipe, so the other end tells when it has been closed.
CUresult cuMemExportToShareableHandle(void *shareable, CUmemHandle handle, int type,
                                      uint64_t flags) {
    ENTER();
    VALID(shareable && held(handle) && type == CU_HANDLE_DESCRIPTOR && !flags);
    int ends[2];
    CHECK(pipe2(ends, O_CLOEXEC) == 0, CUDA_ERROR_OUT_OF_MEMORY);
    *(int *)shareable = ends[1];
    export_count++;
    return refer(held(handle), EXPORTED, (uint64_t)ends[0], 0, 0);
}

void notice_closed_exports(void) {
    for (struct reference **link = &references; export_count && *link;) {
        struct pollfd ours = {.fd = (int)(*link)->within};
        if ((*link)->use != EXPORTED || poll(&ours, 1, 0) != 1) {
            link = &(*link)->next;
            continue;
        }
        close(ours.fd);
        export_count--;
        unlink_reference(link);
    }
}

// The memory stays its exporter's.
CUresult cuMemImportFromShareableHandle(CUmemHandle *handle, void *shareable, int type) {
    ENTER();
    VALID(handle && type == CU_HANDLE_DESCRIPTOR && fcntl((int)(intptr_t)shareable, F_GETFD) >= 0);
    return make(handle, NONE, UINT64_MAX);
}

CUresult cuMulticastCreate(CUmemHandle *group, const void *properties) {
    ENTER();
    VALID(group && properties);
    return make(group, NONE, UINT64_MAX);
}

static CUresult bind_to(CUmemHandle group, size_t at, struct allocation *allocation, size_t bytes,
                        uint64_t flags) {
    VALID(held(group) && held(group)->card == NONE && allocation && allocation->card != NONE &&
          bytes && !flags);
    return refer(allocation, BOUND, group, at, bytes);
}

CUresult cuMulticastBindMem(CUmemHandle group, size_t at, CUmemHandle handle, size_t offset,
                            size_t bytes, uint64_t flags) {
    ENTER();
    VALID(offset % GRANULE == 0);
    return bind_to(group, at, held(handle), bytes, flags);
}

CUresult cuMulticastBindAddr(CUmemHandle group, size_t at, CUdeviceptr address, size_t bytes,
                             uint64_t flags) {
    ENTER();
    return bind_to(group, at, overlapping(address, 1), bytes, flags);
}

CUresult cuMulticastBindMem_v2(CUmemHandle group, CUdevice device, size_t at, CUmemHandle handle,
                               size_t offset, size_t bytes, uint64_t flags) {
    TRY(check_device(device));
    return cuMulticastBindMem(group, at, handle, offset, bytes, flags);
}

CUresult cuMulticastBindAddr_v2(CUmemHandle group, CUdevice device, size_t at, CUdeviceptr address,
                                size_t bytes, uint64_t flags) {
    TRY(check_device(device));
    return cuMulticastBindAddr(group, at, address, bytes, flags);
}

CUresult cuMulticastUnbind(CUmemHandle group, CUdevice device, size_t at, size_t bytes) {
    ENTER();
    TRY(check_device(device));
    VALID(held(group) && in_range(BOUND, group, at, bytes, sim.cards[device], true));
    return CUDA_SUCCESS;
}
