// The agent's one loop.
#include "agent.h"
#include <sys/signalfd.h>

// A port with no daemon behind it always polls as hung up, so it is retried on a timer.
#define RECONNECT_MS 25

// After the batch that precedes a save, nothing is sent until the daemon speaks, so the channel is empty when saved.
static bool quiet;

// An emulator must translate all the code that a loaded guest runs before it answers, and most of that would be the
// scheduler waking the agent. So the agent can be saved awake, reading the port. This many reads outlast a save.
#define SPIN_READS 20000
static int spins;

void dispatch(const struct request *request) {
  const struct header *head = &request->head;
  quiet = head->op == OP_CALLS && head->flags & CALLS_THEN_QUIET;
  spins = quiet && head->flags & CALLS_THEN_SPIN ? SPIN_READS : 0;
  switch (head->op) {
  case OP_RESET:
    parked_drop_all();
    session_close_all();
    commands_forget_readers();
    return wire_restart(request->body, head->length);
  case OP_CALLS:
    if (head->flags & CALLS_WAIT_EVENTS) return park(request, head->value, head->flags & CALLS_WAIT_EVENTS);
    return calls_run(request);
  case OP_WRITE:
    return park_write(request, head->value, 0);
  case OP_CLOSE:
    session_close(head->value);
    return reply(head->id, 0);
  case OP_CANCEL:
    parked_cancel(head->value);
    return reply(head->id, 0);
  case OP_SPAWN:
    return command_spawn(request);
  case OP_OUTPUT:
    if (!command_output(request, true)) park(request, -1, 0);
    return;
  case OP_INPUT:
  case OP_INPUT_AT:
    return command_input(request);
  case OP_CONTROL:
    return command_control(request);
  case OP_LIST:
    return command_list(request);
  case OP_SYNC_AFTER_WRITES:
    return reply(head->id, -syncer_start(head->value));
  default:
    return reply(head->id, -ENOSYS);
  }
}

static int channel;

static void answer_at_once(const struct request *request) {
  dispatch(request);
  wire_flush(channel);
}

// Returns false while no daemon is connected.
static bool spin(int port) {
  // What was ready before the save may not be afterwards.
  watch_clear();
  channel = port;
  bool connected = true;
  while (spins && connected) {
    spins--;
    connected = wire_receive(port, answer_at_once);
  }
  return connected;
}

void serve(int port, int child_signals) {
  for (bool connected = true;;) {
    int timeout = -1;
    watch_clear();
    if (!quiet) {
      watch(child_signals, POLLIN);
      parked_watch();
      timeout = commands_watch();
    }
    if (connected) watch(port, POLLIN | (wire_pending() ? POLLOUT : 0));
    else if (timeout < 0 || timeout > RECONNECT_MS) timeout = RECONNECT_MS;
    watch_wait(timeout);

    struct signalfd_siginfo signal;
    if (ready(child_signals, POLLIN) && read(child_signals, &signal, sizeof signal) > 0) commands_reap();
    if (!connected || ready(port, POLLIN)) connected = wire_receive(port, dispatch);
    if (spins && connected) {
      wire_flush(port);
      connected = spin(port);
    }
    if (!quiet) {
      commands_serve();
      parked_serve();
    }
    wire_flush(port);
  }
}
