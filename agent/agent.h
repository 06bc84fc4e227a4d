// The guest agent: PID 1 of every sandbox. It offers mechanisms only; the daemon makes every decision.
// A paused sandbox keeps the agent it was saved with, so this wire format may grow but never change.
// Its other half is src/guest/wire.ts. All integers are little-endian.
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FRAME_MAGIC 0xa5
#define FRAME_TRAILER 0x5a
#define MAX_CHUNK (256 * 1024)
#define MAX_PAYLOAD (MAX_CHUNK + 16 * 1024)
#define MOST_FILES (1024 * 1024)
#define MAX_FDS 32768
#define MAX_PARKED 32768
#define MAX_COMMANDS 1024
#define COMMAND_ID_BYTES 16
#define LARGEST_PIPE (1024 * 1024)

enum op {
  OP_RESET = 1,
  OP_CALLS,
  OP_WRITE,
  OP_CLOSE,
  OP_CANCEL,
  OP_SPAWN,
  OP_OUTPUT,
  OP_INPUT,
  OP_CONTROL,
  OP_LIST,
  OP_INPUT_AT,
  OP_SYNC_AFTER_WRITES,
};

// In a request, `value` is a descriptor or an argument. In a reply, it is the result or minus errno.
struct header {
  uint8_t magic, op;
  uint16_t flags;
  uint32_t id, length;
  int32_t value;
};

struct request {
  struct header head;
  const uint8_t *body;
};

// wire.c
typedef void (*frame_handler)(const struct request *);
bool wire_receive(int port, frame_handler handle);
void wire_flush(int port);
bool wire_pending(void);
void wire_restart(const uint8_t *nonce, size_t length);
uint8_t *reply_begin(void);
void reply_end(uint32_t id, int32_t value, size_t length);
void reply(uint32_t id, int32_t value);

// calls.c
#define CALLS_WAIT_EVENTS (POLLIN | POLLOUT)
#define CALLS_THEN_QUIET 0x100
#define CALLS_THEN_SPIN 0x200
bool calls_init(void);
void calls_run(const struct request *);
void session_close(int fd);
void session_close_all(void);

// parked.c: requests that wait for a descriptor or for a command's output
void park(const struct request *, int fd, short events);
void park_write(const struct request *, int fd, size_t skip);
void parked_cancel(uint32_t id);
void parked_cancel_fd(int fd, int error);
void shut(int *fd);
void parked_drop_all(void);
void parked_watch(void);
void parked_serve(void);

// watch.c: the set of descriptors for one turn of the loop
void watch_clear(void);
void watch(int fd, short events);
void watch_wait(int timeout_ms);
bool ready(int fd, short events);
void unready(int fd, short events);

// output.c: the newest `capacity` bytes of a command's two streams, in the order they were read
#define NO_FLOOR UINT64_MAX
struct output {
  uint8_t *bytes, *is_stderr;
  uint64_t capacity, end;
  uint64_t floor; // a reader still needs everything from here on, so the command waits for it
};
bool output_init(struct output *, uint32_t capacity);
void output_free(struct output *);
uint64_t output_start(const struct output *);
size_t output_room(const struct output *);
ssize_t output_fill(struct output *, int fd, bool is_stderr);
size_t output_copy(const struct output *, uint64_t offset, uint8_t *to);

// input.c
struct input {
  int fd, file;
  uint64_t fed, streamed; // how many bytes the command has taken from the file, and after it
  bool closed;            // `fd` closes once the file has been fed
};
void input_abort(struct input *);
void input_close(struct input *);
void input_watch(const struct input *);
void input_feed(struct input *);
bool input_stream(struct input *, const struct request *, size_t *at);

// cgroups.c
struct cgroup {
  unsigned number;
  int fd, events, memory_events, watch;
};
bool cgroup_take(int parent, struct cgroup *);
bool cgroup_give_back(const struct cgroup *);
bool cgroup_kill(const struct cgroup *);

// spawn.c
#define SPAWN_PTY 1
#define SPAWN_STDIN 2
#define SPAWN_HELD 4
#define SPAWN_FOREGROUND 8
#define SPAWN_INPUT_FILE 16
struct spawn_head {
  char id[COMMAND_ID_BYTES];
  uint64_t timeout_ms;
  uint32_t uid, gid, groups, args, vars, note_bytes, output_bytes, keep_count, keep_bytes;
  int32_t cgroup; // the command gets one of its own below it
  uint16_t rows, cols;
  int32_t input_file;
};
enum spawn_stage { STAGE_SETUP, STAGE_CWD, STAGE_EXEC };
struct child {
  int pid, outputs[2];
  struct input input;
  struct cgroup cgroup;
  enum spawn_stage stage;
};
int spawn(const struct spawn_head *, int flags, const uint8_t *rest, size_t length, struct child *);

// commands.c
void command_spawn(const struct request *);
bool command_output(const struct request *, bool first_try);
void command_input(const struct request *);
bool command_take_input(const struct request *, size_t *at);
void command_control(const struct request *);
void command_list(const struct request *);
void commands_reap(void);
void commands_forget_readers(void);
int commands_watch(void);
void commands_serve(void);

// syncer.c
int syncer_start(int fd);

// serve.c
void serve(int port, int child_signals);
void dispatch(const struct request *);
