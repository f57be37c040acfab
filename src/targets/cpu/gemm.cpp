// A task takes a block of rows and some panels of columns. The rows, and the part of a panel that
// is in use, stay in the second cache, while the part that comes next is fetched into it.

#include "targets/cpu/gemm.h"

#include <cstring>

#include "targets/cpu/elements.h"
#include "targets/cpu/memory.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kTileRows = VectorKernels::kTileRows, kStreams = VectorKernels::kStreams,
                  kMostTerms = 768, kMostRows = 192, kLeftElements = 100'000, kFewColumns = 256;

bool multiplies_pairs(const Products& p) {
  const Matrix right = p.right(0);
  return right.is_packed && is_in_pairs(right.dtype, p.depth);
}

/// In place, and before the floats are narrowed.
void interleave_pairs(float* panel, int64_t depth, int64_t width) {
  thread_local Scratch room;
  auto* rows = room.room_for<float>(2 * width);
  for (float* pair = panel; pair < panel + depth * width; pair += 2 * width) {
    std::copy_n(pair, 2 * width, rows);
    for (int64_t i = 0; i < width; ++i) {
      pair[2 * i] = rows[i];
      pair[2 * i + 1] = rows[width + i];
    }
  }
}

void copy_panel(const Matrix& matrix, Range terms, Range columns, float* to) {
  const int64_t width = padded(columns.size());
  if (width > columns.size()) std::fill_n(to, terms.size() * width, 0.F);
  copy_rows(matrix, terms, columns, to, width);
}

/// The bytes of a packed right matrix that hold these terms.
std::span<const char> bytes_of(const Products& p, const Matrix& matrix, Range terms,
                               Range columns) {
  if (!p.fields) return packed_part(matrix, p.depth, terms, columns);
  const auto row_of = [&](int64_t term) { return p.fields->row_of(term / p.fields->per_word()); };
  return packed_part(matrix, p.fields->rows(), {row_of(terms.first), row_of(terms.last - 1) + 1},
                     columns);
}

const float* unpack_panel(const Fields& fields, const Matrix& words, Range terms, Range columns,
                          Scratch& scratch) {
  const int64_t width = padded(columns.size()), per_word = fields.per_word();
  auto* room = scratch.room_for<float>((terms.size() + 2 * per_word) * width);
  vector_kernels().unpack(
      fields,
      reinterpret_cast<const uint32_t*>(packed_part(words, fields.rows(), {0, 0}, columns).data()),
      width, terms.first / per_word, ceil_div(terms.last, per_word), room);
  return room + terms.first % per_word * width;
}

const float* read_panel(const Products& p, const Matrix& matrix, Range terms, Range columns,
                        Scratch& scratch) {
  if (p.fields) return unpack_panel(*p.fields, matrix, terms, columns, scratch);
  auto* room = scratch.room_for<float>(terms.size() * vector_kernels().panel);
  if (!matrix.is_packed) {
    copy_panel(matrix, terms, columns, room);
    return room;
  }
  const std::span<const char> part = bytes_of(p, matrix, terms, columns);
  if (matrix.dtype == DType::F32 || is_in_pairs(matrix.dtype, p.depth))
    return reinterpret_cast<const float*>(part.data());
  vector_kernels().widen(matrix.dtype, part.data(), room, std::ssize(part) / 2);
  return room;
}

FloatRows pairs_of_left(const Products& p, int64_t item, Range rows, Range terms, float* room) {
  const auto [data, pitch] = p.left_pairs(item, rows, terms, reinterpret_cast<uint16_t*>(room));
  return {reinterpret_cast<const float*>(data), pitch / 2};
}

/// Divides the depth into passes, whose weights fit the cache. None straddles two segments.
class Passes {
 public:
  explicit Passes(const Products& p)
      : per_word(p.count > 0 && multiplies_pairs(p) ? 2 : 1),
        segment_words_(p.depth / p.segments / per_word),
        per_segment_(std::max<int64_t>(ceil_div(segment_words_, kMostTerms), 1)),
        count_(p.segments * per_segment_) {}

  const int64_t per_word;  ///< Terms.

  int64_t count() const { return count_; }
  int64_t segment_of(int64_t pass) const { return pass / per_segment_; }
  Range terms_of(int64_t pass) const {
    const int64_t start = segment_of(pass) * segment_words_;
    const Range words =
        Range{start, start + segment_words_}.part(pass % per_segment_, per_segment_);
    return {words.first * per_word, words.last * per_word};
  }

 private:
  int64_t segment_words_, per_segment_, count_;
};

/// A run of rows, and where its terms are unless they are padding.
struct LeftRun : RowRun {
  FloatRows a;
};

std::span<LeftRun> find_runs(const Products& p, Range rows, int64_t segment, Scratch& room) {
  auto* const runs = room.room_for<LeftRun>(rows.size());
  size_t count = 0;
  for (; rows.size() > 0; rows.first = runs[count - 1].rows.last) {
    const RowRun run = p.first_run(rows, segment);
    if (count > 0 && runs[count - 1].is_padding == run.is_padding) {
      runs[count - 1].rows.last = run.rows.last;
    } else {
      runs[count++] = {run, {}};
    }
  }
  return {runs, count};
}

void multiply_block(const Products& p, int64_t item, Range rows, Range panels, const Passes& passes,
                    const Destination& destination, const TaskFrame& frame) {
  thread_local Scratch left_room, right_room, runs_room;
  const VectorKernels& kernels = vector_kernels();
  const Matrix right = p.right(item);
  const auto [top, margin] = p.corner_of(item, rows);
  EpilogueRunner finish(destination, frame);
  // Short rows stay in the cache until they are whole. They then lie together, as one long vector.
  const bool finishes_whole_rows = p.columns <= kFewColumns && panels.first == 0 &&
                                   columns_of(panels.last - 1, p.columns).last == p.columns;
  const bool has_pairs = passes.per_word == 2;
  const bool stays_narrow =
      right.is_packed && is_narrow_float(right.dtype) && !has_pairs && rows.size() <= kTileRows;
  // One row goes through several of these panels at once.
  const bool streams = rows.size() == 1 && right.is_packed && !p.fields && !has_pairs;
  const int64_t streamed = streams ? std::min(panels.last, p.columns / kernels.panel) : 0;
  for (int64_t pass = 0; pass < passes.count(); ++pass) {
    const Range terms = passes.terms_of(pass);
    const int64_t words = terms.size() / passes.per_word;
    // The first pass starts the sums and the last one finishes them, even where all is padding.
    const bool is_first = pass == 0, is_last = pass + 1 == passes.count();
    const std::span<LeftRun> runs = find_runs(p, rows, passes.segment_of(pass), runs_room);
    if (!is_first && !is_last && runs.size() == 1 && runs[0].is_padding) continue;
    auto* const room = left_room.room_for<float>(rows.size() * words);
    for (LeftRun& run : runs) {
      float* const own = room + (run.rows.first - rows.first) * words;
      run.a = run.is_padding ? FloatRows{own, 0}
              : has_pairs    ? pairs_of_left(p, item, run.rows, terms, own)
                             : p.left(item, run.rows, terms, own);
    }
    for (int64_t panel = panels.first, together = 1; panel < panels.last; panel += together) {
      together = panel + kStreams <= streamed ? kStreams : 1;
      Range columns = columns_of(panel, p.columns);
      const float* const b =
          stays_narrow ? reinterpret_cast<const float*>(bytes_of(p, right, terms, columns).data())
                       : read_panel(p, right, terms, columns, right_room);
      columns.last = columns_of(panel + together - 1, p.columns).last;
      std::span<const char> next;
      if (right.is_packed && panel + 1 < panels.last) {
        next = bytes_of(p, right, terms, columns_of(panel + 1, p.columns));
      } else if (right.is_packed && !is_last) {
        next = bytes_of(p, right, passes.terms_of(pass + 1), columns_of(panels.first, p.columns));
      } else {
        next = p.upcoming(item, {rows.last, std::min(rows.last + rows.size(), p.rows)});
      }
      for (const LeftRun& run : runs) {
        if (run.is_padding && !is_first && !is_last) continue;
        const int64_t row = run.rows.first - rows.first;
        const size_t share = next.size() / rows.size();
        Product product{run.rows.size(),
                        columns.size(),
                        run.is_padding ? 0 : words,
                        run.a.data,
                        run.a.pitch,
                        1,
                        b,
                        destination.sink.from(top + row, margin + columns.first),
                        next.subspan(row * share, run.rows.size() * share)};
        if (!is_first) {
          product.sink.bias = nullptr;
          product.sink.addend = product.sink.data;
        }
        if (!is_last) {
          product.sink.low = -HUGE_VALF;
          product.sink.high = HUGE_VALF;
        }
        if (together > 1) {
          kernels.multiply_row(right.dtype, product,
                               kernels.panel * p.depth * size_of(right.dtype));
        } else if (stays_narrow) {
          kernels.multiply_narrow(right.dtype, product);
        } else {
          (has_pairs ? kernels.multiply_pairs : kernels.multiply)(product);
        }
      }
      if (is_last && !finishes_whole_rows)
        finish({top, top + rows.size()}, {margin + columns.first, margin + columns.last});
    }
  }
  if (finishes_whole_rows) finish({top, top + rows.size()}, {margin, margin + p.columns});
}

}  // namespace

bool is_in_pairs(DType dtype, int64_t depth) {
  return dtype == DType::BF16 && depth % 2 == 0 && vector_kernels().multiply_pairs;
}

int64_t padded(int64_t columns) { return round_up(columns, vector_kernels().lanes); }

Range columns_of(int64_t panel, int64_t columns) {
  const int64_t width = vector_kernels().panel;
  return {panel * width, std::min((panel + 1) * width, columns)};
}

std::span<const char> packed_part(const Matrix& matrix, int64_t depth, Range terms, Range columns) {
  const int64_t width = padded(columns.size());
  return {matrix.moved(columns.first * depth + terms.first * width).data,
          static_cast<size_t>(terms.size() * width * size_of(matrix.dtype))};
}

Blocking::Blocking(const ProductShape& p, bool has_words, int64_t most_rows, int threads)
    : rows_(p.rows),
      tile_rows_(has_words && vector_kernels().has_amx ? 2 * VectorKernels::kAmxRows : kTileRows),
      tiles_(ceil_div(p.rows, tile_rows_)),
      panels_(ceil_div(p.columns, vector_kernels().panel)),
      row_blocks_(ceil_div(tiles_, ceil_div(most_rows, tile_rows_))) {
  constexpr double kLeastWork = 1 << 17;
  constexpr int kManyTasks = 8;
  // Few rows take as long as a tile of them, as their time goes in reading the weights.
  if (static_cast<double>(p.count * round_up(p.rows, kTileRows)) *
          static_cast<double>(p.columns * p.depth) <
      kLeastWork)
    return;
  const auto is_balanced = [&] {
    return p.count * blocks() % threads == 0 || p.count * blocks() >= kManyTasks * threads;
  };
  while (!is_balanced() && (row_blocks_ < tiles_ || column_blocks_ < panels_)) {
    const bool is_wide =
        p.columns / column_blocks_ > p.rows / row_blocks_ && panels_ >= 2 * (column_blocks_ + 1);
    ++(is_wide || row_blocks_ == tiles_ ? column_blocks_ : row_blocks_);
  }
}

Range Blocking::rows_of(int64_t block) const {
  const Range tiles = Range{0, tiles_}.part(block % row_blocks_, row_blocks_);
  return {tiles.first * tile_rows_, std::min(tiles.last * tile_rows_, rows_)};
}

Range Blocking::panels_of(int64_t block) const {
  return Range{0, panels_}.part(block / row_blocks_, column_blocks_);
}

void copy_rows(const Matrix& matrix, Range rows, Range columns, float* to, int64_t pitch) {
  if (rows.size() <= 0 || columns.size() <= 0) return;
  if (matrix.dtype == DType::F32 && reinterpret_cast<uintptr_t>(matrix.data) % sizeof(float) == 0) {
    static const GridFunction copy_grid = vector_kernels().function(ScalarOp::Cast);
    char* const corner = const_cast<char*>(
        matrix.moved(rows.first * matrix.row_stride + columns.first * matrix.column_stride).data);
    if (matrix.column_stride == 1)
      return copy_grid({to, pitch, true}, {Grid{corner, matrix.row_stride, true}},
                       {rows.size(), columns.size()});
    if (matrix.row_stride == 1)
      return vector_kernels().transpose({to, pitch, true}, {corner, matrix.column_stride, true},
                                        {columns.size(), rows.size()});
  }
  const Converter copy = converter(matrix.dtype, DType::F32);
  const int64_t size = size_of(matrix.dtype);
  const auto at = [&](int64_t row, int64_t column) {
    return matrix.data + (row * matrix.row_stride + column * matrix.column_stride) * size;
  };
  // The lines of a transposed matrix serve several rows, so a strip of them is finished at a time.
  const int64_t strip = matrix.column_stride == 1 ? columns.size() : 64;
  for (int64_t first = columns.first; first < columns.last; first += strip) {
    for (int64_t row = rows.first; row < rows.last; ++row)
      copy(at(row, first), matrix.column_stride,
           to + (row - rows.first) * pitch + first - columns.first, 1,
           std::min(strip, columns.last - first));
  }
}

FloatRows read_rows(const Matrix& matrix, Range rows, Range columns, float* room) {
  if (matrix.dtype == DType::F32 && matrix.column_stride == 1 && columns.size() > 0)
    return {reinterpret_cast<const float*>(
                matrix.moved(rows.first * matrix.row_stride + columns.first).data),
            matrix.row_stride};
  copy_rows(matrix, rows, columns, room, columns.size());
  return {room, columns.size()};
}

void copy_rows(const Matrix& matrix, Range rows, Range columns, uint16_t* to, int64_t pitch) {
  const int64_t count = columns.size();
  if (matrix.dtype == DType::F32) {
    if (rows.size() <= 0 || count <= 0) return;
    thread_local Scratch room;
    float* const dense =
        matrix.column_stride == 1 ? nullptr : room.room_for<float>(rows.size() * count);
    const FloatRows floats = read_rows(matrix, rows, columns, dense);
    return vector_kernels().round_to_pairs({to, pitch, true},
                                           {const_cast<float*>(floats.data), floats.pitch, true},
                                           {rows.size(), count});
  }
  for (int64_t row = rows.first; row < rows.last && count > 0; ++row, to += pitch) {
    const Matrix from =
        matrix.moved(row * matrix.row_stride + columns.first * matrix.column_stride);
    if (matrix.column_stride == 1) std::memcpy(to, from.data, count * sizeof(*to));
    for (int64_t i = 0; matrix.column_stride != 1 && i < count; ++i)
      std::memcpy(to + i, from.moved(i * matrix.column_stride).data, sizeof(*to));
  }
}

RowsOf<uint16_t> read_rows(const Matrix& matrix, Range rows, Range columns, uint16_t* room) {
  const char* start = matrix.moved(rows.first * matrix.row_stride + columns.first).data;
  if (matrix.dtype == DType::BF16 && matrix.column_stride == 1 && matrix.row_stride % 2 == 0 &&
      reinterpret_cast<uintptr_t>(start) % sizeof(float) == 0)
    return {reinterpret_cast<const uint16_t*>(start), matrix.row_stride};
  copy_rows(matrix, rows, columns, room, columns.size());
  return {room, columns.size()};
}

int64_t packed_size(DType dtype, int64_t depth, int64_t columns) {
  if (dtype == DType::I8) return packed_int8_size(depth, columns);
  return checked_multiply(depth, padded(columns));
}

void pack(const Matrix& matrix, int64_t depth, int64_t columns, char* to, Team& team) {
  if (matrix.dtype == DType::I8) return pack_int8(matrix, depth, columns, to, team);
  // Float32 is only moved, so it carries any bits.
  if (matrix.dtype == DType::U32)
    return pack({matrix.data, DType::F32, matrix.row_stride, matrix.column_stride}, depth, columns,
                to, team);
  const Converter put = converter(DType::F32, matrix.dtype);
  share_out(team, ceil_div(columns, vector_kernels().panel), depth * vector_kernels().panel,
            [&](Range panels) {
              thread_local Scratch room;
              for (int64_t panel = panels.first; panel < panels.last; ++panel) {
                const Range own = columns_of(panel, columns);
                const int64_t count = packed_size(matrix.dtype, depth, own.size());
                auto* floats = room.room_for<float>(count);
                copy_panel(matrix, {0, depth}, own, floats);
                if (is_in_pairs(matrix.dtype, depth))
                  interleave_pairs(floats, depth, padded(own.size()));
                char* target = to + own.first * depth * size_of(matrix.dtype);
                claim_pages(target, count * size_of(matrix.dtype));
                put(floats, 1, target, 1, count);
              }
            });
}

EpilogueRunner::EpilogueRunner(const Destination& destination, const TaskFrame& frame)
    : program_(destination.pointwise) {
  if (program_) tile_.emplace(*program_, frame);
}

void EpilogueRunner::operator()(Range rows, Range columns) {
  if (!program_) return;
  const int64_t lanes = std::min(columns.size(), kTileElements),
                height = std::min(kTileElements / lanes, kMostTileRows);
  for (int64_t row = rows.first; row < rows.last; row += height) {
    for (int64_t column = columns.first; column < columns.last; column += lanes) {
      tile_->at[0] = row;
      tile_->at[1] = column;
      tile_->extent = {std::min(height, rows.last - row), std::min(lanes, columns.last - column)};
      tile_->run(program_->stores);
    }
  }
}

void multiply(const Products& p, const Destination& destination, const TaskFrame& frame) {
  const bool is_int8 = is_integer(p.left_type);
  const Passes passes(p);
  const int64_t row_words = is_int8 ? p.depth / (vector_kernels().split_quads ? 2 : 4) +
                                          (destination.pointwise ? p.columns : 0)
                                    : passes.terms_of(0).size() / passes.per_word;
  const Blocking blocking(p, is_int8 || passes.per_word == 2,
                          std::clamp<int64_t>(kLeftElements / (row_words + 1), 1, kMostRows),
                          frame.team.threads());
  const int64_t blocks = blocking.blocks();
  share_out(frame.team, p.count * blocks, (p.rows + kTileRows) * p.columns * p.depth / blocks / 16,
            [&](Range tasks) {
              for (int64_t task = tasks.first; task < tasks.last; ++task) {
                const Range rows = blocking.rows_of(task % blocks),
                            panels = blocking.panels_of(task % blocks);
                const int64_t item = task / blocks;
                if (is_int8) {
                  multiply_int8_block(p, item, rows, panels, destination, frame);
                } else if (stays_packed(p)) {
                  multiply_packed_block(p, item, rows, panels, destination, frame);
                } else {
                  multiply_block(p, item, rows, panels, passes, destination, frame);
                }
              }
            });
}

}  // namespace kiln::cpu
