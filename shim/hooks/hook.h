// What the wrappers have in common.
#pragma once

#include "driver.h"
#include "tenant/tenant.h"

// Forwards the call if the process has no limits, and refuses it if they can't be applied.
#define REQUIRE_TENANT(name, ...)                   \
    REQUIRE_CUDA(name);                             \
    enum tenant_state tenant_state = tenant_join(); \
    if (UNLIKELY(tenant_state != TENANT_JOINED))    \
    return tenant_state == TENANT_FREE ? cuda.name(__VA_ARGS__) : CUDA_ERROR_NOT_INITIALIZED

#define TRY(call)                                              \
    do {                                                       \
        CUresult failure = (call);                             \
        if (UNLIKELY(failure != CUDA_SUCCESS)) return failure; \
    } while (0)

#define UNPACK(...) __VA_ARGS__
