// Runs the agent's real loop on the host, with standard input and output as its channel. Every call by which the agent
// could touch the machine is linked to a stand-in below (ld's --wrap), which makes up a result and does nothing.
#include "../agent.h"
#include <sanitizer/asan_interface.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

#define PORT 3
#define SIGNALS 4
#define ARENA_END ((uint8_t *)0x7000000000 + 2 * MAX_PAYLOAD)

ssize_t __real_read(int, void *, size_t);
ssize_t __real_write(int, const void *, size_t);

// The arena lies where AddressSanitizer otherwise keeps a gap.
const char *__asan_default_options(void) { return "protect_shadow_gap=0"; }

static int below(int bound) { return random() % bound; }
static int failure(int error) { return errno = error, -1; }
static int some_fd(void) { return below(50) ? 5 + below(200) : failure(EMFILE); }
static size_t part_of(size_t length) { return length ? 1 + below(length < 70000 ? length : 70000) : 0; }

static int next_pid = 2, reaped_pid = 2;

long __wrap_syscall(long number, ...) {
  if (!below(10)) return failure(1 + below(130));
  // Never 0, so the code of a new child does not run.
  if (number == SYS_clone3) return next_pid++;
  return below(2) ? below(200) : random();
}

int __wrap_waitpid(int, int *status, int) {
  *status = random();
  return reaped_pid < next_pid && below(2) ? reaped_pid++ : 0;
}

ssize_t __wrap_read(int fd, void *into, size_t length) {
  if (fd == PORT) {
    ssize_t count = __real_read(0, into, below(2) && length > 4096 ? 4096 : part_of(length));
    if (count == 0 && length && !wire_pending()) exit(0);
    return count ? count : failure(EAGAIN);
  }
  if (!below(3)) return below(8) ? failure(EAGAIN) : 0;
  size_t count = part_of(below(50) && length > 200 ? 200 : length);
  memset(into, 'x', count);
  return count;
}

ssize_t __wrap_readv(int fd, const struct iovec *parts, int count) {
  if (count && __asan_region_is_poisoned(parts[count - 1].iov_base, parts[count - 1].iov_len)) abort();
  return count ? __real_read(fd == PORT ? 0 : -1, parts->iov_base, parts->iov_len) : 0;
}

ssize_t __wrap_pread(int fd, void *into, size_t length, off_t) {
  if (length == 11 && below(2)) return memcpy(into, "populated 0", length), length;
  return __wrap_read(fd == PORT ? -1 : fd, into, length);
}

ssize_t __wrap_write(int fd, const void *from, size_t length) {
  if (__asan_region_is_poisoned((void *)from, length)) abort();
  if (!below(3)) return failure(fd == PORT || below(8) ? EAGAIN : EPIPE);
  return fd == PORT ? __real_write(1, from, part_of(length)) : (ssize_t)part_of(length);
}

int __wrap_poll(struct pollfd *fds, nfds_t count, int) {
  for (nfds_t i = 0; i < count; i++) fds[i].revents = fds[i].fd == PORT || below(2) ? fds[i].events : below(64);
  return count;
}

int __wrap_pipe2(int ends[2], int) { return (ends[0] = some_fd()) < 0 || (ends[1] = some_fd()) < 0 ? -1 : 0; }
int __wrap_open(const char *, int, ...) { return some_fd(); }
int __wrap_openat(int, const char *, int, ...) { return some_fd(); }
int __wrap_mkdirat(int, const char *, mode_t) { return below(50) ? 0 : failure(ENOMEM); }
int __wrap_unlinkat(int, const char *, int) { return below(2) ? 0 : failure(EBUSY); }
int __wrap_inotify_init1(int) { return some_fd(); }
int __wrap_inotify_add_watch(int, const char *, uint32_t) { return next_pid; }
int __wrap_inotify_rm_watch(int, int) { return 0; }
int __wrap_fcntl(int, int, ...) { return some_fd(); }
int __wrap_ioctl(int, unsigned long, ...) { return below(20) ? 0 : failure(ENOTTY); }
int __wrap_kill(int, int) { return below(4) ? 0 : failure(ESRCH); }
int __wrap_syncer_start(int) { return 0; }
int __wrap_close(int) { return 0; }
int __wrap_setsockopt(int, int, int, const void *, unsigned) { return 0; }

// What only a new child calls.
#define NEVER(name) \
  void __wrap_##name(void) { abort(); }
NEVER(chdir) NEVER(dup2) NEVER(execvp) NEVER(fchown) NEVER(setrlimit) NEVER(setsid) NEVER(sigprocmask)

int main(int, char **args) {
  srandom(atoi(args[1]));
  if (!calls_init()) abort();
  ASAN_POISON_MEMORY_REGION(ARENA_END, MAX_PAYLOAD);
  serve(PORT, SIGNALS);
}
