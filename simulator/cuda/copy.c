// Copies and fills move no bytes. Within a card they run like kernels; to or from the host they
// take no engine time, but wait for their stream, as they do with pageable memory.
#include "copies_abi.h"
#include "sim.h"

enum { BYTES_PER_NS = 512 };

static CUresult transfer(word handle, bool blocks, word to, word from, word bytes) {
    ENTER();
    CUstream stream;
    TRY(find_stream((CUstream)handle, &stream));
    VALID(!bytes || (to && from));
    if (blocks) TRY(check_not_capturing(stream));
    if (is_device_address(to) && is_device_address(from))
        return submit_kernel(stream, 2 * US + bytes / BYTES_PER_NS);
    if (stream->capture) return capture_node(stream, 0);
    TRY(check_legacy_use(stream));
    wait_for(stream, stream_tail(stream));
    return CUDA_SUCCESS;
}

#define TRANSFERS(blocking, queued, from)                                     \
    CUresult blocking(WORDS_3) { return transfer(0, true, a1, from, a3); }    \
    CUresult blocking##_ptds(WORDS_3) {                                       \
        return transfer((word)CU_STREAM_PER_THREAD, true, a1, from, a3);      \
    }                                                                         \
    CUresult queued(WORDS_4) { return transfer(a4, false, a1, from, a3); }    \
    CUresult queued##_ptsz(WORDS_4) {                                         \
        return transfer((word)per_thread((CUstream)a4), false, a1, from, a3); \
    }

TRANSFERS(cuMemcpy, cuMemcpyAsync, a2)
TRANSFERS(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, a2)
TRANSFERS(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, a2)
TRANSFERS(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, a2)
TRANSFERS(cuMemsetD8_v2, cuMemsetD8Async, ((void)a2, a1))

static word address_of(const CUcopyEnd2D *end) {
    return end->memory_type == CU_MEMORY_HOST ? (word)end->host : end->address;
}

CUresult cuMemcpy2D_v2(WORDS_1) {
    const struct {
        CUcopyEnd2D from, to;
        size_t width, height;
    } *copy = (const void *)a1;
    VALID(copy);
    return transfer(0, true, address_of(&copy->to), address_of(&copy->from),
                    copy->width * copy->height);
}

CUresult cuPointerGetAttribute(void *value, int attribute, CUdeviceptr address) {
    ENTER_UNLOCKED();
    VALID(value && attribute == CU_POINTER_MEMORY_TYPE && is_device_address(address));
    *(unsigned *)value = CU_MEMORY_DEVICE;
    return CUDA_SUCCESS;
}
