/* Calls an exported module from C. With a service running, build and run it like this:
 *
 * hlokiln compile examples/softmax.hlo && hlokiln export softmax.kiln
 * cc -I. examples/softmax.c softmax.o -lm -pthread -o softmax && ./softmax */
#include <stdio.h>

#include "softmax.h"

int main(void) {
  static float x[8][64], y[8][64];
  for (int i = 0; i < 64; i++) x[0][i] = i / 8.0f;

  const void *parameters[softmax_PARAMETERS] = {x};
  void *results[softmax_RESULTS] = {y};
  int status = softmax_run(parameters, results);
  if (status != HLOKILN_OK) {
    fprintf(stderr, "softmax_run returned %d\n", status);
    return 1;
  }
  for (int i = 0; i < 64; i++) printf("%g\n", y[0][i]);
  return 0;
}
