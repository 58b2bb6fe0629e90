// Every driver function that the shim wraps, and so exports, or only calls.
//
// A wrapped one is X(name, version suffix, stream suffix, since): the export is the three joined,
// and cuGetProcAddress gives it for `name` from CUDA version `since` on.
#pragma once

// clang-format off
#define PTSZ(X, name, suffix, since) X(name, suffix, , since) X(name, suffix, _ptsz, since)
#define PTDS(X, name, suffix, since) X(name, suffix, , since) X(name, suffix, _ptds, since)

#define WRAPPED_CUDA(X) \
    X(cuInit, , , 2000) \
    X(cuGetProcAddress, , , 11030) X(cuGetProcAddress, _v2, , 12000) \
    /* hooks/context.c */ \
    X(cuDevicePrimaryCtxRetain, , , 7000) \
    X(cuDevicePrimaryCtxRelease, , , 7000) X(cuDevicePrimaryCtxRelease, _v2, , 11000) \
    X(cuDevicePrimaryCtxReset, , , 7000) X(cuDevicePrimaryCtxReset, _v2, , 11000) \
    X(cuCtxCreate, , , 2000) X(cuCtxCreate, _v2, , 3020) \
    X(cuCtxCreate, _v3, , 11040) X(cuCtxCreate, _v4, , 12050) \
    X(cuCtxDestroy, , , 2000) X(cuCtxDestroy, _v2, , 4000) \
    /* hooks/linear.c */ \
    X(cuMemAlloc, _v2, , 3020) \
    X(cuMemAllocPitch, _v2, , 3020) \
    X(cuMemAllocManaged, , , 6000) \
    X(cuMemFree, _v2, , 3020) \
    /* hooks/view.c */ \
    X(cuMemGetInfo, _v2, , 3020) \
    X(cuDeviceTotalMem, _v2, , 3020) \
    /* hooks/launch.c */ \
    PTSZ(X, cuLaunchKernel, , 4000) \
    PTSZ(X, cuLaunchKernelEx, , 11060) \
    PTSZ(X, cuLaunchCooperativeKernel, , 9000) \
    PTSZ(X, cuGraphLaunch, , 10000) \
    /* hooks/wait.c */ \
    X(cuCtxSynchronize, , , 2000) X(cuCtxSynchronize, _v2, , 13000) \
    X(cuEventSynchronize, , , 2000) \
    PTSZ(X, cuStreamSynchronize, , 2000) \
    PTDS(X, cuMemcpy, , 4000) \
    PTDS(X, cuMemcpyHtoD, _v2, 3020) \
    PTDS(X, cuMemcpyDtoH, _v2, 3020) \
    PTSZ(X, cuMemcpyDtoHAsync, _v2, 3020) \
    /* hooks/stream.c */ \
    X(cuStreamDestroy, , , 2000) X(cuStreamDestroy, _v2, , 4000) \
    PTSZ(X, cuStreamBeginCapture, , 10000) PTSZ(X, cuStreamBeginCapture, _v2, 10010) \
    PTSZ(X, cuStreamBeginCaptureToGraph, , 12030) \
    PTSZ(X, cuStreamEndCapture, , 10000)

#define CALLED_CUDA(X) \
    X(cuDeviceGetUuid) X(cuDeviceGetUuid_v2) X(cuDevicePrimaryCtxGetState) \
    X(cuCtxGetCurrent) X(cuCtxGetDevice) X(cuCtxPushCurrent_v2) X(cuCtxPopCurrent_v2) \
    X(cuStreamGetCtx) X(cuStreamIsCapturing) X(cuThreadExchangeStreamCaptureMode) \
    X(cuEventCreate) X(cuEventRecord) X(cuEventQuery) X(cuEventElapsedTime) X(cuEventDestroy_v2)

#define WRAPPED_NVML(X) \
    X(nvmlDeviceGetMemoryInfo) X(nvmlDeviceGetMemoryInfo_v2)

#define CALLED_NVML(X) \
    X(nvmlInit_v2) X(nvmlShutdown) \
    X(nvmlDeviceGetHandleByUUID) X(nvmlDeviceGetUUID) X(nvmlDeviceGetIndex) \
    X(nvmlDeviceGetComputeRunningProcesses)
// clang-format on
