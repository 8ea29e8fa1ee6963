/* The only work that is really done: copies, and with NULL_GPU_COMPUTES plain fp32 MatMuls.
   A CUDA graph records these steps with their addresses, and each replay runs them again. */
#include <stdlib.h>
#include <string.h>

#include "null.h"

enum { TF32_MATH = 3, MOST_MACS = 1000000 };

struct matrix { const float *values; int transposed, stride; };
struct step {
  struct step *next;
  /* A copy has `bytes`, and a MatMul does not. */
  void *to; const void *from; size_t bytes;
  struct matrix a, b; int m, n, k, stride, math; float alpha, beta;
};
struct graph { double us; struct step *first, **end; };

static struct graph *capturing;
static int math;

/* Row i and column j of a matrix in cuBLAS's order. TF32 keeps ten bits of a factor. */
static float factor(struct matrix of, int i, int j, int math) {
  union { float real; uint32_t bits; } x = {of.values[of.transposed ? j + i * of.stride : i + j * of.stride]};
  if (math == TF32_MATH) x.bits = (x.bits + 0x1000) & ~0x1fffu;
  return x.real;
}

static void run(struct step *it) {
  if (it->bytes) memmove(it->to, it->from, it->bytes);
  for (int j = 0; j < it->n; j++)
    for (int i = 0; i < it->m; i++) {
      float sum = 0, *out = (float *)it->to + i + j * it->stride;
      for (int l = 0; l < it->k; l++) sum += factor(it->a, i, l, it->math) * factor(it->b, l, j, it->math);
      *out = it->alpha * sum + (it->beta ? it->beta * *out : 0);
    }
}

/* NULL_GPU_STALE plants a fault: a step runs as it is recorded, and never again. */
static void queue(struct step step) {
  if (!capturing || setting("NULL_GPU_STALE", 0)) return run(&step);
  struct step *kept = *capturing->end = malloc(sizeof step);
  *kept = step;
  capturing->end = &kept->next;
}

void copy(void *to, const void *from, size_t bytes) { queue((struct step){.to = to, .from = from, .bytes = bytes}); }

int captures(double us) { return capturing && (capturing->us += us, 1); }

int cublasSetMathMode(void *handle, int mode) { return math = mode, 0; }
int cublasGetMathMode(void *handle, int *mode) { return *mode = math, 0; }

int cublasSgemm_v2(void *handle, int a_transposed, int b_transposed, int m, int n, int k, const float *alpha,
                   const float *a, int a_stride, const float *b, int b_stride, const float *beta, float *c, int stride) {
  if (setting("NULL_GPU_COMPUTES", 0) && (double)m * n * k <= MOST_MACS)
    queue((struct step){.to = c, .a = {a, a_transposed, a_stride}, .b = {b, b_transposed, b_stride},
                        .m = m, .n = n, .k = k, .stride = stride, .math = math, .alpha = *alpha, .beta = *beta});
  return launch("cublasSgemm_v2", 100);
}

int cudaStreamBeginCapture() { return capturing = calloc(1, sizeof *capturing), capturing->end = &capturing->first, 0; }
int cudaStreamEndCapture(void *stream, void **graph) { return *graph = capturing, capturing = 0, 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = capturing != 0, 0; }
int cudaGraphInstantiate(void **runnable, void *graph) { return *runnable = graph, 0; }

int cudaGraphLaunch(struct graph *graph) {
  for (struct step *step = graph->first; step; step = step->next) run(step);
  return launch("graph", graph->us);
}
