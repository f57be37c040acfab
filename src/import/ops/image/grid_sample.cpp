// GridSample and AffineGrid.

#include "import/ops/image/interpolation.h"
#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// Folds a coordinate back into [low, high], as mirrors at both would.
Formula reflected(Formula x, Formula low, Formula high) {
  const Formula span = high - low, folded = (x - low).map(Abs) % (span * 2);
  return (span > 0).choose(low + (folded > span).choose(span * 2 - folded, folded), low);
}

Value sample_grid(NodeContext& n) {
  const Formula x = n.image(), grid = n(n.input(1, x->rank())).wide();
  const int count = x->rank() - 2;
  const std::string mode = n.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  const std::string padding = n.choice("padding_mode", {"zeros", "border", "reflection"});
  const bool aligns = n.flag("align_corners");
  n.require(Check::Equal, grid->dim(0), x->dim(0), "the grid must have the input's batch");
  n.require(Check::Equal, grid->dim(-1), count, "the grid must have a coordinate for each axis");

  const auto taps = mapped(sequence(0, count), [&](int i) {
    const Dim length = x->dim(2 + i);
    const Formula unit = grid.at(count + 1, count - 1 - i).unsqueeze({1}) + 1,
                  last = unit.like(length - 1);
    const auto mirror = [&](Formula at) {
      return aligns ? reflected(at, last.like(0), last)
                    : reflected(at, last.like(-0.5), last + 0.5);
    };
    Formula at = aligns ? unit / 2 * last : (unit * length - 1) / 2;
    if (padding == "reflection" && !mode.ends_with("cubic")) at = mirror(at);
    if (padding != "zeros" && !mode.ends_with("cubic")) at = at.clamp(0, last);
    InterpolationTaps own = mode == "nearest"
                                ? InterpolationTaps{{Position::of(at.map(Round)).whole, at.like(1)}}
                            : mode.ends_with("cubic") ? cubic_taps(Position::of(at), -0.75)
                                                      : linear_taps(Position::of(at));
    for (InterpolationTap& tap : own) {
      if (padding == "reflection" && mode.ends_with("cubic"))
        tap.index = mirror(tap.index.as(at->dtype())).as(DType::I64);
    }
    return padding == "zeros" ? inside_only(own, length) : clamped(own, length);
  });
  const Shape shape = joined({x->dim(0), x->dim(1)}, sublist(grid->shape(), 1, count + 1));
  return sample(n, is_float(x->dtype()) ? x : x.as(DType::F64), {0, 1}, taps, shape).as(x->dtype());
}

Value affine_grid(NodeContext& n) {
  const Shape size = n.shape(1);
  if (size.size() != 4 && size.size() != 5)
    reject("the size must have 4 or 5 values, found {}", size.size());
  const int count = static_cast<int>(size.size()) - 2;
  const Formula theta =
      n(n.conform(n[0], {size[0], count, count + 1}, "there must be a matrix for each image"))
          .wide();
  const Shape shape = joined(joined({size[0]}, sublist(size, 2, size.size())), {count});
  const auto column = [&](int number) {
    return theta.at(2, number).unsqueeze(sequence(1, count + 1));
  };
  Formula grid = column(count);
  for (int axis = 1; axis <= count; ++axis) {
    const Formula twice = n.along(shape, axis).as(theta->dtype()) * 2;
    const Formula unit = (n.flag("align_corners") ? twice / maximum(shape[axis] - 1, 1)
                                                  : (twice + 1) / shape[axis]) -
                         1;
    grid = grid + unit * column(count - axis);
  }
  return grid.broadcast(shape).as(n[0]->dtype());
}

const Registration kGridSampleOperators([](Domains& to) {
  to.standard.add("GridSample", 16, sample_grid);
  to.standard.add("AffineGrid", 20, affine_grid);
});

}  // namespace
}  // namespace kiln
