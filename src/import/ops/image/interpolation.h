#pragma once

#include "ir/formula.h"

/// Linear and cubic interpolation. A tap is one neighbouring element, with its weight.
namespace kiln {

/// An int64 and a float in [0, 1), which add up to a coordinate.
struct Position {
  Formula whole, fraction;

  static Position of(const Formula& coordinate);
};

struct InterpolationTap {
  Formula index, weight;
  /// Where this is false, the tap adds nothing, even if its element is infinite or NaN.
  std::optional<Formula> is_read;

  /// `element` times the weight.
  Formula weigh(const Formula& element) const;
};

using InterpolationTaps = std::vector<InterpolationTap>;

InterpolationTaps linear_taps(const Position& position);
InterpolationTaps cubic_taps(const Position& position, double coefficient);
/// The weight of a cubic's tap at some distance.
Formula cubic_weight(const Formula& distance, double coefficient);

/// The same taps, of which those outside the axis are moved to its edge, or are not read.
InterpolationTaps clamped(InterpolationTaps taps, const Dim& extent);
InterpolationTaps inside_only(InterpolationTaps taps, const Dim& extent);

/// The sum of the weighted elements of `table` at every combination of taps, in widened precision.
/// The taps are for its last axes, and must lie within them; `sources` is as in a gather of the
/// others.
Formula sample(Builder& b, Value table, const Axes& sources,
               const std::vector<InterpolationTaps>& taps, const Shape& shape);

}  // namespace kiln
