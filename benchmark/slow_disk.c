/* Preloaded into every client and into Postgres. While the file SWITCH exists, each sync takes DELAY_MS longer. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int sync_slowly(long call, int descriptor) {
    struct timespec left = {0, DELAY_MS * 1000000L};
    if (access(SWITCH, F_OK) == 0)
        while (nanosleep(&left, &left) != 0) {} /* Signals must not shorten the wait. */
    return syscall(call, descriptor);
}

int fsync(int descriptor) { return sync_slowly(SYS_fsync, descriptor); }
int fdatasync(int descriptor) { return sync_slowly(SYS_fdatasync, descriptor); }
