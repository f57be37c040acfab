// Winograd's F(2 by 2, 3 by 3) makes a square of four results with 16 products in place of 36.
// Larger squares would save more, but lose digits.
//
// Weights are transformed just before they are used. Kept so, they would take 16/9 of the memory,
// and of the time that it takes to fetch them.

#include "targets/cpu/memory.h"
#include "targets/cpu/windows.h"

namespace kiln::cpu {
namespace {

constexpr int64_t kPlanes = op::WinogradConv::kPlanes, kTaps = op::WinogradConv::kTaps,
                  kMostSquares = 54;

class Squares {
 public:
  explicit Squares(const Windows& windows)
      : windows_(windows),
        y_(windows.axes[1]),
        x_(windows.axes[2]),
        down_(ceil_div(y_.positions, 2)),
        across_(ceil_div(x_.positions, 2)) {}

  int64_t count() const { return windows_.lines / y_.positions * down_ * across_; }

  std::array<const float*, kPlanes> pixels_of(int64_t square, int64_t channel,
                                              const float* zeros) const {
    const auto [item, top, left] = place_of(square);
    const int64_t row = y_.source(top, 0), column = x_.source(left, 0), pitch = windows_.channels;
    const int64_t corner = ((item * y_.size + row) * x_.size + column) * pitch + channel;
    const auto* const image = reinterpret_cast<const float*>(windows_.image);
    const Range down{-row, y_.size - row}, across{-column, x_.size - column};
    const bool is_whole =
        down.first <= 0 && down.last >= 4 && across.first <= 0 && across.last >= 4;
    std::array<const float*, kPlanes> pixels;
#pragma GCC unroll 16
    for (int number = 0; number < kPlanes; ++number) {
      const int i = number / 4, j = number % 4;
      const bool is_inside =
          is_whole || (i >= down.first && i < down.last && j >= across.first && j < across.last);
      pixels[number] = is_inside ? image + (corner + (i * x_.size + j) * pitch) : zeros;
    }
    return pixels;
  }

  std::array<int64_t, 4> results_of(int64_t square) const {
    const auto [item, top, left] = place_of(square);
    std::array<int64_t, 4> results;
    for (int i = 0; i < 4; ++i) {
      const int64_t row = top + i / 2, column = left + i % 2;
      results[i] = row < y_.positions && column < x_.positions
                       ? (item * y_.positions + row) * x_.positions + column
                       : -1;
    }
    return results;
  }

  /// Calls `visit` for each range of results that these squares make.
  template <class Visit>
  void for_each_run(Range squares, const Visit& visit) const {
    for (int64_t first = squares.first, last = 0; first < squares.last; first = last) {
      last = std::min(round_up(first + 1, across_), squares.last);
      const int64_t length = std::min(2 * (last - first), x_.positions - first % across_ * 2);
      const std::array<int64_t, 4> results = results_of(first);
      for (const int64_t start : {results[0], results[2]}) {
        if (start >= 0) visit(Range{start, start + length});
      }
    }
  }

 private:
  std::array<int64_t, 3> place_of(int64_t square) const {
    return {square / across_ / down_, square / across_ % down_ * 2, square % across_ * 2};
  }

  const Windows& windows_;
  const WindowAxis &y_, &x_;
  int64_t down_, across_;
};

/// The transforms subtract, which makes NaN of an infinite pixel, and they may overflow. A square
/// that they have spoiled gets a direct convolution, from the column `first` of one panel on.
void convolve_directly(const std::array<const float*, kPlanes>& pixels, int64_t channels,
                       const Matrix& weights, Range columns, int64_t first, const Sink& sink,
                       const std::array<int64_t, 4>& results) {
  const VectorKernels& kernels = vector_kernels();
  thread_local Scratch room;
  auto* const products = room.room_for<float>(kTaps * kernels.panel + channels);
  float* const pairs = products + kTaps * kernels.panel;
  const bool has_pairs = weights.dtype == DType::BF16;
  for (int i = 0; i < 4; ++i) {
    if (results[i] < 0) continue;
    std::array<Tap, kTaps> terms;
    for (int tap = 0; tap < kTaps; ++tap) {
      const auto filters =
          packed_part(weights, kTaps * channels, {tap * channels, (tap + 1) * channels}, columns);
      float* const row = products + tap * kernels.panel;
      const float* const pixel = pixels[(i / 2 + tap / 3) * 4 + i % 2 + tap % 3];
      if (has_pairs) kernels.round_to_pairs({pairs}, {const_cast<float*>(pixel)}, {1, channels});
      (has_pairs ? kernels.multiply_pairs
                 : kernels.multiply)({1,
                                      padded(columns.size()),
                                      has_pairs ? channels / 2 : channels,
                                      has_pairs ? pairs : pixel,
                                      channels,
                                      1,
                                      reinterpret_cast<const float*>(filters.data()),
                                      {row, kernels.panel}});
      terms[tap] = {row + first, nullptr};
    }
    kernels.slide({ScalarOp::Add, terms, 1, columns.size() - first, 0,
                   sink.from(results[i], columns.first + first)});
  }
}

}  // namespace

void convolve_by_winograd(const Windows& windows, int64_t groups, int64_t filters,
                          const Stack& by_group, const Destination& destination,
                          const TaskFrame& frame) {
  ensure(by_group.first.is_packed, "the weights of a Winograd convolution are not packed");
  const VectorKernels& kernels = vector_kernels();
  const Squares squares(windows);
  const int64_t channels = windows.channels / groups;
  const bool has_pairs = by_group.first.dtype == DType::BF16;
  const int64_t words = has_pairs ? channels / 2 : channels;
  const auto multiply_plane = has_pairs ? kernels.multiply_pairs : kernels.multiply;
  const Blocking blocking({groups, squares.count(), filters, kPlanes * channels}, has_pairs,
                          kMostSquares, frame.team.threads());
  frame.team.run(groups * blocking.blocks(), [&](int64_t task) {
    const int64_t group = task / blocking.blocks(), block = task % blocking.blocks();
    const Matrix weights = by_group[group];
    const Sink sink = destination.sink.from(0, group * filters);
    const Range own = blocking.rows_of(block), panels = blocking.panels_of(block);
    // The planes are kept from falling on the same sets of the cache.
    const int64_t in_size = round_up(own.size() * words, 64) + 16,
                  out_size = own.size() * kernels.panel + 16,
                  weights_size = round_up(words * kernels.panel, 64) + 16;
    thread_local Scratch room, weights_room;
    auto* const transformed = weights_room.room_for<float>(4 * weights_size);
    float *const in = room.room_for<float>(kPlanes * (in_size + out_size) +
                                           (kPlanes + 1) * channels),
                 *const out = in + kPlanes * in_size, *const zeros = out + kPlanes * out_size;
    float* const unrounded = std::fill_n(zeros, channels, 0.F);
    for (int64_t i = 0; i < own.size(); ++i) {
      const auto pixels = squares.pixels_of(own.first + i, group * channels, zeros);
      if (has_pairs) {
        kernels.spread_square(pixels, channels, unrounded, channels);
        kernels.round_to_pairs({in + i * words, 2 * in_size}, {unrounded, channels},
                               {kPlanes, channels});
      } else {
        kernels.spread_square(pixels, channels, in + i * words, in_size);
      }
    }

    const auto taps_of = [&](int64_t panel) {
      return packed_part(weights, kTaps * channels, {0, kTaps * channels},
                         columns_of(panel, filters));
    };
    EpilogueRunner finish(destination, frame);
    for (int64_t panel = panels.first; panel < panels.last; ++panel) {
      const Range columns = columns_of(panel, filters);
      const std::span<const char> next =
          taps_of(panel + 1 < panels.last ? panel + 1 : panels.first);
      const size_t share = next.size() / kPlanes;
      for (int plane = 0; plane < kPlanes; ++plane) {
        if (plane % 4 == 0)
          kernels.spread_taps(has_pairs, plane / 4,
                              reinterpret_cast<const float*>(taps_of(panel).data()),
                              words * padded(columns.size()), transformed, weights_size);
        multiply_plane({own.size(),
                        round_up(columns.size(), kernels.lanes),
                        words,
                        in + plane * in_size,
                        words,
                        1,
                        transformed + plane % 4 * weights_size,
                        {out + plane * out_size, kernels.panel},
                        next.subspan(plane * share, share)});
      }
      for (int64_t i = 0; i < own.size(); ++i) {
        const std::array<int64_t, 4> results = squares.results_of(own.first + i);
        const int64_t done = kernels.join_square(out + i * kernels.panel, out_size, columns.size(),
                                                 sink.from(0, columns.first), results);
        if (done < columns.size())
          convolve_directly(squares.pixels_of(own.first + i, group * channels, zeros), channels,
                            weights, columns, done, sink, results);
      }
      squares.for_each_run(own, [&](Range rows) {
        finish(rows, {group * filters + columns.first, group * filters + columns.last});
      });
    }
  });
}

}  // namespace kiln::cpu
