// Convolutions and poolings. Where many channels mix, a block of windows is laid out as rows and
// multiplied. Where few do, each vector of filters slides along the image.

#include "targets/cpu/windows.h"

#include "ir/products.h"
#include "support/algorithm.h"
#include "targets/cpu/memory.h"

namespace kiln::cpu {
namespace {

struct Convolution final : Products {
  Windows windows;
  Stack weights;
  int64_t group_channels;
  int filler;

  Convolution(const PlannedWindows& p, int groups, const PlannedFactors& filters,
              const TaskFrame& frame)
      : windows(p, frame),
        weights(filters.bind(frame)),
        group_channels(windows.channels / groups),
        filler(p.filler ? static_cast<int>(*frame.at<float>(*p.filler)) : 0) {
    count = groups;
    is_side_by_side = true;
    left_type = p.type.dtype;
    rows = windows.lines * windows.axes[2].positions;
    columns = frame(p.result.back()) / groups;
    depth = windows.taps * group_channels;
    if (!is_integer(left_type) && skips_padding()) segments = windows.taps;
  }

  FloatRows left(int64_t group, Range pixels, Range terms, float* room) const override {
    return unfold(group, pixels, terms, room);
  }
  RowsOf<uint16_t> left_pairs(int64_t group, Range pixels, Range terms,
                              uint16_t* room) const override {
    return unfold(group, pixels, terms, room);
  }
  RowsOf<uint8_t> left_int8(int64_t group, Range pixels, uint8_t* room) const override {
    return unfold(group, pixels, {0, depth}, room);
  }

  /// With a wide dilation, much of what a tap reads is padding. Each tap is then a segment.
  bool skips_padding() const {
    constexpr int64_t kLeastChannels = 64, kLeastPadding = 4, kLeastShare = 8;
    return group_channels >= kLeastChannels && group_channels % 2 == 0 &&
           std::ranges::any_of(windows.axes, [](const WindowAxis& axis) {
             return axis.before >= kLeastPadding && axis.before * kLeastShare >= axis.size;
           });
  }

  RowRun first_run(Range pixels, int64_t tap) const override {
    if (segments == 1) return {pixels, false};
    const WindowAxis& x = windows.axes[2];
    const int64_t position = pixels.first % x.positions;
    const Range inside = x.taps_inside(position);
    bool meets_image = false;
    windows.for_each_line(pixels.first / x.positions, [&](int64_t first_tap, int64_t) {
      meets_image |= first_tap + inside.first <= tap && tap < first_tap + inside.last;
    });
    return {{pixels.first, pixels.first + x.count_alike(position, pixels.size())}, !meets_image};
  }

  template <class T>
  RowsOf<T> unfold(int64_t group, Range pixels, Range terms, T* room) const {
    const WindowAxis& x = windows.axes[2];
    const int64_t together = count == 1 && x.dilation == 1 ? x.taps : 1;
    const Matrix image{windows.image, left_type, x.stride * windows.channels, 1};
    for (int64_t pixel = pixels.first; pixel < pixels.last;) {
      const int64_t line = pixel / x.positions, position = pixel % x.positions;
      const int64_t alike = x.count_alike(position, pixels.last - pixel);
      const Range inside = x.taps_inside(position);
      T* to = room + (pixel - pixels.first) * terms.size();
      int64_t taps_met = 0;
      windows.for_each_line(line, [&](int64_t, int64_t) { taps_met += inside.size(); });
      // Where there are segments, no padding is asked for.
      if (taps_met < windows.taps && segments == 1)
        std::fill_n(to, alike * terms.size(), static_cast<T>(filler));
      windows.for_each_line(line, [&](int64_t first_tap, int64_t first_pixel) {
        for (int64_t tap = inside.first; tap < inside.last; tap += together) {
          const int64_t term = (first_tap + tap) * group_channels,
                        first = std::max(term, terms.first);
          const int64_t last =
              std::min(term + std::min(together, inside.last - tap) * group_channels, terms.last);
          const Matrix source = image.moved(
              (first_pixel + x.source(position, tap)) * windows.channels + group * group_channels);
          copy_rows(source, {0, alike}, {first - term, last - term}, to + first - terms.first,
                    terms.size());
        }
      });
      pixel += alike;
    }
    return {room, terms.size()};
  }

  Matrix right(int64_t group) const override { return weights[group]; }
};

/// Some windows of one line of the result of a direct convolution or a pooling.
struct Line {
  const Windows& windows;
  int64_t number;
  Range positions;
  const float* weights;        ///< Null for a pooling.
  Sink sink;                   ///< Of the whole line.
  std::span<const char> next;  ///< What only the next line reads, and so is new to the cache.
  Tap* taps;                   ///< Room for those of a window.

  const float* pixel(int64_t position) const {
    return reinterpret_cast<const float*>(windows.image) + position * windows.channels;
  }

  void slide(ScalarOp function, int64_t groups) const {
    const WindowAxis& x = windows.axes[2];
    const int64_t filters = sink.pitch, group_channels = windows.channels / groups;
    const size_t share = next.size() / x.positions;
    for (int64_t first = positions.first, count = 0; first < positions.last; first += count) {
      const Range inside = x.taps_inside(first);
      count = x.count_alike(first, positions.last - first);
      // With one group, the taps of a line read one run of elements.
      const int64_t together = weights && groups == 1 && x.dilation == 1 ? inside.size() : 1;
      Tap* end = taps;
      windows.for_each_line(number, [&](int64_t first_tap, int64_t first_pixel) {
        for (int64_t tap = inside.first; tap < inside.last; tap += together) {
          *end++ = {pixel(first_pixel + x.source(first, tap)),
                    weights ? weights + (first_tap + tap) * group_channels * filters : nullptr};
        }
      });
      vector_kernels().slide({function,
                              {taps, end},
                              count,
                              filters,
                              x.stride * windows.channels,
                              sink.from(first, 0),
                              next.subspan(first * share, count * share),
                              group_channels,
                              filters / groups,
                              together * group_channels});
    }
  }

  /// A dilation of d makes d plain convolutions, each on every d-th pixel.
  void convolve(DepthwiseFunction kernel) const {
    const WindowAxis& x = windows.axes[2];
    for (int64_t phase = 0; phase < std::min(x.dilation, positions.size()); ++phase) {
      const int64_t first = positions.first + phase;
      const auto pixels_below = [&](int64_t end) {
        return ceil_div(std::max<int64_t>(end - x.source(first, 0), 0), x.dilation);
      };
      const Range inside{pixels_below(0), pixels_below(x.size)};
      Tap* end = taps;
      windows.for_each_line(number, [&](int64_t first_tap, int64_t first_pixel) {
        if (inside.size() > 0)
          *end++ = {pixel(first_pixel + x.source(first, inside.first)),
                    weights + first_tap * windows.channels};
      });
      Sink own = sink.from(first, 0);
      own.pitch *= x.dilation;
      kernel({{taps, end},
              inside.first,
              inside.last,
              ceil_div(positions.last - first, x.dilation),
              windows.channels,
              x.dilation * windows.channels,
              own,
              phase == 0 ? next : std::span<const char>()});
    }
  }
};

/// The part of the image that this line of the result reads, and the one before it does not.
std::span<const char> newly_read(const Windows& windows, int64_t line) {
  const int64_t width = windows.axes[2].size, pixel_bytes = windows.channels * sizeof(float);
  int64_t end = 0;
  windows.for_each_line(line, [&](int64_t, int64_t first_pixel) { end = first_pixel + width; });
  const int64_t count = std::min(windows.axes[1].stride * width, end);
  return {windows.image + (end - count) * pixel_bytes, windows.image + end * pixel_bytes};
}

void slide_windows(const Windows& windows, ScalarOp function, const float* weights, int64_t groups,
                   const Destination& destination, const TaskFrame& frame) {
  const WindowAxis& x = windows.axes[2];
  const int64_t filters = destination.sink.pitch;
  const bool is_depthwise = weights && groups == windows.channels && groups == filters;
  const DepthwiseFunction kernel = is_depthwise && (x.dilation == 1 || x.stride == 1)
                                       ? vector_kernels().depthwise(x.taps, x.stride)
                                       : nullptr;
  // A long line, such as a waveform, is cut into pieces that threads share and the cache holds.
  constexpr int64_t kMostResults = 1 << 15, kLeastWindows = 64;
  const int64_t pieces = std::max<int64_t>(std::min(ceil_div(x.positions * filters, kMostResults),
                                                    x.positions / (kLeastWindows * x.dilation)),
                                           1);
  const int64_t cost =
      x.positions / pieces * filters * windows.taps * (windows.channels / groups) / 4;
  share_out(frame.team, windows.lines * pieces, cost, [&](Range tasks) {
    thread_local Scratch room;
    Tap* const taps = room.room_for<Tap>(windows.taps);
    EpilogueRunner finish(destination, frame);
    for (int64_t task = tasks.first; task < tasks.last; ++task) {
      const int64_t number = task / pieces, start = number * x.positions;
      const Line line{windows,
                      number,
                      Range{0, x.positions}.part(task % pieces, pieces),
                      weights,
                      destination.sink.from(start, 0),
                      pieces == 1 && task + 1 < tasks.last ? newly_read(windows, number + 1)
                                                           : std::span<const char>(),
                      taps};
      kernel ? line.convolve(kernel) : line.slide(function, groups);
      finish({start + line.positions.first, start + line.positions.last}, {0, filters});
    }
  });
}

}  // namespace

bool is_direct(Value node) {
  if (node->is<op::QuantisedConv, op::WinogradConv>()) return false;
  const auto* conv = node->as<op::Conv>();
  const Dim group_channels = conv ? node->inputs[1]->dim(-2) : Dim();
  if (!conv || (group_channels == 1 && node->dim(-1) == conv->groups)) return true;
  // With few channels in a group, im2col would copy short runs, and each for few products.
  constexpr int64_t kFewChannels = 4, kFewWeights = 1 << 14, kSmallGroup = 32;
  const auto channels = group_channels.constant(),
             weights = node->inputs[1]->type.count().constant(),
             filters = floor_div(node->dim(-1), conv->groups).constant();
  if (!channels || !weights || !filters || *weights == 0) return false;
  if (conv->groups == 1) return *channels <= kFewChannels && *weights <= kFewWeights;
  const int lanes = vector_kernels().lanes;
  return *channels < kSmallGroup && *filters <= kSmallGroup &&
         (*filters % lanes == 0 || (*filters == *channels && lanes % *filters == 0));
}

Task lower_windows(TaskBuilder& b, const Anchor& anchor, const PlannedEpilogue& epilogue) {
  const Value node = anchor.node;
  PlannedWindows planned{b.read(anchor.operands[0].base), node->inputs[0]->type, node->shape()};
  planned.taps = taps_of(node);
  planned.sliding = sliding_of(node);
  if (const auto* pool = node->as<op::Pool>()) {
    return [=, function = function_of(pool->reducer)](const TaskFrame& frame) {
      const Windows windows(planned, frame);
      slide_windows(windows, function, nullptr, std::max<int64_t>(windows.channels, 1),
                    epilogue.bind(frame), frame);
    };
  }
  const int groups = node->conv()->groups;
  const Dim depth = terms_per_sum(node), columns = floor_div(node->dim(-1), groups);
  b.step.flops = 2 * node->type.count() * depth;
  if (is_direct(node)) {
    return [=, address = b.read(anchor.operands[1].base)](const TaskFrame& frame) {
      slide_windows({planned, frame}, ScalarOp::Mul, frame.at<float>(address), groups,
                    epilogue.bind(frame), frame);
    };
  }
  if (const Value padding = ProductOperands::of(node).padding)
    planned.filler = b.read(anchor.view_of(padding).base);
  const PlannedFactors filters = b.read_factors(
      {{anchor.operands[1].base, 0, {columns, node->dim(-1), 1}}, groups, depth, columns});
  if (node->is<op::WinogradConv>()) {
    return [=](const TaskFrame& frame) {
      convolve_by_winograd({planned, frame}, groups, frame(columns), filters.bind(frame),
                           epilogue.bind(frame), frame);
    };
  }
  return [=, count = groups](const TaskFrame& frame) {
    multiply(Convolution(planned, count, filters, frame), epilogue.bind(frame), frame);
  };
}

}  // namespace kiln::cpu
