// The host's stand-in for the attention kernel, whose instructions only an H100 has. It checks what
// is generated for that kernel: the tensor maps, the sizes and the bias.

#include <tensor_map.h>

#define ATTENTION_ENTRY void

struct Problem {
  int batch, heads, heads_per_group, queries, keys;
};

inline Element* row_of(const TensorMap& map, i64 batch, i64 head, i64 row) {
  if (row >= map.extents[1] || head >= map.extents[2] || batch >= map.extents[3]) __builtin_trap();
  return reinterpret_cast<Element*>(map.base + row * map.strides[0] + head * map.strides[1] +
                                    batch * map.strides[2]);
}

inline void attend(const TensorMap& q, const TensorMap& k, const TensorMap& v, const TensorMap& out,
                   const Problem& problem, const Bias& bias) {
  await_previous_kernel();
  if (thread_index() != 0) return;
  for (i64 i = block_index(); i < i64(problem.batch) * problem.heads * problem.queries;
       i += block_count()) {
    const i64 query = i % problem.queries, head = i / problem.queries % problem.heads;
    const i64 batch = i / problem.queries / problem.heads, group = head / problem.heads_per_group;
    float top = -3.40282347e38F, total = 0, sums[VALUE_SIZE] = {};
    for (int key = 0; key < problem.keys; ++key) {
      float score = 0;
      EACH (d, KEY_SIZE)
        score += row_of(q, batch, head, query)[d] * row_of(k, batch, group, key)[d];
      score = score * SCALE + bias(batch, head, BIAS_VARIES_BY_QUERY ? query : 0, key);
      const float new_top = op::max(top, score), shrink = exp(top - new_top),
                  weight = exp(score - new_top);
      EACH (d, VALUE_SIZE) sums[d] = sums[d] * shrink + weight * row_of(v, batch, group, key)[d];
      total = total * shrink + weight, top = new_top;
    }
    EACH (d, VALUE_SIZE)
      store(row_of(out, batch, head, query), d,
            ZERO_HIDDEN_ROWS && total == 0 ? 0 : sums[d] / total, true);
  }
}
