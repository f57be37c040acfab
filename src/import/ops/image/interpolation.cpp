#include "import/ops/image/interpolation.h"

#include "support/algorithm.h"

namespace kiln {

using enum ScalarOp;

Position Position::of(const Formula& coordinate) {
  const Formula whole = coordinate.map(Floor);
  // No axis is this long, and the taps' own offsets cannot overflow from here.
  return {whole.clamp(-0x1p48, 0x1p48).as(DType::I64), coordinate - whole};
}

Formula InterpolationTap::weigh(const Formula& element) const {
  const Formula term = element * weight.as(element->dtype());
  return is_read ? is_read->choose(term, 0) : term;
}

InterpolationTaps linear_taps(const Position& position) {
  return {{position.whole, 1 - position.fraction}, {position.whole + 1, position.fraction}};
}

Formula cubic_weight(const Formula& distance, double a) {
  const Formula x = distance.map(Abs);
  return (x <= 1).choose((x * (a + 2) - (a + 3)) * x * x + 1,
                         (x < 2).choose((((x - 5) * x + 8) * x - 4) * a, 0));
}

InterpolationTaps cubic_taps(const Position& position, double coefficient) {
  return mapped(sequence(-1, 3), [&](int offset) {
    return InterpolationTap{position.whole + offset,
                            cubic_weight(position.fraction - offset, coefficient)};
  });
}

InterpolationTaps clamped(InterpolationTaps taps, const Dim& extent) {
  for (InterpolationTap& tap : taps) tap.index = tap.index.clamp(0, extent - 1);
  return taps;
}

InterpolationTaps inside_only(InterpolationTaps taps, const Dim& extent) {
  for (InterpolationTap& tap : taps) tap.is_read = (tap.index >= 0) & (tap.index < extent);
  return clamped(taps, extent);
}

Formula sample(Builder& b, Value table, const Axes& sources,
               const std::vector<InterpolationTaps>& taps, const Shape& shape) {
  const Axes all_sources = joined(sources, Axes(taps.size(), op::Gather::kIndexed));
  // Takes the index of a tap for each axis so far, and goes through those of the next axis.
  const std::function<Formula(const Values&)> sum_from = [&](const Values& chosen) {
    if (chosen.size() == taps.size())
      return Formula(b, b.in_range(b.gather(table, all_sources, chosen, shape))).wide();
    const InterpolationTaps& own = taps[chosen.size()];
    const auto term = [&](const InterpolationTap& tap) {
      return tap.weigh(sum_from(joined(chosen, {tap.index})));
    };
    Formula result = term(own[0]);
    for (size_t i = 1; i < own.size(); ++i) result = result + term(own[i]);
    return result;
  };
  return sum_from({});
}

}  // namespace kiln
