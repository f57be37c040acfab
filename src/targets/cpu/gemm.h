#pragma once

#include "targets/cpu/tile.h"

namespace kiln::cpu {

/// Of float32, a 16-bit float, an 8-bit integer or packed words. Strides count elements.
struct Matrix {
  const char* data;
  DType dtype;
  int64_t row_stride, column_stride;
  bool is_packed = false;  ///< Whether it is as pack() leaves it, and has no strides.

  Matrix moved(int64_t elements) const {
    return {data + elements * size_of(dtype), dtype, row_stride, column_stride, is_packed};
  }
};

/// Matrices that lie `stride` elements apart.
struct Stack {
  Matrix first;
  int64_t stride;

  Matrix operator[](int64_t item) const { return first.moved(item * stride); }
};

template <class T>
struct RowsOf {
  const T* data;
  int64_t pitch;
};
using FloatRows = RowsOf<float>;

/// Copies a part of `matrix` to rows of float32 that lie `pitch` apart.
void copy_rows(const Matrix& matrix, Range rows, Range columns, float* to, int64_t pitch);
/// The same part where it is, if it has such rows, and else in `room`.
FloatRows read_rows(const Matrix& matrix, Range rows, Range columns, float* room);

// The same two to bfloat16, from that or from float32. Such rows start at whole pairs.
void copy_rows(const Matrix& matrix, Range rows, Range columns, uint16_t* to, int64_t pitch);
RowsOf<uint16_t> read_rows(const Matrix& matrix, Range rows, Range columns, uint16_t* room);

// The same two for 8-bit integers. Signed ones are always copied.
void copy_rows(const Matrix& matrix, Range rows, Range columns, uint8_t* to, int64_t pitch);
RowsOf<uint8_t> read_rows(const Matrix& matrix, Range rows, Range columns, uint8_t* room);

/// Lays a matrix out as panels of columns, in its own type, in the order in which products read it.
void pack(const Matrix& matrix, int64_t depth, int64_t columns, char* to, Team& team);
/// Whether such weights are multiplied in bfloat16, once packed. Their panels then have a word for
/// each two terms of a column.
bool is_in_pairs(DType dtype, int64_t depth);
/// In elements.
int64_t packed_size(DType dtype, int64_t depth, int64_t columns);
// What those two do for int8.
void pack_int8(const Matrix& matrix, int64_t depth, int64_t columns, char* to, Team& team);
int64_t packed_int8_size(int64_t depth, int64_t columns);

/// Up to whole vectors.
int64_t padded(int64_t columns);
/// Those of one panel, of that many in all.
Range columns_of(int64_t panel, int64_t columns);
/// Some rows of one panel of a packed matrix.
std::span<const char> packed_part(const Matrix& matrix, int64_t depth, Range terms, Range columns);

struct Destination {
  Sink sink;
  const TileProgram* pointwise = nullptr;  ///< Its two variables are the row and the column.
  /// Instead of the pointwise work. The sink's data and addend then point to quantised values.
  const Requantising* requantising = nullptr;
};

/// Runs a destination's pointwise work on blocks that are complete. It serves one thread.
class EpilogueRunner {
 public:
  EpilogueRunner(const Destination& destination, const TaskFrame& frame);
  void operator()(Range rows, Range columns);

 private:
  const TileProgram* program_;
  std::optional<Tile> tile_;
};

struct ProductShape {
  int64_t count = 1, rows = 0, columns = 0, depth = 0;
};

/// Divides a product into blocks of rows and panels, in a number that threads can share evenly.
class Blocking {
 public:
  /// `has_words` says that the operands are pairs of bfloat16, or int8, which AMX may multiply.
  Blocking(const ProductShape& shape, bool has_words, int64_t most_rows, int threads);

  int64_t blocks() const { return row_blocks_ * column_blocks_; }
  Range rows_of(int64_t block) const;
  Range panels_of(int64_t block) const;

 private:
  int64_t rows_, tile_rows_, tiles_, panels_, row_blocks_, column_blocks_ = 1;
};

/// Neighbouring rows of a left matrix, some of whose terms are either all padding or not.
struct RowRun {
  Range rows;
  bool is_padding;
};

/// Products of one shape.
struct Products : ProductShape {
  bool is_side_by_side = false;  ///< Otherwise their results lie one below another.
  DType left_type = DType::F32;
  std::optional<Fields> fields;  ///< If the right matrix is the words of an op::Unpack.
  bool quantises_left = false;   ///< To int8, in the blocks of those fields.
  bool batch_invariant = false;  ///< Whether few rows must be summed as many are.
  /// The depth has this many equal parts, in each of which some rows may be all padding.
  int64_t segments = 1;

  virtual ~Products() = default;
  /// The row and the column of the result at which these rows of an item start.
  std::pair<int64_t, int64_t> corner_of(int64_t item, Range own) const {
    return {own.first + (is_side_by_side ? 0 : item * rows), is_side_by_side ? item * columns : 0};
  }
  /// A run that starts at the first of these rows. Padding counts for nothing.
  virtual RowRun first_run(Range own, int64_t /*segment*/) const { return {own, false}; }
  /// `room` holds that many elements.
  virtual FloatRows left(int64_t item, Range rows, Range terms, float* room) const = 0;
  /// The same in bfloat16.
  virtual RowsOf<uint16_t> left_pairs(int64_t item, Range rows, Range terms,
                                      uint16_t* room) const = 0;
  /// The same at the whole depth, where the operands are 8-bit integers.
  virtual RowsOf<uint8_t> left_int8(int64_t /*item*/, Range /*rows*/, uint8_t* /*room*/) const {
    return {};
  }
  /// The bytes of these rows, to be prefetched, if they lie together.
  virtual std::span<const char> upcoming(int64_t /*item*/, Range /*rows*/) const { return {}; }
  virtual Matrix right(int64_t item) const = 0;
};

void multiply_int8_block(const Products& products, int64_t item, Range rows, Range panels,
                         const Destination& destination, const TaskFrame& frame);

/// Whether the right matrix is dequantised in registers, rather than into the cache.
bool stays_packed(const Products& products);
void multiply_packed_block(const Products& products, int64_t item, Range rows, Range panels,
                           const Destination& destination, const TaskFrame& frame);

/// The order of each sum depends on the depth alone, and so not on the number of threads.
void multiply(const Products& products, const Destination& destination, const TaskFrame& frame);

}  // namespace kiln::cpu
