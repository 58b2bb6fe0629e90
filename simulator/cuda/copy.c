// Copies to and from the host move no bytes and take no engine time, but wait as real ones do.
#include "sim.h"

static CUresult blocking_copy(CUstream handle, bool valid) {
    ENTER();
    CUstream stream;
    TRY(find_stream(handle, &stream));
    VALID(valid);
    TRY(check_not_capturing(stream));
    wait_for(stream, stream_tail(stream));
    return CUDA_SUCCESS;
}

#define COPY(name, To, From)                                                \
    CUresult name(To to, From from, size_t bytes) {                         \
        return blocking_copy(NULL, !bytes || (to && from));                 \
    }                                                                       \
    CUresult name##_ptds(To to, From from, size_t bytes) {                  \
        return blocking_copy(CU_STREAM_PER_THREAD, !bytes || (to && from)); \
    }

COPY(cuMemcpy, CUdeviceptr, CUdeviceptr)
COPY(cuMemcpyHtoD_v2, CUdeviceptr, const void *)
COPY(cuMemcpyDtoH_v2, void *, CUdeviceptr)

// Into pageable memory this call blocks, whatever its name says.
CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t bytes, CUstream handle) {
    ENTER();
    CUstream stream;
    TRY(find_stream(handle, &stream));
    VALID(!bytes || (to && from));
    if (stream->capture) return capture_node(stream, 0);
    TRY(check_legacy_use(stream));
    wait_for(stream, stream_tail(stream));
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync_v2_ptsz(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return cuMemcpyDtoHAsync_v2(to, from, bytes, per_thread(stream));
}
