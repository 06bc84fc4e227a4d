// A command's kept output: a ring of bytes, with one bit per byte that tells stderr from stdout.
#include "agent.h"
#include <sys/mman.h>

#define RUN_IS_STDERR 0x80000000u

static size_t min(uint64_t a, uint64_t b) { return a < b ? a : b; }
static size_t mapped_bytes(const struct output *output) { return output->capacity + output->capacity / 8 + 1; }

bool output_init(struct output *output, uint32_t capacity) {
  *output = (struct output){.capacity = capacity, .floor = NO_FLOOR};
  if (!capacity) return false;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  uint8_t *bytes = mmap(NULL, mapped_bytes(output), PROT_READ | PROT_WRITE, flags, -1, 0);
  if (bytes == MAP_FAILED) return false;
  output->bytes = bytes;
  output->is_stderr = bytes + capacity;
  return true;
}

void output_free(struct output *output) {
  if (output->bytes) munmap(output->bytes, mapped_bytes(output));
  output->bytes = NULL;
}

uint64_t output_start(const struct output *output) { return output->end - min(output->end, output->capacity); }

size_t output_room(const struct output *output) {
  uint64_t held = output->floor > output->end ? 0 : output->end - output->floor;
  return min(output->capacity - min(held, output->capacity), output->capacity - output->end % output->capacity);
}

static bool stream_at(const struct output *output, size_t at) { return output->is_stderr[at / 8] >> at % 8 & 1; }

ssize_t output_fill(struct output *output, int fd, bool is_stderr) {
  size_t at = output->end % output->capacity;
  ssize_t count = read(fd, output->bytes + at, output_room(output));
  if (count <= 0) return count;
  output->end += count;
  for (size_t end = at + count; at < end;) {
    if (at % 8 == 0 && end - at >= 8) {
      memset(output->is_stderr + at / 8, is_stderr ? 0xff : 0, (end - at) / 8);
      at += (end - at) / 8 * 8;
    } else {
      if (stream_at(output, at) != is_stderr) output->is_stderr[at / 8] ^= 1 << at % 8;
      at++;
    }
  }
  return count;
}

static size_t run_length(const struct output *output, size_t start, size_t most) {
  bool is_stderr = stream_at(output, start);
  uint64_t same = is_stderr ? UINT64_MAX : 0;
  size_t at = start, end = start + most;
  while (at < end && stream_at(output, at) == is_stderr) {
    bool whole_word = at % 64 == 0 && end - at >= 64 && !memcmp(output->is_stderr + at / 8, &same, sizeof same);
    at += whole_word ? 64 : 1;
  }
  return at - start;
}

// Writes runs of one stream each, as a length with the stream in its top bit and then the bytes.
size_t output_copy(const struct output *output, uint64_t offset, uint8_t *to) {
  size_t length = 0;
  while (offset < output->end && length + sizeof(uint32_t) < MAX_CHUNK) {
    size_t at = offset % output->capacity;
    size_t most = min(min(output->end - offset, output->capacity - at), MAX_CHUNK - length - sizeof(uint32_t));
    uint32_t count = run_length(output, at, most), run = count | (stream_at(output, at) ? RUN_IS_STDERR : 0);
    memcpy(to + length, &run, sizeof run);
    memcpy(to + length + sizeof run, output->bytes + at, count);
    length += sizeof run + count;
    offset += count;
  }
  return length;
}
