// DeformConv, as an im2col that interpolates, followed by a GEMM.

#include "import/ops/image/interpolation.h"
#include "import/ops/nn/conv.h"
#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// The weights times `patches`, which are as im2col() gives them.
Formula apply_filters(NodeContext& n, Formula weights, Formula patches) {
  const int groups = groups_of(n, patches, weights);
  const Dim filters = floor_div(weights->dim(0), groups);
  const Dim depth = product(sublist(weights->shape(), 1, weights->rank()));
  const Shape positions = sublist(patches->shape(), weights->rank(), patches->rank());
  const Value sums =
      n.matmul(weights.reshape({groups, filters, depth}),
               patches.reshape({patches->dim(0), groups, depth, product(positions)}));
  return n(sums).reshape(joined({patches->dim(0), weights->dim(0)}, positions));
}

/// Each tap is moved by an offset of its own, and reads between the pixels.
Value convolve_deformed(NodeContext& n) {
  const Formula x = n.image(), weights = weights_for(n, 1);
  const int count = x->rank() - 2;
  const Shape taps = kernel_of(n, weights);
  const SlidingWindows windows = windows_over(n, sizes_of_image(x), taps);
  const Shape positions = mapped(windows, [](const SlidingWindow& w) { return w.positions; });
  const int64_t groups = n.positive("offset_group", 1);
  const Dim batch = x->dim(0), channels = n.divide_evenly(
                                   x->dim(1), groups, "the offset groups must divide the channels");
  const auto for_each_tap = [&](int index, int64_t values) {
    const Value given =
        n.conform(n[index], joined({batch, groups * product(taps) * values}, positions),
                  "the offsets and the mask must cover every tap and position");
    return n(given).wide().reshape(
        joined(joined(joined({batch, groups, 1}, taps), {values}), positions));
  };
  const Shape shape = joined(joined({batch, groups, channels}, taps), positions);
  const Formula offsets = for_each_tap(2, count);
  const auto samples = mapped(sequence(0, count), [&](int i) {
    const SlidingWindow& w = windows[i];
    const Formula place =
        n.along(shape, 3 + i) * w.dilation + n.along(shape, 3 + count + i) * w.stride - w.before;
    return inside_only(
        linear_taps(Position::of(offsets.at(3 + count, i) + place.as(offsets->dtype()))),
        x->dim(2 + i));
  });
  Formula patches = sample(n, x.reshape(joined({batch, groups, channels}, sizes_of_image(x))),
                           {0, 1, 2}, samples, shape);
  if (n.has_input(4)) patches = patches * for_each_tap(4, 1).at(3 + count, 0);
  return add_bias(
      n,
      apply_filters(
          n, weights,
          patches.as(x->dtype()).reshape(joined(joined({batch, x->dim(1)}, taps), positions))),
      3);
}

const Registration kDeformConvOperators([](Domains& to) {
  to.standard.add("DeformConv", 19, convolve_deformed);
});

}  // namespace
}  // namespace kiln
