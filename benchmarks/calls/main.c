#include <fcntl.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "calls.h"

enum { PLAIN_STARTS = 300 };

// Says when it has its first memory, and stays until its input ends.
static void allocate_first(void) {
    open_device(0);
    CUdeviceptr address;
    MUST(cuMemAlloc_v2(&address, MIB));
    char byte = 0;
    if (write(STDOUT_FILENO, &byte, 1) != 1) exit(1);
    close(STDOUT_FILENO);
    if (read(STDIN_FILENO, &byte, 1) != 0) exit(1);
}

static void start(char *program, char *argument, const posix_spawn_file_actions_t *actions) {
    pid_t child;
    if (posix_spawn(&child, program, actions, NULL, (char *[]){program, argument, NULL}, environ) !=
        0)
        exit(1);
}

static void time_startup(char *program, int processes) {
    int ready[2], done[2];
    if (pipe2(ready, O_CLOEXEC) != 0 || pipe2(done, O_CLOEXEC) != 0) exit(1);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, done[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ready[1], STDOUT_FILENO);
    int64_t began = now_ns();
    for (int i = 0; i < processes; i++) start(program, "first", &actions);
    close(ready[1]);
    for (char byte; processes--;)
        if (read(ready[0], &byte, 1) != 1) exit(1);
    printf("{\"ns\": %.0f}\n", (double)(now_ns() - began));
    close(done[1]);
    while (wait(NULL) > 0) continue;
}

// Of a program that never uses CUDA.
static void time_plain_start(char *program) {
    int64_t least = INT64_MAX;
    for (int i = 0; i < PLAIN_STARTS; i++) {
        int64_t began = now_ns();
        start(program, NULL, NULL);
        wait(NULL);
        int64_t took = now_ns() - began;
        least = MIN(least, took);
    }
    printf("{\"ns\": %.0f}\n", (double)least);
}

static long number(const char *text) { return strtol(text, NULL, 10); }

int main(int count, char **words) {
    const char *mode = count > 1 ? words[1] : "";
    const struct operation *operation = count > 3 ? operation_named(words[2]) : NULL;
    if (strcmp(mode, "time") == 0 && operation && count == 5)
        time_operation(operation, number(words[3]), (int)number(words[4]));
    else if (strcmp(mode, "trace") == 0 && operation)
        count_system_calls(operation, number(words[3]));
    else if (strcmp(mode, "startup") == 0 && count == 3)
        time_startup(words[0], (int)number(words[2]));
    else if (strcmp(mode, "plain") == 0 && count == 3)
        time_plain_start(words[2]);
    else if (strcmp(mode, "first") == 0)
        allocate_first();
    else if (strcmp(mode, "idle") == 0)
        watch_idle();
    else
        return 2;
    return 0;
}
