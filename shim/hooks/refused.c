#include "hooks/hook.h"
#include "log.h"

static bool is_refused(const char *name) {
    if (tenant_view() == TENANT_FREE) return false;
    log_debug("refused %s: the card is shared", name);
    return true;
}

#define REFUSE(name)                                                             \
    nvmlReturn name(WORDS_6) {                                                   \
        REQUIRE_NVML(name);                                                      \
        return is_refused(#name) ? NVML_ERROR_NO_PERMISSION : nvml.name(PASS_6); \
    }

REFUSED_NVML(REFUSE)
