// Runs one call of a kernel in a process of its own: under a sanitizer, or on another processor.
// standalone.py writes the input. Each buffer gets an allocation of exactly its size.
#include <stdio.h>
#include <stdlib.h>

#ifdef SQ_THREADS
#include "emulator/module.cpp"
#else
#include "cpu/kernel.cpp"
#endif

using sq::i64;

static void receive(void* to, i64 bytes) {
  if (i64(fread(to, 1, bytes, stdin)) != bytes) abort();
}

static i64 receive_word() {
  i64 word;
  receive(&word, sizeof word);
  return word;
}

static int step(i64* words, i64 segments, i64 scratch, i64 chunks) {
#ifdef SQ_THREADS
  const bool measuring = sq::Table{words, segments, scratch}.controls().measuring;
  i64 first_chunk = 0;
  void* arguments[] = {&words, &segments, &scratch, &first_chunk};
  return launch_shardq8_prepare((segments - 1) / SQ_THREADS + 1, SQ_THREADS, arguments) ||
         (measuring ? launch_shardq8_measure : launch_shardq8_step)(chunks, SQ_THREADS, arguments);
#else
  sq::shardq8_prepare(words, segments, scratch);
  sq::shardq8_step(words, segments, scratch, 0, chunks, 2, nullptr);
  return 0;
#endif
}

int main() {
  const i64 segments = receive_word(), scratch = receive_word(), chunks = receive_word();
  const i64 count = receive_word();
  char* buffers[count];
  i64 sizes[count];
  for (i64 i = 0; i < count; ++i) {
    sizes[i] = receive_word();
    buffers[i] = static_cast<char*>(malloc(sizes[i]));
    receive(buffers[i], sizes[i]);
  }
  // The first buffer is the table, in which addresses arrive as offsets into other buffers.
  i64* words = reinterpret_cast<i64*>(buffers[0]);
  for (i64 left = receive_word(); left > 0; --left) {
    const i64 word = receive_word();
    words[word] += reinterpret_cast<i64>(buffers[receive_word()]);
  }
  const int status = step(words, segments, scratch, chunks);
  for (i64 i = 1; i < count; ++i) fwrite(buffers[i], 1, sizes[i], stdout);
  return status;
}
