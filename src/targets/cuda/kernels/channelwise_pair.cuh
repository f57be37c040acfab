// A depthwise convolution and the narrow matmul after it, with what lies between kept in registers.
//
// A warp has eight threads' windows, with all their channels. The tensor cores do not mind in which
// order they get the depth or the columns. So a thread's vector of channels is their operand as it
// is, and it gets back a vector of neighbouring columns.
//
// The file that includes this one defines all that channelwise.cuh lists, and HAS_LAST_BIAS.

#include <ampere.cuh>
#include <channelwise.cuh>

static_assert(V == 8 && ITEMS == 4 && VECTORS <= 4 && is_narrow<Element>);

using Operand = Words<Element, V>;

// The depthwise sums of a thread, on their way to being an operand.
struct Middle : Chunk {
  static constexpr int ITEMS = 4;
  Operand (&operands)[ITEMS];

  DEVICE i64 at(int /*k*/) const { return vector; }
  DEVICE bool has(int k) const { return k < count; }
  DEVICE void write(const float (&x)[V], int k) const {
    EACH(i, V / 2) operands[k].elements[i] = Element::pack(x[2 * i], x[2 * i + 1]);
  }
};

// For each pair of a thread's windows, and pair of its columns.
using Accumulators = float[ITEMS / 2][V / 2][4];

// For 32 columns from `left`. `weights` lie column by column.
DEVICE void add_products(Accumulators& sums, const Operand (&a)[ITEMS], const Element* weights,
                         u32 left) {
  const u32 own = thread_index() % 32 / 4, vector = thread_index() % 4;
  EACH(j, V / 2) {
    const u32 column = left + own / 2 * V + 2 * j + own % 2;
    const Operand b = load(reinterpret_cast<const Operand*>(weights), column * VECTORS + vector,
                           column < COLUMNS && vector < VECTORS);
    EACH(k, ITEMS / 2) {
      const u32 *upper = a[2 * k].elements, *lower = a[2 * k + 1].elements;
      EACH(i, 2) {
        mma_sync<Element>(sums[k][j],
                          {upper[2 * i], lower[2 * i], upper[2 * i + 1], lower[2 * i + 1]},
                          b.elements[2 * i], b.elements[2 * i + 1]);
      }
    }
  }
}

template <class Between, class Epilogue>
DEVICE void slide(const Problem& problem, const Element* weights, const Result* bias,
                  const Between& between, const Epilogue& epilogue) {
  const u32 thread = block_in_turn(problem.backwards) * THREADS + thread_index(),
            vector = thread % 4;
  const Window first = Window::number(thread / 4, problem);
  const bool exists = first.image < problem.images;
  await_previous_kernel();

  Operand operands[ITEMS] = {};
  if (exists && vector < VECTORS) between(Middle{sum_windows(problem, first, vector), operands});
  for (u32 left = 0; left < COLUMNS; left += 32) {
    Accumulators sums = {};
    add_products(sums, operands, weights, left);
    Chunk chunk = first.chunk(problem, left / V + vector);
    const bool has_results = exists && chunk.vector < COLUMNS / V;
    float terms[V];
    load(terms, bias, chunk.vector * V, HAS_LAST_BIAS && has_results);
    EACH(k, ITEMS) {
      EACH(e, V) chunk.sums[k][e] = sums[k / 2][e / 2][k % 2 * 2 + e % 2] + terms[e];
    }
    if (has_results) epilogue(chunk);
  }
}
