// The descriptors that one turn of the loop waits for, each listed once.
#include "agent.h"

static struct pollfd watched[MAX_FDS];
static uint16_t slot_of[MAX_FDS]; // index into `watched` plus one
static int count;

void watch_clear(void) {
  while (count) slot_of[watched[--count].fd] = 0;
}

void watch(int fd, short events) {
  if (fd < 0 || fd >= MAX_FDS) return;
  if (!slot_of[fd]) {
    watched[count] = (struct pollfd){.fd = fd};
    slot_of[fd] = ++count;
  }
  watched[slot_of[fd] - 1].events |= events;
}

void watch_wait(int timeout_ms) {
  poll(watched, count, timeout_ms);
  // An error or a hang-up is found out by trying the call.
  for (int i = 0; i < count; i++)
    if (watched[i].revents & (POLLERR | POLLHUP | POLLNVAL)) watched[i].revents = watched[i].events;
}

bool ready(int fd, short events) {
  return fd >= 0 && fd < MAX_FDS && slot_of[fd] && watched[slot_of[fd] - 1].revents & events;
}

void unready(int fd, short events) {
  if (ready(fd, events)) watched[slot_of[fd] - 1].revents &= ~events;
}
