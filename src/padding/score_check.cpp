#include "padding/score_check.h"

#include "ir/stored_copy.h"
#include "support/algorithm.h"

namespace kiln::padding {
namespace {

Value largest_element(Builder& b, Value x) {
  return b.reshape(b.reduce(x, Reducer::Max, sequence(0, x->rank())), {});
}

}  // namespace

void ScoreCheck::add(const KeyMask& mask, Value q, Value k) {
  if (mask.is_certain()) return;
  raise(query_peaks_, q, mask.attention()->as<op::Attention>()->scale);
  raise(key_peaks_, k, 1);
  find_or_append(biases_, mapped(mask.biases(), [&](Value bias) { return b_[bias]; }));
  largest_score_ = std::min(largest_score_, mask.largest_score());
}

// Each layer stores its peaks. Fusion would otherwise keep every layer's Q and K until the end.
void ScoreCheck::raise(Values& peaks, Value rows, double scale) const {
  const Value wide = b_.cast(rows, DType::F32);
  const Value squares =
      b_.reduce(b_.apply(ScalarOp::Mul, {wide, wide}), Reducer::Sum, {rows->rank() - 1});
  const Value own = b_.apply(ScalarOp::Mul, {squares, scale * scale});
  const auto earlier = std::ranges::find(peaks, own->shape(), &Node::shape);
  if (earlier == peaks.end()) {
    peaks.push_back(stored_copy(b_, own));
  } else {
    *earlier = stored_copy(b_, b_.apply(ScalarOp::Max, {*earlier, own}));
  }
}

Value ScoreCheck::largest_of(const Values& peaks, const Region& region) const {
  Value largest = b_.scalar(DType::F32, 0);
  for (Value x : peaks) {
    if (x->dim(0) == sequences_.tokens) {
      const Shape shape = {region.batch, region.length, x->dim(1), 1};
      x = sequences_.unpack(x, shape, token_axes_of(shape, 1));
    }
    largest = b_.apply(ScalarOp::Max, {largest, largest_element(b_, x)});
  }
  return b_.apply(ScalarOp::Sqrt, {largest});
}

Value ScoreCheck::finish(const Region& region) const {
  using enum ScalarOp;
  if (query_peaks_.empty()) return nullptr;
  const Value product =
      b_.apply(Mul, {largest_of(query_peaks_, region), largest_of(key_peaks_, region)});
  Value bound = product;
  for (const Values& biases : biases_) {
    Value own = product;
    for (const Value bias : biases)
      own = b_.apply(Add, {own, largest_element(b_, b_.apply(Abs, {b_.cast(bias, DType::F32)}))});
    bound = b_.apply(Max, {bound, own});
  }
  return b_.apply(LessEqual, {bound, largest_score_});
}

}  // namespace kiln::padding
