#pragma once

#include "support/arithmetic.h"
#include "targets/cpu/step_builder.h"

/// Where the windows of a convolution or a pooling lie.
namespace kiln::cpu {

struct WindowAxis {
  int64_t size = 1, positions = 1, taps = 1, before = 0, stride = 1, dilation = 1;

  int64_t source(int64_t position, int64_t tap) const {
    return position * stride + tap * dilation - before;
  }

  Range taps_inside(int64_t position) const {
    const auto taps_below = [&](int64_t end) {
      const int64_t distance = end - source(position, 0);
      return std::clamp<int64_t>(dilation == 1 ? distance : ceil_div(distance, dilation), 0, taps);
    };
    return {taps_below(0), taps_below(size)};
  }

  /// How many windows from this one on, up to `most`, have the same taps inside.
  int64_t count_alike(int64_t position, int64_t most) const {
    // The run ends when a tap enters the image, or leaves it.
    const Range inside = taps_inside(position);
    int64_t count = std::min(positions - position, most);
    if (inside.first > 0)
      count = std::min(count, ceil_div(-source(position, inside.first - 1), stride));
    if (inside.last > 0)
      count = std::min(count, ceil_div(size - source(position, inside.last - 1), stride));
    return count;
  }
};

struct PlannedWindows {
  plan::Address image;
  Type type;
  Shape result, taps;
  op::Sliding sliding;
  std::optional<plan::Address> filler;  ///< The padding of an op::QuantisedConv.
};

/// An image with fewer axes is given leading ones of size 1.
struct Windows {
  std::array<WindowAxis, kMostImageAxes> axes;
  const char* image;
  int64_t channels, lines, taps = 1;

  Windows(const PlannedWindows& p, const TaskFrame& frame)
      : image(frame.at(p.image)), channels(frame(p.type.shape.back())) {
    for (size_t i = 0; i < p.taps.size(); ++i) {
      axes[kMostImageAxes - p.taps.size() + i] = {
          frame(p.type.shape[1 + i]), frame(p.result[1 + i]), frame(p.taps[i]),
          frame(p.sliding.before[i]), p.sliding.strides[i],   p.sliding.dilations[i]};
      taps *= frame(p.taps[i]);
    }
    lines = frame(p.result[0]) * axes[0].positions * axes[1].positions;
  }

  /// For one line of the result, calls `visit(first tap, first pixel)` for each line of taps that
  /// meets a line of the image.
  template <class Visit>
  void for_each_line(int64_t line, const Visit& visit) const {
    const auto& [z, y, x] = axes;
    const int64_t row = line % y.positions, layer = line / y.positions % z.positions,
                  item = line / y.positions / z.positions;
    const Range deep = z.taps_inside(layer), high = y.taps_inside(row);
    for (int64_t i = deep.first; i < deep.last; ++i) {
      for (int64_t j = high.first; j < high.last; ++j)
        visit((i * y.taps + j) * x.taps,
              ((item * z.size + z.source(layer, i)) * y.size + y.source(row, j)) * x.size);
    }
  }
};

/// `filters` counts those of one group.
void convolve_by_winograd(const Windows& windows, int64_t groups, int64_t filters,
                          const Stack& by_group, const Destination& destination,
                          const TaskFrame& frame);

}  // namespace kiln::cpu
