// What /proc says of a process. `pid` is its number as text, or "self".
#pragma once

#include "base.h"

// Reads the start of one of its files, as a string.
bool proc_read(const char *pid, const char *file, char *text, size_t room);

// These give 0 if it is unknown.
uint64_t proc_pid_namespace(const char *pid);
uint64_t proc_start_ticks(const char *pid);
