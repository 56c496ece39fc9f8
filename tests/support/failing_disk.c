/* Makes a process's disk fail. Preload it, and set its variables through ctypes.

   It acts on the store's threads alone, at the calls through which they read and write: the
   vectored ones for the data file, and the plain ones for the index. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

atomic_int read_errno, write_errno, delay_us;
/* While one of these is set, calls on that file do not return. */
atomic_int data_hangs, index_hangs, num_hanging;
/* The process is killed at this many writes from now. */
atomic_int writes_until_kill;

static int fails(int is_write, atomic_int *hangs) {
    char thread[16];
    prctl(PR_GET_NAME, thread);
    if (strcmp(thread, "kvtide-disk")) return 0;
    if (is_write && writes_until_kill > 0 && --writes_until_kill == 0) kill(getpid(), SIGKILL);
    if (delay_us) usleep(delay_us);
    if (*hangs) {
        num_hanging++;
        while (*hangs) usleep(1000);
        num_hanging--;
    }
    return errno = is_write ? write_errno : read_errno;
}

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

ssize_t preadv(int fd, const struct iovec *parts, int count, off_t offset) {
    return fails(0, &data_hangs) ? -1 : REAL(preadv)(fd, parts, count, offset);
}

ssize_t pwritev(int fd, const struct iovec *parts, int count, off_t offset) {
    return fails(1, &data_hangs) ? -1 : REAL(pwritev)(fd, parts, count, offset);
}

int fallocate(int fd, int mode, off_t offset, off_t length) {
    return fails(1, &index_hangs) ? -1 : REAL(fallocate)(fd, mode, offset, length);
}

ssize_t pread64(int fd, void *bytes, size_t length, off64_t offset) {
    return fails(0, &index_hangs) ? -1 : REAL(pread64)(fd, bytes, length, offset);
}

ssize_t pwrite64(int fd, const void *bytes, size_t length, off64_t offset) {
    return fails(1, &index_hangs) ? -1 : REAL(pwrite64)(fd, bytes, length, offset);
}
