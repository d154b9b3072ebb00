/* Runs one artifact's code. For each word of the frame from POOL on, standard input holds a size and then the bytes
   that the word points to. After the call, those bytes are written to standard output. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

void hlokiln_main(void **frame);
void hlokiln_launch(void);

enum { SCRATCH_STRIDE = 3, MOST_WORDS = 4096 };

int main(void) {
  static void *frame[MOST_WORDS] = {hlokiln_launch};
  static uint64_t sizes[MOST_WORDS];
  int words = 1;
  for (; words < MOST_WORDS && fread(&sizes[words], 8, 1, stdin) == 1; words++) {
    frame[words] = aligned_alloc(64, sizes[words] / 64 * 64 + 64);
    if (fread(frame[words], 1, sizes[words], stdin) != sizes[words]) return 1;
  }
  /* This word is a number, where all the others are addresses. */
  void *stride = frame[SCRATCH_STRIDE];
  frame[SCRATCH_STRIDE] = *(void **)stride;
  hlokiln_main(frame);
  frame[SCRATCH_STRIDE] = stride;
  for (int word = 1; word < words; word++) fwrite(frame[word], 1, sizes[word], stdout);
  return 0;
}
