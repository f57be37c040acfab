// Convolutions and poolings. Where channels mix, a block of windows is laid out as rows and
// multiplied. Where they do not, each vector of channels slides along the image.

#include "support/algorithm.h"
#include "targets/cpu/elements.h"
#include "targets/cpu/memory.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {
namespace {

struct Axis {
  int64_t size = 1, positions = 1, taps = 1, before = 0, stride = 1, dilation = 1;

  int64_t source(int64_t position, int64_t tap) const { return position * stride + tap * dilation - before; }

  Range taps_inside(int64_t position) const {
    const auto taps_below = [&](int64_t end) {
      const int64_t distance = end - source(position, 0);
      return std::clamp<int64_t>(dilation == 1 ? distance : ceil_div(distance, dilation), 0, taps);
    };
    return {taps_below(0), taps_below(size)};
  }
};

struct Planned {
  plan::Address image;
  Type type;
  Shape result, taps;
  op::Sliding sliding;
};

/// An image with fewer axes is given leading ones of size 1.
struct Windows {
  std::array<Axis, kMostImageAxes> axes;
  const char* image;
  int64_t channels, lines, taps = 1;

  Windows(const Planned& p, const Frame& frame) : image(frame.at(p.image)), channels(frame(p.type.shape.back())) {
    for (size_t i = 0; i < p.taps.size(); ++i) {
      axes[kMostImageAxes - p.taps.size() + i] = {frame(p.type.shape[1 + i]), frame(p.result[1 + i]), frame(p.taps[i]),
                                                  frame(p.sliding.before[i]), p.sliding.strides[i], p.sliding.dilations[i]};
      taps *= frame(p.taps[i]);
    }
    lines = frame(p.result[0]) * axes[0].positions * axes[1].positions;
  }

  /// For one line of the result, calls `visit(first tap, first pixel)` for each line of taps that
  /// meets a line of the image.
  template <class Visit>
  void for_each_line(int64_t line, const Visit& visit) const {
    const auto& [z, y, x] = axes;
    const int64_t row = line % y.positions, layer = line / y.positions % z.positions, item = line / y.positions / z.positions;
    const Range deep = z.taps_inside(layer), high = y.taps_inside(row);
    for (int64_t i = deep.first; i < deep.last; ++i) {
      for (int64_t j = high.first; j < high.last; ++j)
        visit((i * y.taps + j) * x.taps, ((item * z.size + z.source(layer, i)) * y.size + y.source(row, j)) * x.size);
    }
  }
};

struct Convolution final : Products {
  Windows windows;
  Stack weights;
  Converter copy;
  int64_t element_bytes, group_channels;

  Convolution(const Planned& p, int groups, const PlannedFactors& filters, const Frame& frame)
      : windows(p, frame), weights(filters.bind(frame)), copy(converter(p.type.dtype, DType::F32)),
        element_bytes(size_of(p.type.dtype)), group_channels(windows.channels / groups) {
    count = groups, is_side_by_side = true;
    rows = windows.lines * windows.axes[2].positions, columns = frame(p.result.back()) / groups, depth = windows.taps * group_channels;
  }

  FloatRows left(int64_t group, Range pixels, Range terms, float* room) const override {
    const Axis& x = windows.axes[2];
    const int64_t together = count == 1 && x.dilation == 1 ? x.taps : 1;
    for (int64_t start = pixels.first, end = 0; start < pixels.last; start = end) {
      const int64_t line = start / x.positions;
      end = std::min((line + 1) * x.positions, pixels.last);
      const auto row_of = [&](int64_t pixel) { return room + (pixel - pixels.first) * terms.size(); };
      int64_t taps_met = 0;
      windows.for_each_line(line, [&](int64_t, int64_t) { taps_met += x.taps; });
      for (int64_t pixel = start; pixel < end; ++pixel) {
        if (taps_met < windows.taps || x.taps_inside(pixel - line * x.positions).size() < x.taps) std::fill_n(row_of(pixel), terms.size(), 0.F);
      }
      windows.for_each_line(line, [&](int64_t first_tap, int64_t first_pixel) {
        for (int64_t pixel = start; pixel < end; ++pixel) {
          const int64_t position = pixel - line * x.positions;
          const Range inside = x.taps_inside(position);
          for (int64_t tap = inside.first; tap < inside.last; tap += together) {
            const int64_t term = (first_tap + tap) * group_channels, first = std::max(term, terms.first);
            const int64_t last = std::min(term + std::min(together, inside.last - tap) * group_channels, terms.last);
            const int64_t source = (first_pixel + x.source(position, tap)) * windows.channels + group * group_channels + first - term;
            if (first < last) copy(windows.image + source * element_bytes, 1, row_of(pixel) + first - terms.first, 1, last - first);
          }
        }
      });
    }
    return {room, terms.size()};
  }

  Matrix right(int64_t group) const override { return weights[group]; }
};

void slide_windows(const Windows& windows, ScalarOp function, const float* weights, const Destination& destination, const Frame& frame) {
  const Axis& x = windows.axes[2];
  const int64_t channels = windows.channels;
  share_out(frame.team, windows.lines, x.positions * channels * windows.taps / 4, [&](Range lines) {
    thread_local Scratch room;
    Tap* const taps = room.room_for<Tap>(windows.taps);
    Finisher finish(destination, frame);
    for (int64_t line = lines.first; line < lines.last; ++line) {
      // Neighbours with the same taps inside the image go together.
      for (int64_t first = 0, last = 0; first < x.positions; first = last) {
        const Range inside = x.taps_inside(first);
        for (last = first + 1; last < x.positions && x.taps_inside(last) == inside;) ++last;
        Tap* end = taps;
        windows.for_each_line(line, [&](int64_t first_tap, int64_t first_pixel) {
          for (int64_t tap = inside.first; tap < inside.last; ++tap) {
            *end++ = {reinterpret_cast<const float*>(windows.image) + (first_pixel + x.source(first, tap)) * channels,
                      weights ? weights + (first_tap + tap) * channels : nullptr};
          }
        });
        vector_kernels().slide({function, {taps, end}, last - first, channels, x.stride * channels, destination.sink.from(line * x.positions + first, 0)});
      }
      finish({line * x.positions, (line + 1) * x.positions}, {0, channels});
    }
  });
}

}  // namespace

bool is_depthwise(Value node) {
  const auto* conv = node->as<op::Conv>();
  return !conv || (node->inputs[1]->dim(-2) == 1 && node->dim(-1) == conv->groups);
}

Task lower_windows(StepBuilder& b, const Group& group, const Epilogue& epilogue) {
  const Value node = group.root;
  Planned planned{b.read(group.operands[0].base), node->inputs[0]->type, node->shape()};
  if (const auto* pool = node->as<op::Pool>()) {
    planned.taps = pool->taps, planned.sliding = pool->sliding;
    return [=, function = function_of(pool->reducer)](const Frame& frame) {
      slide_windows({planned, frame}, function, nullptr, epilogue.bind(frame), frame);
    };
  }
  const auto& [sliding, groups] = *node->as<op::Conv>();
  const Value weights = node->inputs[1];
  planned.taps = sublist(weights->shape(), 0, weights->rank() - 2), planned.sliding = sliding;
  const Dim depth = product(planned.taps) * weights->dim(-2), columns = floor_div(node->dim(-1), groups);
  b.step.flops = 2 * node->type.count() * depth;
  if (is_depthwise(node)) {
    return [=, address = b.read(group.operands[1].base)](const Frame& frame) {
      slide_windows({planned, frame}, ScalarOp::Mul, frame.at<float>(address), epilogue.bind(frame), frame);
    };
  }
  const PlannedFactors filters = b.read_factors({{group.operands[1].base, 0, {columns, node->dim(-1), 1}}, groups, depth, columns});
  return [=, count = groups](const Frame& frame) { multiply(Convolution(planned, count, filters, frame), epilogue.bind(frame), frame); };
}

}  // namespace kiln::cpu
