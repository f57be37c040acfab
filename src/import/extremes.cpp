#include "import/extremes.h"

namespace kiln {
namespace {

using enum ScalarOp;

constexpr int64_t kWord = int64_t{1} << 32;

/// An int64 in the range of an int32, in the order of `x`, which has at most 32 bits.
Formula rank_of(Builder& b, const Formula& x, bool greatest) {
  if (!is_float(x->dtype())) {
    const Formula rank = x.as(DType::I64) - (is_signed(x->dtype()) ? 0 : kWord / 2);
    return greatest ? rank : -1 - rank;
  }
  const Formula bits(b, b.cast(b.bitcast(x.as(DType::F32), DType::U32), DType::I64));
  const Formula magnitude = bits.zip(BitAnd, kWord / 2 - 1),
                is_ahead = greatest ? bits < kWord / 2 : bits >= kWord / 2;
  return x.map(IsNan).choose(kWord / 2 - 1, is_ahead.choose(magnitude, -magnitude));
}

}  // namespace

Formula find_extreme(Builder& b, const Formula& x, int axis, bool greatest, bool prefers_last) {
  b.require(Check::AtMost, 1, x->dim(axis), "the axis must not be empty");
  const Formula position(b, b.line(x->shape(), axis));
  if (size_of(x->dtype()) == 8) {
    Formula is_best = x.equals(x.reduce(greatest ? Reducer::Max : Reducer::Min, {axis}));
    if (is_float(x->dtype())) is_best = is_best | x.map(IsNan);
    return is_best.choose(position, prefers_last ? 0 : x->dim(axis) - 1)
        .reduce(prefers_last ? Reducer::Max : Reducer::Min, {axis});
  }
  // One number holds both the rank and the position, so one pass finds them.
  b.require(Check::AtMost, x->dim(axis), kWord - 1, "the axis is too long");
  const auto turned = [&](const Formula& i) { return prefers_last ? i : (kWord - 1) - i; };
  return turned((rank_of(b, x, greatest) * kWord + turned(position))
                    .reduce(Reducer::Max, {axis})
                    .zip(BitAnd, kWord - 1));
}

}  // namespace kiln
