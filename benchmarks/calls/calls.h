// The measured program. It knows nothing of what is preloaded into it.
#pragma once

#include "workloads/spin.h"

// One thing to repeat. `prepare` runs once in the process, with a context current.
struct operation {
    const char *name;
    void (*prepare)(long argument);
    void (*repeat)(long count);
};

const struct operation *operation_named(const char *name);

// Each prints a JSON object.
void time_operation(const struct operation *operation, long argument, int threads);
void count_system_calls(const struct operation *operation, long argument);
void watch_idle(void);
