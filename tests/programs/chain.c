// A library that calls the next definition of its own function, as tracing tools do.
#include <dlfcn.h>

__attribute__((visibility("default"))) int chain_length(void);

int chain_length(void) {
    int (*next)(void) = (int (*)(void))dlsym(RTLD_NEXT, "chain_length");
    if (next == chain_length) return -1000;
    return next ? 1 + next() : 1;
}
