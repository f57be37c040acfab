#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <span>

#include "ir/scalar_op.h"

/// The inner loops of the cpu target, which are compiled once for each instruction set.
namespace kiln::cpu {

struct Extent {
  int64_t rows, lanes;
};

/// A tile of values, which need not vary along either of its axes.
struct Grid {
  void* data = nullptr;
  int64_t pitch = 0;  ///< Elements from row to row.
  bool by_lane = false;

  template <class T>
  T* row(int64_t number) const {
    return static_cast<T*>(data) + number * pitch;
  }
};

/// One scalar function on every element. A truth is the float 0 or 1.
using GridFunction = void (*)(const Grid& result, const std::array<Grid, 3>& operands, Extent);

/// x * clamp(slope * x + offset, low, high)
struct HardSwish {
  float slope = 1, offset = 0, low = 0, high = 1;
};

/// One step of a chain of arithmetic: x = function(x, operand), or function(operand, x).
struct Link {
  ScalarOp
      function;      ///< Add, Sub, Mul, Div, Min or Max; or Select, which multiplies only if x < 0.
  bool is_reversed;  ///< Only for Sub.
  Grid operand;
  const HardSwish* hard_swish = nullptr;  ///< If there is one, the step is that.
};

/// Rows of sums go here, as clamp(sum + bias + addend).
struct Sink {
  float* data = nullptr;
  int64_t pitch = 0;
  const float* bias = nullptr;    ///< One row.
  const float* addend = nullptr;  ///< With the same pitch. It may be `data`.
  float low = -HUGE_VALF, high = HUGE_VALF;
  /// A row, for sums of quantised values. Without it they stay int32, as the bias then is.
  const float* scale = nullptr;

  Sink from(int64_t row, int64_t column) const {
    const int64_t offset = row * pitch + column;
    return {
        data + offset, pitch, bias ? bias + column : nullptr,  addend ? addend + offset : nullptr,
        low,           high,  scale ? scale + column : nullptr};
  }
};

/// a [rows, depth] times a panel b [depth, columns], whose rows are padded to whole vectors.
struct Product {
  int64_t rows, columns, depth;
  const float* a;
  int64_t a_pitch, a_step;
  const float* b;
  Sink sink;
  std::span<const char> next = {};  ///< Fetched into the cache meanwhile.
};

/// The same for uint8 by int8. A word of b holds four terms of a column, or two
/// after split_quads.
struct Int8Product {
  int64_t rows, columns, words;
  const uint8_t* a;
  int64_t a_pitch;
  const int32_t *b, *start;  ///< The sums start from that row, if there is one.
  Sink sink;
  std::span<const char> next = {};
};

/// How the words of an op::Unpack hold quantised values.
struct Fields {
  int bits;
  int64_t words;  ///< In a column of a block, after its head.
  int64_t blocks;
  std::optional<int> zero_point;  ///< If all blocks share one.

  int64_t per_word() const { return 32 / bits; }
  /// The rows at the start of a block: its own zero point, if it has one, and its scale.
  int64_t head() const { return zero_point ? 1 : 2; }
  int64_t rows() const { return blocks * (words + head()); }
  /// Of the word with this number among those of a column.
  int64_t row_of(int64_t word) const { return word + head() * (word / words + 1); }
};

/// What a block of a row was divided by to make it int8, and the sum of those integers.
struct BlockScale {
  float scale, sum;
};

/// Dense rows of whole blocks, times one panel of such words at its whole depth.
struct PackedProduct {
  Fields fields;
  int64_t rows, columns;
  const void* a;             ///< Float32, or int8 from quantise_blocks.
  const BlockScale* scales;  ///< For int8, one for each block of each row. Otherwise null.
  const uint32_t* b;
  Sink sink;
};

/// saturate(factor * through(sum) + residual_factor * residual + constant)
struct Requantising {
  DType through;  ///< Float32, or the quantised type that a sum is first rounded to.
  DType residual_type, result_type;
  float factor, residual_factor, constant;
};

/// Dense rows of sums, and rows of quantised values that lie `pitch` apart. The residual may be
/// null.
struct Requantised {
  const float* sums;
  const char* residual;
  char* result;
  int64_t pitch;
  Extent extent;
};

/// A tap of the first of some windows, and its weights: for each term, one for each filter.
struct Tap {
  const float *x, *weights;
};

/// Windows in a line, `step` elements apart, each of which makes `channels` results.
struct Slide {
  ScalarOp function;  ///< Add or Max; or Mul, for a weighted sum.
  std::span<const Tap> taps;
  int64_t windows, channels, step;
  Sink sink;
  std::span<const char> next = {};  ///< Fetched into the cache meanwhile.
  /// There is one group, or a group's filters fill whole vectors, or a vector holds whole groups of
  /// as many filters as channels.
  int64_t group_channels = 1, group_filters = 1;
  int64_t terms = 1;  ///< How many neighbouring elements a filter reads at each of the taps.
};

/// A line of a depthwise convolution. Tap t of window w reads pixel w * stride + t of each line.
struct DepthwiseLine {
  std::span<const Tap> lines;  ///< For each, the first pixel inside, and the first tap's weights.
  int64_t first_inside, last_inside;  ///< The other pixels are padding.
  int64_t windows, channels;
  int64_t pitch;  ///< Elements from pixel to pixel.
  Sink sink;
  std::span<const char> next = {};  ///< Fetched into the cache meanwhile.
};
using DepthwiseFunction = void (*)(const DepthwiseLine&);

/// One block of keys in a running softmax. Each lane is a query, and each row is `width` long.
struct Weighing {
  int64_t keys, width, value_size;
  float* scores;              ///< They become the weights.
  const float* bias;          ///< May be null.
  float *top, *total, *sums;  ///< So far. They are scaled to the new top.
};

/// Some columns of one head of an op::LinearAttention, over all its tokens. Each Grid has a row for
/// each token, but the states, which have one for each element of a key.
struct StateStrip {
  static constexpr int kVectors = 4;  ///< The most that its columns fill.

  int64_t tokens, depth, columns;
  bool corrects;
  Grid queries, keys, values, decay, beta, outputs;
  Grid first_state, last_state;  ///< The last has no data if it is not wanted.
  float* room;                   ///< For `depth` rows of kVectors vectors.
};

struct VectorKernels {
  static constexpr int kTileRows = 6, kAmxRows = 16, kStreams = 4;

  std::string_view name;
  int lanes;
  int panel;  ///< The most columns of a Product.

  /// For float32, where Cast copies. Null where there is none.
  GridFunction (*function)(ScalarOp);
  GridFunction silu;
  /// Takes `first` through all the links in registers. The result may overwrite an operand.
  void (*run_chain)(const Grid& result, const Grid& first, std::span<const Link>, Extent);
  /// The same for the int64 arithmetic that indices are made with.
  GridFunction (*index_function)(ScalarOp);
  /// Copies indices, and says whether all were in [0, limit).
  bool (*copy_if_below)(const int64_t* from, int64_t count, int64_t limit, int64_t* to);
  /// Element [i, j] of `from`, which has this extent, becomes [j, i] of `to`.
  void (*transpose)(const Grid& to, const Grid& from, Extent);
  /// Copies the rows that start at `from.row(r) + starts[r]`.
  void (*gather_rows)(const Grid& to, const Grid& from, const int64_t* starts, Extent);
  /// Gathers the same `indices` from each of `rows`, into the same one of `to`.
  void (*gather_alike)(std::span<float* const> to, const float* const* rows, const int64_t* indices,
                       int64_t count);
  /// By Add, Min or Max.
  float (*fold)(ScalarOp, const float* x, int64_t count);
  /// The same for each row, and for each column.
  void (*fold_rows)(ScalarOp, const Grid& x, Extent, float* totals);
  void (*fold_columns)(ScalarOp, const Grid& x, Extent, float* totals);
  /// Between float32 and a 16-bit float.
  void (*widen)(DType narrow, const char* from, float* to, int64_t count);
  void (*narrow)(DType narrow, const float* from, char* to, int64_t count);
  /// From int8, uint8 or an aligned int32, and to the nearest of the first two.
  void (*widen_integers)(DType integer, const char* from, float* to, int64_t count);
  void (*saturate)(DType integer, const float* from, char* to, int64_t count);
  void (*requantise)(const Requantising&, const Requantised&);
  /// Rows of weights, from the words [first, last) of each column of a panel.
  void (*unpack)(const Fields&, const uint32_t* panel, int64_t width, int64_t first, int64_t last,
                 float* to);
  void (*multiply)(const Product&);
  /// The same where each float of `a` and `b` holds two successive terms in bfloat16. Null, unless
  /// the processor has an instruction for that.
  void (*multiply_pairs)(const Product&);
  /// Makes such an `a` of rows of float32. Null where that is.
  void (*round_to_pairs)(const Grid& to, const Grid& from, Extent);
  /// Makes such a `b`: a row of words of each two rows, with zeros after an odd last one. It may
  /// work in place.
  void (*pair_rows)(const Grid& to, const Grid& from, Extent);
  /// For up to kTileRows rows, where `b` holds 16-bit floats. They are widened in registers.
  void (*multiply_narrow)(DType narrow, const Product&);
  /// One row times kStreams whole panels of float32 or of 16-bit floats, which lie `stride` bytes
  /// apart. Several streams get more from memory than one does.
  void (*multiply_row)(DType, const Product&, int64_t stride);
  /// Dequantises in registers. That pays for up to kTileRows rows of floats, and for any number in
  /// int8, which needs weights of 4 bits.
  void (*multiply_packed)(const PackedProduct&);
  /// Symmetrically, in `blocks` blocks of `block` elements. In each eight, the even ones come
  /// first.
  void (*quantise_blocks)(const float* from, int64_t blocks, int64_t block, int8_t* to,
                          BlockScale* scales);
  void (*multiply_int8)(const Int8Product&);
  /// Where this is not null, both operands of those go through it. It widens the even bytes of
  /// `count` words to 16 bits, and after them the odd ones.
  void (*split_quads)(DType quantised, const char* from, int64_t count, int32_t* to);
  void (*slide)(const Slide&);
  /// Faster than a Slide, as neighbouring windows share their loads. Null for an unusual filter.
  DepthwiseFunction (*depthwise)(int64_t taps, int64_t stride);
  void (*weigh)(const Weighing&);
  /// Attention for one query, whose Weighing has a width of 1. The first makes a score of each row
  /// of `keys`. The second also adds the weighted rows of `values` to the sums.
  void (*score_alone)(const float* query, const Grid& keys, Extent, float* scores);
  void (*weigh_alone)(const Weighing&, const Grid& values);
  void (*attend_linearly)(const StateStrip&);
  /// Winograd's transforms: from 4 by 4 pixels to 16 planes, and from those to 2 by 2 results. A
  /// result's row in the sink is negative if there is none. The second stops before any sums that
  /// are not finite, and returns how many channels it has done.
  void (*spread_square)(const std::array<const float*, 16>& pixels, int64_t channels, float* planes,
                        int64_t plane_size);
  int64_t (*join_square)(const float* planes, int64_t plane_size, int64_t channels, const Sink&,
                         const std::array<int64_t, 4>& rows);
  /// Their transform of a panel of weights, which has `count` words for each of nine taps. It makes
  /// one row of the 4 by 4 planes.
  void (*spread_taps)(bool has_pairs, int row, const float* taps, int64_t count, float* planes,
                      int64_t plane_size);
  /// Whether multiply_pairs and multiply_int8 use AMX's tiles. The first then needs an a_step of 1.
  bool has_amx = false;
};

/// The best that this processor has, or those that GRAPHKILN_CPU_ISA names.
const VectorKernels& vector_kernels();

}  // namespace kiln::cpu
