// Which pid a process has for whoever asks. A real driver gets that from the kernel.
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"
#include "proc.h"

// For processes that the caller can't see: pids that the kernel gives out last, if ever.
enum { UNSEEN_PIDS = (1 << 22) - MAX_PROCESSES };

static long innermost_pid(const char *pid) {
    char status[4096];
    char *line =
        proc_read(pid, "status", status, sizeof status) ? strstr(status, "\nNSpid:") : NULL;
    if (!line) return 0;
    line[1 + strcspn(line + 1, "\n")] = '\0';
    return strtol(strrchr(line + 1, '\t') ?: "", NULL, 10);
}

static bool is_process(const char *pid, const struct process *process) {
    if (proc_start_ticks(pid) != process->start_ticks || innermost_pid(pid) != process->pid)
        return false;
    uint64_t namespace = proc_pid_namespace(pid); // another user's may be unreadable
    return !namespace || namespace == process->pid_namespace;
}

static int32_t search(const struct process *process) {
    int32_t found = 0;
    DIR *all = opendir("/proc");
    if (!all) return 0;
    for (const struct dirent *entry = readdir(all); entry && !found; entry = readdir(all)) {
        const char *name = entry->d_name;
        if (*name >= '1' && *name <= '9' && is_process(name, process))
            found = (int32_t)strtol(name, NULL, 10);
    }
    closedir(all);
    return found;
}

int32_t engine_pid_of(struct engine *engine, int record, bool by_thread) {
    const struct process *process = &engine->machine->processes[record];
    if (process->pid_namespace == engine->pid_namespace)
        return by_thread ? process->thread : process->pid;
    struct known_pid *known = &engine->pids[record];
    if (known->serial != process->serial)
        *known = (struct known_pid){process->serial, process->alive ? search(process) : 0};
    return known->pid ?: UNSEEN_PIDS + record;
}
