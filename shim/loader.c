#include "loader.h"

#include <dlfcn.h>

#include "base.h"

// The oldest version on each architecture. Every later glibc keeps it.
#if defined(__x86_64__)
#define DLSYM_VERSION "GLIBC_2.2.5"
#else
#define DLSYM_VERSION "GLIBC_2.17"
#endif

dlsym_function *real_dlsym(void) {
    static _Atomic(dlsym_function *) known;
    dlsym_function *function = PEEK(known);
    if (LIKELY(function)) return function;
    function = (dlsym_function *)dlvsym(RTLD_NEXT, "dlsym", DLSYM_VERSION);
    POKE(known, function);
    return function;
}
