/* Embeds two sentences with all-MiniLM-L6-v2, and prints how alike they are.
 *
 *   embeddings-c model.onnx
 */

#include <graphkiln/graphkiln.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { SENTENCES = 2, LENGTH = 10, INPUTS = 3 };

/* In the model's order: token numbers, the attention mask, and token types. */
static const int64_t values[INPUTS][SENTENCES][LENGTH] = {
    {{101, 1037, 4937, 2003, 6680, 2006, 1996, 10682, 1012, 102}, /* A cat is asleep on the sofa. */
     {101, 1996, 18401, 18996, 2015, 2006, 1996, 6411, 1012,
      102}}, /* The kitten naps on the couch. */
    {{1, 1, 1, 1, 1, 1, 1, 1, 1, 1}, {1, 1, 1, 1, 1, 1, 1, 1, 1, 1}},
    {{0}}};

static void check(graphkiln_status status) {
  if (status == GRAPHKILN_OK) return;
  fprintf(stderr, "%s\n", graphkiln_last_error());
  exit((int)status);
}

/* A sentence's embedding is the sum of its token vectors. */
static double cosine(const float* tokens, int64_t width) {
  double ab = 0, aa = 0, bb = 0;
  for (int64_t i = 0; i < width; ++i) {
    double a = 0, b = 0;
    for (int t = 0; t < LENGTH; ++t)
      a += tokens[t * width + i], b += tokens[(LENGTH + t) * width + i];
    ab += a * b, aa += a * a, bb += b * b;
  }
  return ab / sqrt(aa * bb);
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fputs("usage: embeddings-c model.onnx\n", stderr);
    return 2;
  }
  graphkiln_program* program = NULL;
  check(graphkiln_compile(argv[1], NULL, &program));

  const int64_t shape[] = {SENTENCES, LENGTH};
  graphkiln_tensor *inputs[INPUTS], *tokens = NULL;
  for (int i = 0; i < INPUTS; ++i)
    check(graphkiln_tensor_view(GRAPHKILN_INT64, shape, 2, values[i], GRAPHKILN_HOST, &inputs[i]));
  check(graphkiln_run(program, inputs, INPUTS, &tokens, 1, NULL));
  printf("Cosine similarity: %f\n",
         cosine(graphkiln_tensor_data(tokens), graphkiln_tensor_shape(tokens)[2]));

  graphkiln_tensor_destroy(tokens);
  for (int i = 0; i < INPUTS; ++i) graphkiln_tensor_destroy(inputs[i]);
  graphkiln_program_destroy(program);
  return 0;
}
