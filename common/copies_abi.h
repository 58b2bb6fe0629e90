// The driver's copies and fills. Nothing in vgpud needs their arguments' types, and each argument
// travels in one register or stack word, so they are declared by count alone.
//
// A row is ROW(X, name, version suffix, since, arguments, stream, traffic). `stream` is the
// argument that names the stream, or 0. ROW says which per-thread form there is, if any.
#pragma once

#include "cuda_abi.h"

typedef uint64_t word;

#define WORDS_1 word a1
#define WORDS_2 WORDS_1, word a2
#define WORDS_3 WORDS_2, word a3
#define WORDS_4 WORDS_3, word a4
#define WORDS_5 WORDS_4, word a5
#define WORDS_6 WORDS_5, word a6
#define WORDS_7 WORDS_6, word a7
#define WORDS_8 WORDS_7, word a8
#define WORDS_9 WORDS_8, word a9
#define PASS_1 a1
#define PASS_2 PASS_1, a2
#define PASS_3 PASS_2, a3
#define PASS_4 PASS_3, a4
#define PASS_5 PASS_4, a5
#define PASS_6 PASS_5, a6
#define PASS_7 PASS_6, a7
#define PASS_8 PASS_7, a8
#define PASS_9 PASS_8, a9

// clang-format off
#define COPIES(X, PLAIN, PTDS, PTSZ) \
    /* Within or between cards, so on the GPU's time. */ \
    FILL(X, PLAIN, PTDS, PTSZ, cuMemsetD8, 3, 4) \
    FILL(X, PLAIN, PTDS, PTSZ, cuMemsetD16, 3, 4) \
    FILL(X, PLAIN, PTDS, PTSZ, cuMemsetD32, 3, 4) \
    FILL(X, PLAIN, PTDS, PTSZ, cuMemsetD2D8, 5, 6) \
    FILL(X, PLAIN, PTDS, PTSZ, cuMemsetD2D16, 5, 6) \
    FILL(X, PLAIN, PTDS, PTSZ, cuMemsetD2D32, 5, 6) \
    VERSIONS(X, PLAIN, PTDS, cuMemcpyDtoD, 3, 0, ON_DEVICE) \
    PLAIN(X, cuMemcpyDtoDAsync, , 3000, 4, a4, ON_DEVICE) \
    PTSZ(X, cuMemcpyDtoDAsync, _v2, 3020, 4, a4, ON_DEVICE) \
    VERSIONS(X, PLAIN, PTDS, cuMemcpyDtoA, 4, 0, ON_DEVICE) \
    VERSIONS(X, PLAIN, PTDS, cuMemcpyAtoD, 4, 0, ON_DEVICE) \
    VERSIONS(X, PLAIN, PTDS, cuMemcpyAtoA, 5, 0, ON_DEVICE) \
    PTDS(X, cuMemcpyPeer, , 4000, 5, 0, ON_DEVICE) \
    PTSZ(X, cuMemcpyPeerAsync, , 4000, 6, a6, ON_DEVICE) \
    PTSZ(X, cuMemcpy3DBatchAsync, , 12080, 5, a5, ON_DEVICE) \
    PTSZ(X, cuMemcpy3DBatchAsync, _v2, 13000, 4, a4, ON_DEVICE) \
    PTSZ(X, cuMemcpy3DWithAttributesAsync, , 13020, 3, a3, ON_DEVICE) \
    PTSZ(X, cuMemBatchDecompressAsync, , 12060, 5, a5, ON_DEVICE) \
    PTSZ(X, cuFabricCpyBatchAsync, , 13050, 4, a4, ON_DEVICE) \
    /* To or from the host, which a copy engine does beside the kernels. */ \
    PTDS(X, cuMemcpyHtoD, _v2, 3020, 3, 0, WITH_HOST) \
    PTDS(X, cuMemcpyDtoH, _v2, 3020, 3, 0, WITH_HOST) \
    PTDS(X, cuMemcpyHtoA, _v2, 3020, 4, 0, WITH_HOST) \
    PTDS(X, cuMemcpyAtoH, _v2, 3020, 4, 0, WITH_HOST) \
    PTSZ(X, cuMemcpyHtoDAsync, _v2, 3020, 4, a4, WITH_HOST) \
    PTSZ(X, cuMemcpyDtoHAsync, _v2, 3020, 4, a4, WITH_HOST) \
    PTSZ(X, cuMemcpyHtoAAsync, _v2, 3020, 5, a5, WITH_HOST) \
    PTSZ(X, cuMemcpyAtoHAsync, _v2, 3020, 5, a5, WITH_HOST) \
    /* Either, as the arguments say. */ \
    PTDS(X, cuMemcpy, , 4000, 3, 0, BY_ADDRESS) \
    PTSZ(X, cuMemcpyAsync, , 4000, 4, a4, BY_ADDRESS) \
    PTSZ(X, cuMemcpyWithAttributesAsync, , 13020, 5, a5, BY_ADDRESS) \
    PTSZ(X, cuMemcpyBatchAsync, , 12080, 9, a9, BY_LISTS) \
    PTSZ(X, cuMemcpyBatchAsync, _v2, 13000, 8, a8, BY_LISTS) \
    SHAPED(X, PLAIN, PTDS, cuMemcpy2D, 1, 0, BY_2D) \
    SHAPED(X, PLAIN, PTDS, cuMemcpy2DUnaligned, 1, 0, BY_2D) \
    SHAPED(X, PLAIN, PTSZ, cuMemcpy2DAsync, 2, a2, BY_2D) \
    SHAPED(X, PLAIN, PTDS, cuMemcpy3D, 1, 0, BY_3D) \
    SHAPED(X, PLAIN, PTSZ, cuMemcpy3DAsync, 2, a2, BY_3D) \
    PTDS(X, cuMemcpy3DPeer, , 4000, 1, 0, BY_3D) \
    PTSZ(X, cuMemcpy3DPeerAsync, , 4000, 2, a2, BY_3D)

#define VERSIONS(X, PLAIN, ROW, name, count, stream, traffic) \
    PLAIN(X, name, , 2000, count, stream, traffic) ROW(X, name, _v2, 3020, count, stream, traffic)
// The first version's description has 32-bit fields, which we don't read.
#define SHAPED(X, PLAIN, ROW, name, count, stream, traffic) \
    PLAIN(X, name, , 2000, count, stream, ON_DEVICE) ROW(X, name, _v2, 3020, count, stream, traffic)
#define FILL(X, PLAIN, PTDS, PTSZ, name, count, with_stream) \
    VERSIONS(X, PLAIN, PTDS, name, count, 0, ON_DEVICE) \
    PTSZ(X, name##Async, , 3020, with_stream, a##with_stream, ON_DEVICE)

// Calls X(name, version suffix, stream suffix, since, arguments, stream, traffic) for each export.
#define EACH_COPY(X) COPIES(X, PLAIN_COPY, PTDS_COPY, PTSZ_COPY)
#define PLAIN_COPY(X, name, suffix, ...) X(name, suffix, , __VA_ARGS__)
#define PTDS_COPY(X, name, suffix, ...) X(name, suffix, , __VA_ARGS__) X(name, suffix, _ptds, __VA_ARGS__)
#define PTSZ_COPY(X, name, suffix, ...) X(name, suffix, , __VA_ARGS__) X(name, suffix, _ptsz, __VA_ARGS__)

#define DECLARE_COPY(name, suffix, form, since, count, ...) CUDA_API name##suffix##form(WORDS_##count);
EACH_COPY(DECLARE_COPY)
// clang-format on

enum { CU_MEMORY_HOST = 1, CU_MEMORY_DEVICE = 2, CU_MEMORY_UNIFIED = 4 };
enum { CU_POINTER_MEMORY_TYPE = 2 };

// The beginnings of CUDA_MEMCPY2D and CUDA_MEMCPY3D: the source, then the destination.
typedef struct {
    size_t origin[2];
    int memory_type;
    void *host;
    CUdeviceptr address;
    word rest[2];
} CUcopyEnd2D;

typedef struct {
    size_t origin[4];
    int memory_type;
    void *host;
    CUdeviceptr address;
    word rest[4];
} CUcopyEnd3D;

CUDA_API cuPointerGetAttribute(void *value, int attribute, CUdeviceptr address);
