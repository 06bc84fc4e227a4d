// Runs a batch of system calls that the daemon composed. Files, mounts, sockets and the clock all go through here.
#include "agent.h"
#include <sys/mman.h>
#include <sys/socket.h>

// The batch's data sits at a fixed address, so the daemon can write pointers, nested ones too.
#define ARENA ((uint8_t *)0x7000000000)
#define ARENA_BYTES (2 * MAX_PAYLOAD)
#define MAX_CALLS 1024

enum {
  CALL_OPTIONAL = 1,   // its failure does not stop the batch
  CALL_ALWAYS = 2,     // runs even after the batch has stopped
  CALL_BATCH_FD = 4,   // returns a descriptor that is closed when the batch ends
  CALL_SESSION_FD = 8, // returns a descriptor that is closed when the session ends or the batch fails
  CALL_SIZED = 16,     // returns how many bytes of its output it filled
};

struct call {
  uint16_t number;
  uint8_t flags;
  uint8_t result_args; // bit i: argument i is the index of an earlier call, and stands for its result
  uint32_t out_offset, out_length, unused;
  int64_t args[6];
};

struct __attribute__((packed)) outcome {
  int64_t result;
  uint32_t out_length;
};

static bool in_session[MAX_FDS];
static int session_fds_end;

bool calls_init(void) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
  return mmap(ARENA, ARENA_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0) == ARENA;
}

void session_close(int fd) {
  if (fd < 0 || fd >= MAX_FDS || !in_session[fd]) return;
  in_session[fd] = false;
  parked_cancel_fd(fd, ECANCELED);
  close(fd);
}

void session_close_all(void) {
  struct linger reset = {.l_onoff = 1};
  for (int fd = 0; fd < session_fds_end; fd++) {
    if (!in_session[fd]) continue;
    // A peer must see a reset, never an orderly end that would pass for complete data.
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    session_close(fd);
  }
  session_fds_end = 0;
}

static struct call call_at(const struct request *request, size_t index) {
  struct call call;
  memcpy(&call, request->body + sizeof(uint32_t) + index * sizeof call, sizeof call);
  return call;
}

static int64_t invoke(struct call *call, const int64_t *results, size_t index) {
  int64_t *a = call->args;
  for (int i = 0; i < 6; i++) {
    if (!(call->result_args >> i & 1)) continue;
    if ((uint64_t)a[i] >= index) return -EINVAL;
    if (results[a[i]] < 0) return results[a[i]];
    a[i] = results[a[i]];
  }
  int64_t result = syscall(call->number, a[0], a[1], a[2], a[3], a[4], a[5]);
  return result < 0 ? -errno : result;
}

// Body: count, calls, data. Reply: an outcome and its output per call; the value is the first failure's index or -1.
void calls_run(const struct request *request) {
  static int64_t results[MAX_CALLS];
  uint32_t count = UINT32_MAX;
  if (request->head.length >= sizeof count) memcpy(&count, request->body, sizeof count);
  size_t data_at = sizeof count + (size_t)count * sizeof(struct call);
  if (count > MAX_CALLS || data_at > request->head.length) return reply(request->head.id, -EINVAL);
  memcpy(ARENA, request->body + data_at, request->head.length - data_at);

  uint8_t *to = reply_begin();
  size_t length = 0, room = MAX_PAYLOAD - count * sizeof(struct outcome);
  int failed = -1;
  for (size_t i = 0; i < count; i++) {
    struct call call = call_at(request, i);
    struct outcome outcome = {.result = -ECANCELED};
    if (call.out_length > room || (uint64_t)call.out_offset + call.out_length > ARENA_BYTES) outcome.result = -E2BIG;
    else if (failed < 0 || call.flags & CALL_ALWAYS) outcome.result = invoke(&call, results, i);

    if (outcome.result >= 0) {
      bool sized = call.flags & CALL_SIZED && outcome.result < call.out_length;
      outcome.out_length = sized ? outcome.result : call.out_length;
      memcpy(to + length + sizeof outcome, ARENA + call.out_offset, outcome.out_length);
    } else if (failed < 0 && !(call.flags & CALL_OPTIONAL)) {
      failed = i;
    }
    memcpy(to + length, &outcome, sizeof outcome);
    results[i] = outcome.result;
    length += sizeof outcome + outcome.out_length;
    room -= outcome.out_length;
  }

  for (size_t i = 0; i < count; i++) {
    int flags = call_at(request, i).flags;
    if (results[i] < 0 || results[i] >= MAX_FDS || !(flags & (CALL_BATCH_FD | CALL_SESSION_FD))) continue;
    if (flags & CALL_BATCH_FD || failed >= 0) {
      close(results[i]);
      continue;
    }
    in_session[results[i]] = true;
    if (results[i] >= session_fds_end) session_fds_end = results[i] + 1;
  }
  reply_end(request->head.id, failed, length);
}
