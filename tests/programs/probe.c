// Prints what the loader says about names, in a program that has no driver.
#include <dlfcn.h>
#include <stdio.h>

static void show(const char *title, void *handle, const char *name) {
    dlerror();
    void *found = dlsym(handle, name);
    printf("%s %s: %s, %s\n", title, name, found ? "found" : "missing",
           dlerror() ? "error" : "no error");
}

int main(int count, char **words) {
    static const char *const NAMES[] = {"printf",        "no_such_name",
                                        "cuInit",        "cuMemAllocAsync",
                                        "cuNoSuchThing", "nvmlDeviceGetMemoryInfo"};
    void *self = dlopen(NULL, RTLD_LAZY);
    // The libraries named, of which the first is the one asked by its handle.
    void *first = NULL;
    for (char **word = words + 1; count > 1 && *word; word++) {
        // NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): loading these is its job
        void *library = dlopen(*word, RTLD_LAZY | RTLD_GLOBAL);
        if (!first) first = library;
    }
    for (size_t i = 0; i < sizeof NAMES / sizeof *NAMES; i++) {
        show("default", RTLD_DEFAULT, NAMES[i]);
        show("next", RTLD_NEXT, NAMES[i]);
        show("self", self, NAMES[i]);
        if (first) show("handle", first, NAMES[i]);
    }
    int (*chain)(void) = (int (*)(void))dlsym(RTLD_DEFAULT, "chain_length");
    if (chain) printf("chain of %d\n", chain());
    return 0;
}
