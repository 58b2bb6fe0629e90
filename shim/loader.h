// The C library's own dlsym, which ours hides.
#pragma once

typedef void *dlsym_function(void *handle, const char *name);

// Works before any constructor has run.
dlsym_function *real_dlsym(void);
