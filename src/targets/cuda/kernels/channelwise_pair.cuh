// A depthwise convolution and the narrow matmul after it, with what lies between kept in registers.
//
// A warp has eight threads' windows, and takes their channels 32 at a time. The tensor cores do not
// mind in which order they get the depth or the columns. So a thread's vector of channels serves as
// their operand as it is, and it gets back a vector of neighbouring columns.
//
// The file that includes this one defines all that channelwise.cuh lists, and HAS_LAST_BIAS.

#include <ampere.cuh>
#include <channelwise.cuh>

static_assert(V == 8 && ITEMS == 4 && is_narrow<Element>);
constexpr int GROUPS = (COLUMNS + 31) / 32;

// The depthwise sums of a thread, on their way to being an operand.
struct Middle : Chunk {
  static constexpr int ITEMS = 4;
  Words<Element, V> (&operands)[ITEMS];

  DEVICE i64 at(int /*k*/) const { return vector; }
  DEVICE bool has(int k) const { return k < count; }
  DEVICE void write(const float (&x)[V], int k) const {
    EACH(i, V / 2) operands[k].elements[i] = Element::pack(x[2 * i], x[2 * i + 1]);
  }
};

// For each 32 columns, pair of windows and pair of a thread's columns.
using Accumulators = float[GROUPS][ITEMS / 2][V / 2][4];

// `weights` has the depth of each column together.
DEVICE void add_products(Accumulators& sums, const Words<Element, V> (&a)[ITEMS], const Element* weights,
                         u32 vector) {
  const u32 own = thread_index() % 32 / 4;
  EACH(group, GROUPS) {
    EACH(j, V / 2) {
      const u32 column = 32 * group + own / 2 * V + 2 * j + own % 2;
      const auto b = load(reinterpret_cast<const Words<Element, V>*>(weights), column * VECTORS + vector,
                          (COLUMNS % 32 == 0 || column < COLUMNS) && (VECTORS % 4 == 0 || vector < VECTORS));
      EACH(k, ITEMS / 2) {
        const u32 *upper = a[2 * k].elements, *lower = a[2 * k + 1].elements;
        EACH(i, 2) {
          mma_sync<Element>(sums[group][k][j], {upper[2 * i], lower[2 * i], upper[2 * i + 1], lower[2 * i + 1]},
                            b.elements[2 * i], b.elements[2 * i + 1]);
        }
      }
    }
  }
}

template <class Between, class Epilogue>
DEVICE void slide(const Problem& problem, const Element* weights, const Result* bias, const Between& between,
                  const Epilogue& epilogue) {
  const u32 thread = block_in_turn(problem.backwards) * THREADS + thread_index();
  const Window first = Window::number(thread / 4, problem);
  const bool exists = first.image < problem.images;
  await_previous_kernel();
#if PREFETCH
  if (exists && VECTORS > 4 && thread % 4 * 8 < VECTORS) {
    EACH(y, ITEMS * STRIDE_Y) EACH(x, STRIDE_X) {
      const u32 yy = first.line * STRIDE_Y + y, xx = first.column * STRIDE_X + x;
      if (yy < problem.height && xx < problem.width)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(problem.image + ((i64(first.image) * problem.height + yy) * problem.width + xx) * PITCH + thread % 4 * 64));
    }
  }
#endif

  Accumulators sums = {};
  NO_UNROLL for (u32 step = 0; step < (VECTORS + 3) / 4; ++step) {
    const u32 vector = 4 * step + thread % 4;
    Words<Element, V> operands[ITEMS] = {};
    if (exists && (VECTORS % 4 == 0 || vector < VECTORS))
      between(Middle{sum_windows(problem, first, vector), operands});
    add_products(sums, operands, weights, vector);
  }
  EACH(group, GROUPS) {
    Chunk chunk = first.chunk(problem, 4 * group + thread % 4);
    if (!exists || chunk.vector >= COLUMNS / V) break;
    float terms[V];
    load(terms, bias, chunk.vector * V, HAS_LAST_BIAS);
    EACH(k, ITEMS) {
      EACH(e, V) chunk.sums[k][e] = sums[group][k / 2][e / 2][k % 2 * 2 + e % 2] + terms[e];
    }
    epilogue(chunk);
  }
}
