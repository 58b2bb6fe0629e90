#include "proc.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PATH_BYTES = 64 };

bool proc_read(const char *pid, const char *file, char *text, size_t room) {
    char path[PATH_BYTES];
    (void)snprintf(path, sizeof path, "/proc/%.16s/%s", pid, file);
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) return false;
    ssize_t length = read(fd, text, room - 1);
    close(fd);
    text[MAX(length, 0)] = '\0';
    return length > 0;
}

uint64_t proc_pid_namespace(const char *pid) {
    char path[PATH_BYTES];
    (void)snprintf(path, sizeof path, "/proc/%.16s/ns/pid", pid);
    struct stat namespace;
    return stat(path, &namespace) == 0 ? namespace.st_ino : 0;
}

uint64_t proc_start_ticks(const char *pid) {
    enum { START_FIELD = 22 };
    char line[1024];
    if (!proc_read(pid, "stat", line, sizeof line)) return 0;
    const char *at = strrchr(line, ')'); // the end of field 2, a name that may hold anything
    for (int field = 2; at && field < START_FIELD; field++) at = strchr(at + 1, ' ');
    return at ? strtoull(at, NULL, 10) : 0;
}
