// cuGetProcAddress. It works before cuInit, and every answer is the address of an export.
#include <string.h>

#include "sim.h"

#define NEWEST_VERSION 13050

typedef void (*entry)(void);

// clang-format off
#define FORM(name, since, suffix) {#name, since, (entry)name##suffix, (entry)name##suffix}
#define PTSZ(name, since, suffix) {#name, since, (entry)name##suffix, (entry)name##suffix##_ptsz}
#define PTDS(name, since, suffix) {#name, since, (entry)name##suffix, (entry)name##suffix##_ptds}

// A name's forms stand together, oldest first. A form with no function is one we don't simulate.
static const struct form {
    const char *name;
    int since;
    entry plain, per_thread;
} FORMS[] = {
    FORM(cuInit, 2000, ),
    FORM(cuDriverGetVersion, 2020, ),
    FORM(cuGetErrorName, 6000, ),
    FORM(cuGetErrorString, 6000, ),
    FORM(cuGetProcAddress, 11030, ), FORM(cuGetProcAddress, 12000, _v2),
    FORM(cuDeviceGet, 2000, ),
    FORM(cuDeviceGetCount, 2000, ),
    FORM(cuDeviceGetName, 2000, ),
    FORM(cuDeviceGetUuid, 9020, ), FORM(cuDeviceGetUuid, 11040, _v2),
    FORM(cuDeviceGetAttribute, 2000, ),
    FORM(cuDeviceTotalMem, 3020, _v2),
    FORM(cuDevicePrimaryCtxRetain, 7000, ),
    FORM(cuDevicePrimaryCtxRelease, 7000, ), FORM(cuDevicePrimaryCtxRelease, 11000, _v2),
    FORM(cuDevicePrimaryCtxReset, 7000, ), FORM(cuDevicePrimaryCtxReset, 11000, _v2),
    FORM(cuDevicePrimaryCtxGetState, 7000, ),
    FORM(cuCtxCreate, 2000, ), FORM(cuCtxCreate, 3020, _v2),
    FORM(cuCtxCreate, 11040, _v3), FORM(cuCtxCreate, 12050, _v4),
    FORM(cuCtxDestroy, 2000, ), FORM(cuCtxDestroy, 4000, _v2),
    FORM(cuCtxGetCurrent, 4000, ),
    FORM(cuCtxSetCurrent, 4000, ),
    FORM(cuCtxPushCurrent, 4000, _v2),
    FORM(cuCtxPopCurrent, 4000, _v2),
    FORM(cuCtxGetDevice, 2000, ), {"cuCtxGetDevice", 13000, NULL, NULL},
    FORM(cuCtxSynchronize, 2000, ), FORM(cuCtxSynchronize, 13000, _v2),
    FORM(cuMemGetInfo, 3020, _v2),
    FORM(cuMemAlloc, 3020, _v2),
    FORM(cuMemAllocPitch, 3020, _v2),
    FORM(cuMemAllocManaged, 6000, ),
    FORM(cuMemFree, 3020, _v2),
    FORM(cuMemAllocHost, 3020, _v2),
    FORM(cuMemFreeHost, 2000, ),
    PTDS(cuMemcpy, 4000, ),
    PTDS(cuMemcpyHtoD, 3020, _v2),
    PTDS(cuMemcpyDtoH, 3020, _v2),
    PTSZ(cuMemcpyDtoHAsync, 3020, _v2),
    FORM(cuModuleLoadData, 2000, ),
    FORM(cuModuleUnload, 2000, ),
    FORM(cuModuleGetFunction, 2000, ),
    FORM(cuStreamCreate, 2000, ),
    FORM(cuStreamDestroy, 2000, ), FORM(cuStreamDestroy, 4000, _v2),
    FORM(cuStreamGetCtx, 9020, ), {"cuStreamGetCtx", 12050, NULL, NULL},
    PTSZ(cuStreamQuery, 2000, ),
    PTSZ(cuStreamSynchronize, 2000, ),
    PTSZ(cuStreamWaitEvent, 3020, ),
    FORM(cuEventCreate, 2000, ),
    FORM(cuEventDestroy, 4000, _v2),
    PTSZ(cuEventRecord, 2000, ),
    FORM(cuEventQuery, 2000, ),
    FORM(cuEventSynchronize, 2000, ),
    FORM(cuEventElapsedTime, 2000, ), FORM(cuEventElapsedTime, 12080, _v2),
    PTSZ(cuLaunchKernel, 4000, ),
    PTSZ(cuLaunchCooperativeKernel, 9000, ),
    PTSZ(cuLaunchKernelEx, 11060, ),
    PTSZ(cuStreamBeginCapture, 10000, ), PTSZ(cuStreamBeginCapture, 10010, _v2),
    PTSZ(cuStreamBeginCaptureToGraph, 12030, ),
    PTSZ(cuStreamEndCapture, 10000, ),
    PTSZ(cuStreamIsCapturing, 10000, ),
    FORM(cuThreadExchangeStreamCaptureMode, 10010, ),
    FORM(cuGraphCreate, 10000, ),
    FORM(cuGraphDestroy, 10000, ),
    FORM(cuGraphGetNodes, 10000, ),
    FORM(cuGraphInstantiateWithFlags, 11040, ),
    FORM(cuGraphExecDestroy, 10000, ),
    PTSZ(cuGraphLaunch, 10000, ),
};
// clang-format on

static int driver_version(void) {
    LOCK_SCOPE(&sim.lock);
    return sim_attach() ? (int)sim.settings->cuda_version : NEWEST_VERSION;
}

CUresult cuDriverGetVersion(int *version) {
    sim_calls++;
    VALID(version);
    *version = driver_version();
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                             int *status) {
    sim_calls++;
    VALID(name && function && flags <= CU_LOOKUP_PER_THREAD && version <= driver_version());
    int outcome = CU_LOOKUP_UNKNOWN_NAME;
    *function = NULL;
    for (const struct form *form = FORMS; form < FORMS + COUNT_OF(FORMS); form++) {
        if (strcmp(form->name, name) != 0) continue;
        if (form->since > version) {
            if (!*function) outcome = CU_LOOKUP_VERSION_TOO_OLD;
            break;
        }
        *function = (void *)(flags == CU_LOOKUP_PER_THREAD ? form->per_thread : form->plain);
    }
    if (status) *status = *function ? CU_LOOKUP_FOUND : outcome;
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, uint64_t flags) {
    VALID(function);
    void *found;
    TRY(cuGetProcAddress_v2(name, &found, version, flags, NULL));
    CHECK(found, CUDA_ERROR_NOT_FOUND);
    *function = found;
    return CUDA_SUCCESS;
}
