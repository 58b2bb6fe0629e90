#include "lifeline.h"

#include <sys/mman.h>

static struct flock one_byte(short type, size_t byte) {
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)byte, .l_len = 1};
}

bool lifeline_lock(int fd, short type, size_t byte) {
    struct flock range = one_byte(type, byte);
    return fcntl(fd, F_OFD_SETLK, &range) == 0;
}

bool lifeline_is_held(int fd, size_t byte) {
    struct flock range = one_byte(F_RDLCK, byte);
    return fcntl(fd, F_OFD_GETLK, &range) != 0 || range.l_type != F_UNLCK;
}

bool lifeline_keep(int fd) {
    void *page = mmap(NULL, 1, PROT_NONE, MAP_SHARED, fd, 0);
    if (page == MAP_FAILED) return false;
    if (madvise(page, 1, MADV_DONTFORK) == 0) return true;
    munmap(page, 1);
    return false;
}
