// RoiAlign's mean over a bin is a weighted sum of pixels, in which a pixel's weight is that of its
// row times that of its column. So each pixel is read once, however many samples lie around it.

#include "ir/roi_align.h"

#include "targets/cpu/memory.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {
namespace {

using AxisTap = BinSamples<float>::Tap;

/// Each row or column that the samples read, with its share of the mean.
std::span<const AxisTap> merged_taps(const BinSamples<float>& samples, Scratch& room) {
  auto *const first = room.room_for<AxisTap>(2 * samples.visits()), *last = first;
  for (int64_t visit = 0; visit < samples.visits(); ++visit) {
    const auto taps = samples.taps(visit);
    if (!taps) continue;
    for (const auto& [pixel, weight] : *taps) {
      // Samples come in order, so only the latest pixels can recur.
      AxisTap* const same = std::ranges::find(last - std::min<int64_t>(last - first, 2), last,
                                              pixel, &AxisTap::pixel);
      if (same == last) *last++ = {pixel, 0};
      same->weight += weight / samples.count();
    }
  }
  return {first, last};
}

void average_bin(std::span<const AxisTap> rows, std::span<const AxisTap> columns,
                 const float* image, int64_t width, int64_t channels, float* result) {
  thread_local Scratch taps_room, weights_room;
  const int64_t count = std::ssize(rows) * std::ssize(columns);
  auto* const taps = taps_room.room_for<Tap>(count);
  auto* const weights = weights_room.room_for<float>(count);
  int64_t i = 0;
  // To the kernel this is a convolution of one channel, the weights, whose filters are the pixels.
  for (const AxisTap& y : rows) {
    for (const AxisTap& x : columns) {
      weights[i] = y.weight * x.weight;
      taps[i] = {weights + i, image + (y.pixel * width + x.pixel) * channels};
      ++i;
    }
  }
  vector_kernels().slide({.function = ScalarOp::Mul,
                          .taps = {taps, taps + count},
                          .windows = 1,
                          .channels = channels,
                          .step = 0,
                          .sink = {result, channels},
                          .group_filters = channels});
}

}  // namespace

Task lower_roi_align(TaskBuilder& b, const Anchor& anchor) {
  const Value node = anchor.node;
  const op::RoiAlign align = *node->as<op::RoiAlign>();
  if (!align.averages) return lower_by_reference(b, node);
  return [align, pixels = b.read(anchor.operands[0].base), boxes = b.read(anchor.operands[1].base),
          images = b.read(anchor.operands[2].base), result = b.write(node),
          from = node->inputs[0]->shape(), to = node->shape()](const TaskFrame& frame) {
    const int64_t height = frame(from[1]), width = frame(from[2]), channels = frame(from[3]),
                  rows = frame(to[1]), columns = frame(to[2]), batch = frame(from[0]);
    constexpr int64_t kUsualTaps = 16;
    share_out(frame.team, frame(to[0]) * rows * columns, kUsualTaps * channels, [&](Range bins) {
      thread_local Scratch rows_room, columns_room;
      for (int64_t bin = bins.first; bin < bins.last; ++bin) {
        check_deadline_if_due();
        const int64_t region = bin / columns / rows, image = frame.at<int64_t>(images)[region];
        const float* const box = frame.at<float>(boxes) + 4 * region;
        float* const own = frame.at<float>(result) + bin * channels;
        if (image < 0 || image >= batch) {
          std::fill_n(own, channels, 0.F);
          continue;
        }
        average_bin(
            merged_taps({align, box[1], box[3], bin / columns % rows, rows, height}, rows_room),
            merged_taps({align, box[0], box[2], bin % columns, columns, width}, columns_room),
            frame.at<float>(pixels) + image * height * width * channels, width, channels, own);
      }
    });
  };
}

}  // namespace kiln::cpu
