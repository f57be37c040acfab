// Resize and Upsample. Images are resized an axis at a time. Coordinates are exact fractions where
// they can be, as a rounding error would move a nearest neighbour by a whole pixel.

#include <cmath>
#include <utility>

#include "import/bound_elements.h"
#include "import/ops/image/interpolation.h"
#include "import/registry.h"
#include "ir/evaluate.h"
#include "support/algorithm.h"
#include "support/text.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// The scale of an axis is `more / less`.
struct Scaling {
  int axis;
  Dim size, more, less;
};

/// The simplest fraction that a float stands for: 0.7F is seven tenths, and not a little under.
std::pair<int64_t, int64_t> as_fraction(double scale) {
  if (!(scale >= 1e-6 && scale <= 1e6)) reject("a scale must be positive, found {}", scale);
  std::pair<int64_t, int64_t> last(1, 0), before(0, 1);
  for (double rest = scale;; rest = 1 / (rest - std::floor(rest))) {
    const auto term = static_cast<int64_t>(rest);
    before =
        std::exchange(last, {term * last.first + before.first, term * last.second + before.second});
    if (static_cast<float>(static_cast<double>(last.first) / static_cast<double>(last.second)) ==
        static_cast<float>(scale))
      return last;
  }
}

std::vector<Scaling> by_scales(NodeContext& n, const Axes& axes,
                               const std::vector<double>& scales) {
  if (scales.size() != axes.size())
    reject("expected {} scales, found {}", axes.size(), bracketed(scales));
  return mapped(sequence(0, static_cast<int>(axes.size())), [&](int i) {
    const auto [more, less] = as_fraction(scales[i]);
    return Scaling{axes[i], floor_div(n[0]->dim(axes[i]) * more, less), more, less};
  });
}

std::vector<Scaling> by_sizes(NodeContext& n, const Axes& axes, const Shape& sizes,
                              const std::string& policy) {
  if (sizes.size() != axes.size())
    reject("expected {} sizes, found {}", axes.size(), bracketed(sizes));
  auto scalings = mapped(sequence(0, static_cast<int>(axes.size())), [&](int i) {
    return Scaling{axes[i], sizes[i], sizes[i], n[0]->dim(axes[i])};
  });
  if (policy == "stretch" || axes.empty()) return scalings;
  Scaling common = scalings[0];
  for (const Scaling& x : scalings) {
    const Dim own = x.more * common.less, other = common.more * x.less;
    const Dim wins = policy == "not_larger" ? indicate_less(own, other) : indicate_less(other, own);
    common.more = condensed(maximum(common.more + wins * (x.more - common.more), 0));
    common.less = condensed(maximum(common.less + wins * (x.less - common.less), 0));
  }
  for (Scaling& x : scalings)
    x = {x.axis, floor_div(2 * x.less * common.more + common.less, 2 * common.less), common.more,
         common.less};
  return scalings;
}

/// On a pixel's very centre its neighbours weigh nothing, and would give NaN if they were infinite.
/// There, all taps read that pixel, in equal shares. This costs nothing for each element.
InterpolationTaps without_zero_weights(InterpolationTaps taps, const Position& at) {
  const Formula is_on_pixel = at.fraction.equals(0);
  for (InterpolationTap& tap : taps) {
    tap.index = is_on_pixel.choose(at.whole, tap.index);
    tap.weight = is_on_pixel.choose(1.0 / static_cast<double>(taps.size()), tap.weight);
  }
  return taps;
}

struct Resizer {
  NodeContext& n;
  std::string mode, transform, rounding;
  double coefficient = 0;
  bool excludes_outside = false, antialiases = false;
  DType real = n[0]->dtype() == DType::F64 ? DType::F64 : DType::F32;

  Position position_of(const Scaling& scaling, const Dim& length) const {
    const auto& [axis, size, more, less] = scaling;
    const Formula i = n.along({size}, 0), centre = (i * 2 + 1) * less;
    Formula above = centre - more;
    Dim below = 2 * more;
    if (transform == "asymmetric") {
      above = i * less;
      below = more;
    }
    if (transform == "align_corners") {
      above = i * (length - 1);
      below = maximum(size - 1, 1);
    }
    if (transform == "half_pixel_symmetric") above = above + (length * more - size * less);
    if (transform == "pytorch_half_pixel") above = above * indicate_less(1, size);
    if (transform == "tf_half_pixel_for_nn") above = centre;
    // It is never as much as one below zero, and division rounds toward zero.
    const Formula whole = (above + below) / below - 1;
    return {whole, (above - whole * below).as(real) / below};
  }

  Formula nearest(const Position& at, const Scaling& scaling) const {
    if (rounding == "floor" ||
        (rounding == "simple" && is_nonnegative(scaling.more - scaling.less)))
      return at.whole;
    const Formula goes_up = rounding == "round_prefer_floor"  ? at.fraction > 0.5
                            : rounding == "round_prefer_ceil" ? at.fraction >= 0.5
                                                              : at.fraction > 0;
    return at.whole + goes_up.as(DType::I64);
  }

  /// A filter that is as much wider as the image shrinks has its taps on an axis of their own.
  InterpolationTap wide_taps(const Position& at, const Scaling& scaling) const {
    const Dim more = minimum(scaling.more, scaling.less),
              reach = ceil_div((mode == "cubic" ? 2 : 1) * scaling.less, maximum(more, 1));
    const Formula offset = n.along({1, 2 * reach}, 1) - (reach - 1);
    const Formula distance =
        (offset.as(real) - at.fraction.unsqueeze({1})) * (at.fraction.like(more) / scaling.less);
    return {at.whole.unsqueeze({1}) + offset,
            mode == "cubic" ? cubic_weight(distance, coefficient) : (1 - distance.map(Abs)).max(0)};
  }

  Formula take(Formula x, int axis, Formula clamped_indices) const {
    return n(n.in_range(n.take(x, axis, clamped_indices)));
  }

  Formula resize(Formula x, const Scaling& scaling, const Position& at) const {
    const int axis = scaling.axis, rank = x->rank();
    const Dim length = x->dim(axis);
    if (mode == "nearest") return take(x, axis, nearest(at, scaling).clamp(0, length - 1));
    const auto bounded = [&](const InterpolationTaps& given) {
      if (!excludes_outside) return clamped(given, length);
      return mapped(inside_only(given, length), [](const InterpolationTap& tap) {
        return InterpolationTap{tap.index, tap.is_read->choose(tap.weight, 0)};
      });
    };
    if (antialiases) {
      const InterpolationTap tap = bounded({wide_taps(at, scaling)})[0];
      const Formula weight =
          (tap.weight / tap.weight.reduce(Reducer::Sum, {1})).placed(axis, rank + 1);
      return weight.equals(0).choose(0, take(x, axis, tap.index) * weight).sum({axis + 1});
    }
    const InterpolationTaps taps = bounded(
        without_zero_weights(mode == "cubic" ? cubic_taps(at, coefficient) : linear_taps(at), at));
    const auto term = [&](const InterpolationTap& tap) {
      return take(x, axis, tap.index) * tap.weight.placed(axis, rank);
    };
    Formula sum = term(taps[0]), total = taps[0].weight;
    for (size_t i = 1; i < taps.size(); ++i) {
      sum = sum + term(taps[i]);
      total = total + taps[i].weight;
    }
    return excludes_outside ? sum / total.placed(axis, rank) : sum;
  }

  /// Sizes that are inputs leave most axes as they are, the batch above all. There the neighbours
  /// weigh nothing, but an infinite one would still spoil the sum.
  Formula unless_unchanged(Formula x, const Scaling& scaling, Formula resized) const {
    if (!is_bound_by_value(scaling.size)) return resized;
    if (mode == "nearest" && transform != "tf_half_pixel_for_nn") return resized;
    const Dim length = x->dim(scaling.axis);
    const Formula is_unchanged = n(n.size(scaling.more)).equals(scaling.less);
    return is_unchanged.choose(take(x, scaling.axis, n.along({scaling.size}, 0).min(length - 1)),
                               resized);
  }

  Value run(const std::vector<Scaling>& scalings, double extrapolation = 0) const {
    Formula x = mode == "nearest" ? n[0] : n[0].as(real);
    std::optional<Formula> is_inside;
    const int count = static_cast<int>(scalings.size());
    for (int i = 0; i < count; ++i) {
      const Scaling& scaling = scalings[i];
      const Dim length = x->dim(scaling.axis);
      if (transform != "tf_crop_and_resize") {
        if (scaling.size != length || scaling.more != scaling.less)
          x = unless_unchanged(x, scaling, resize(x, scaling, position_of(scaling, length)));
        continue;
      }
      const Formula box =
          n(n.conform(n[1], {2 * count}, "the region must have a start and an end for each axis"))
              .as(real);
      const Formula first = box.at(0, i) * (length - 1),
                    span = (box.at(0, count + i) - box.at(0, i)) * (length - 1);
      const Formula step = n.along({scaling.size}, 0).as(real);
      const Formula at = first + (step.like(scaling.size) > 1)
                                     .choose(step * span / (scaling.size - 1),
                                             (span / 2).broadcast({scaling.size}));
      const Formula fits = ((at >= 0) & (at <= length - 1)).placed(scaling.axis, x->rank());
      is_inside = is_inside ? *is_inside & fits : fits;
      x = resize(x, scaling, Position::of(at));
    }
    if (is_inside) x = is_inside->choose(x, extrapolation);
    return (is_float(n[0]->dtype()) || mode == "nearest" ? x : saturated(x.map(Round)))
        .as(n[0]->dtype());
  }

  /// A cubic overshoots.
  Formula saturated(Formula x) const {
    const auto bound = [&](bool highest) {
      return extreme_of(n[0]->dtype(), highest).values<double>()[0];
    };
    return x.clamp(bound(false), bound(true));
  }
};

Value resize(NodeContext& n) {
  const Resizer resizer{
      n,
      n.choice("mode", {"nearest", "linear", "cubic"}),
      n.choice("coordinate_transformation_mode",
               {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"}),
      n.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}),
      n.real("cubic_coeff_a", -0.75F),
      n.flag("exclude_outside"),
      n.flag("antialias")};
  const auto stated = n.find<Extents>("axes");
  const Axes axes = stated ? to_axes(*stated, n[0]->rank()) : sequence(0, n[0]->rank());
  const std::string policy =
      n.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  n.optional_input(1);
  const auto is_given = [&](int index) {
    return n.has_input(index) && n.fixed(n[index]->type.count()) > 0;
  };
  const bool has_scales = is_given(2);
  if (has_scales == is_given(3)) reject("exactly one of the scales and the sizes must be given");
  return resizer.run(
      has_scales ? by_scales(n, axes, n.numbers(2)) : by_sizes(n, axes, n.new_sizes(3), policy),
      n.real("extrapolation_value", 0));
}

/// Upsample, and the first Resize.
Value upsample(NodeContext& n) {
  const std::string mode = n.choice("mode", {"nearest", "linear", "bilinear"});
  std::vector<double> scales;
  if (n.has_input(1)) {
    scales = n.numbers(1);
  } else if (n.opset() < 7) {
    scales = {1, 1, n.get<float>("height_scale"), n.get<float>("width_scale")};
  } else {
    scales = mapped(n.get<std::vector<float>>("scales"), [](double scale) { return scale; });
  }
  return Resizer{n, mode, "asymmetric", "simple"}.run(
      by_scales(n, sequence(0, n[0]->rank()), scales));
}

const Registration kResizeOperators([](Domains& to) {
  to.standard.add("Upsample", 1, upsample);
  to.standard.add("Resize", 10, upsample);
  to.standard.add("Resize", 11, resize);
  to.standard.limit(
      "Resize", "`align_corners` spans the whole output length, as in PyTorch and ONNX Runtime");
});

}  // namespace
}  // namespace kiln
