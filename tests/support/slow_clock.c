/* Preloaded, it sets a process's clock back by an hour for each of the files back1 and back2. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

int gettimeofday(struct timeval *restrict time, void *restrict zone) {
    syscall(SYS_gettimeofday, time, zone);
    time->tv_sec -= 3600 * (!access("back1", F_OK) + !access("back2", F_OK));
    return 0;
}
