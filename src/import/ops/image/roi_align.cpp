// RoiAlign and MaxRoiPool.

#include <cmath>

#include "import/ops/nn/sliding_window.h"
#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

Value align_regions(NodeContext& n) {
  const Formula x = n(n.input(0, 4));
  const Dim regions = n.input(1, 2)->dim(0);
  const Formula boxes =
      n(n.conform(n[1], {regions, 4}, "a region must have 4 coordinates")).as(widened(x->dtype())) *
      n.real("spatial_scale", 1);
  // This gather refuses the index of an image that does not exist.
  const Value images = n.take(n.along({x->dim(0)}, 0), 0,
                              n.conform(n[2], {regions}, "there must be an index for each region"));
  constexpr int kMostRatio = 1024;
  const int64_t ratio = n.integer("sampling_ratio", 0);
  if (ratio < 0 || ratio > kMostRatio)
    reject("'sampling_ratio' must be from 0 to {}, found {}", kMostRatio, ratio);
  const op::RoiAlign align{
      .ratio = static_cast<int>(ratio),
      .is_centred =
          n.opset() >= 16 && n.choice("coordinate_transformation_mode",
                                      {"half_pixel", "output_half_pixel"}) == "half_pixel",
      .averages = n.choice("mode", {"avg", "max"}) == "avg"};
  const Shape shape{regions, n.positive("output_height", 1), n.positive("output_width", 1),
                    x->dim(1)};
  return n.move_axis(n.add(align, {x.move_axis(1, 3), boxes, images}, {x->dtype(), shape}), 3, 1);
}

Value pool_regions(NodeContext& n) {
  const Formula boxes = n(n.conform(n[1], {n.input(1, 2)->dim(0), 5},
                                    "a region must have an image and 4 coordinates"))
                            .wide();
  n.get<Extents>("pooled_shape");
  const Extents bins = per_axis(n, "pooled_shape", 2, 1);
  const auto corner = [&](int number) {
    const Formula scaled = boxes.at(1, number).placed(0, 5) * n.real("spatial_scale", 1);
    return scaled.map(Sign) * (scaled.map(Abs) + 0.5).map(Floor);
  };
  Formula x = n(n.take(n.input(0, 4), 0, boxes.at(1, 0).as(DType::I64),
                       "a region must name an image of the batch"));
  for (const int axis : {3, 2}) {
    Shape shape = x->shape();
    shape.insert(shape.begin() + axis, bins[axis - 2]);
    const Formula start = corner(4 - axis),
                  size = (corner(6 - axis) - start + 1).max(1) / shape[axis];
    const Formula bin = n.along(shape, axis).as(size->dtype()),
                  place = n.along(shape, axis + 1).as(size->dtype()) - start;
    const Formula is_inside =
        (place >= (bin * size).map(Floor)) & (place < ((bin + 1) * size).map(Ceil));
    x = is_inside.choose(x.unsqueeze({axis}), -HUGE_VAL).fold(Reducer::Max, {axis + 1});
  }
  return x.equals(-HUGE_VAL).choose(0, x);
}

const Registration kRoiAlignOperators([](Domains& to) {
  to.standard.add("RoiAlign", 10, align_regions);
  to.standard.limit("RoiAlign", "`sampling_ratio` is at most 1,024");
  to.standard.add("MaxRoiPool", 1, pool_regions);
});

}  // namespace
}  // namespace kiln
