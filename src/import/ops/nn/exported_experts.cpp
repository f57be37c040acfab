// The operators that import/expert_patterns.h makes of a model's mixtures of experts.

#include "import/expert_patterns.h"
#include "import/ops/nn/grouped_matmul.h"
#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

Value all_choices(NodeContext& n) {
  const Shape shape = n.input(0, 2)->shape();
  const auto row = [&](int axis) { return n.reshape(n.iota(shape, axis), {1, product(shape)}); };
  return n.concat({row(1), row(0)}, 0);
}

/// From the third input on, which are matrices [K, N].
GroupedWeights stacked_weights(NodeContext& n) {
  const Values matrices = mapped(sequence(2, static_cast<int>(n.node().inputs.size())),
                                 [&](int index) { return n.unsqueeze(n.input(index, 2), {0}); });
  if (matrices.empty()) reject("there must be an expert");
  return GroupedWeights::of_floats(n, n.transpose(n.concat(matrices, 0)));
}

/// The first input, which has a row for each of the `chosen`, times their weights.
Value times_chosen(NodeContext& n, const GroupedWeights& weights, Value chosen) {
  const int last = to_axis(-1, n[0]->rank());
  return weights
      .multiply(n, n.reshape(n[0], joined(chosen->shape(), {n[0]->dim(last)})),
                n.bounded(chosen, weights.groups - 1, "each row must have an expert"), nullptr)
      .reshape(joined(sublist(n[0]->shape(), 0, last), {weights.columns}));
}

Value matmul_by_ends(NodeContext& n) {
  const GroupedWeights weights = stacked_weights(n);
  const Formula ends = n(n.input(1, 1)).as(DType::I64);
  n.require(Check::AtMost, weights.groups, ends->dim(0), "each expert must have an end");
  const Shape rows = sublist(n[0]->shape(), 0, to_axis(-1, n[0]->rank()));
  if (rows.empty()) reject("the rows must have an axis");
  const Formula expert = (ends.slice(0, 0, weights.groups) <= n.along({rows[0], 1}, 0))
                             .as(DType::I64)
                             .reduce(Reducer::Sum, {1});
  return times_chosen(n, weights, expert.broadcast({rows[0], product(collapsed(rows, {0}))}));
}

/// Rebuilds values [E, M..., X], which have a row for every expert and token, as [M, S, X] for the
/// chosen experts alone.
class ChosenRows {
 public:
  ChosenRows(NodeContext& n, Value chosen, Dim experts)
      : n_(n), chosen_(chosen), experts_(std::move(experts)) {}

  Value of(Value x, int depth = 0) {
    const auto found = known_.find(x);
    return found != known_.end() ? found->second : known_[x] = rebuild(x, depth);
  }

 private:
  bool has_all_rows(Value x) const {
    return x->rank() >= 3 && n_.resolve(x->dim(0)) == experts_ &&
           n_.resolve(middle_of(x)) == n_.resolve(chosen_->dim(0));
  }
  static Dim middle_of(Value x) { return product(sublist(x->shape(), 1, x->rank() - 1)); }

  static bool slices_only_rows(Value x) {
    const auto* slice = x->as<op::Slice>();
    const int last = x->rank() - 1;
    return slice && collapsed(x->shape(), {last}) == collapsed(x->inputs[0]->shape(), {last}) &&
           sublist(slice->starts, 0, last) == Shape(last, 0) &&
           sublist(slice->steps, 0, last) == Shape(last, 1);
  }

  Value rebuild(Value x, int depth) {
    constexpr int kDeepest = 64;
    if (has_all_rows(beneath_reshapes(x))) x = beneath_reshapes(x);
    const Type type{x->dtype(), joined(chosen_->shape(), {x->dim(-1)})};
    const auto operand = [&](Value input) { return of(input, depth + 1); };
    if (depth == kDeepest) return looked_up(x, type.shape);
    if (x->is<op::Elementwise>()) return n_.add(x->op, mapped(x->inputs, operand), type);
    if (slices_only_rows(x)) {
      const op::Slice& slice = *x->as<op::Slice>();
      return n_.add(op::Slice{{0, 0, slice.starts.back()}, {1, 1, slice.steps.back()}},
                    {operand(x->inputs[0])}, type);
    }
    const Value weights = x->is<op::MatMul>() ? x->inputs[1] : nullptr;
    if (weights && weights->rank() == 3 && weights->dtype() == x->dtype() && is_float(x->dtype()) &&
        static_extents(weights->shape())) {
      return GroupedWeights::of_floats(n_, n_.transpose(weights))
          .multiply(n_, operand(x->inputs[0]), chosen_, nullptr);
    }
    return looked_up(x, type.shape);
  }

  /// What is the same for all experts, or for all tokens, is not spread out first.
  Value looked_up(Value x, const Shape& shape) const {
    const Value source = x->is<op::Broadcast>() ? x->inputs[0] : x;
    if (source->dim(0) == 1 && (middle_of(source) == middle_of(x) || middle_of(source) == 1))
      return n_.broadcast(n_.reshape(source, {middle_of(source), 1, source->dim(-1)}), shape);
    if (middle_of(source) == 1 && source->dim(0) == x->dim(0))
      return n_.broadcast(n_.take(n_.reshape(source, {experts_, source->dim(-1)}), 0, chosen_),
                          shape);
    return n_.gather(n_.reshape(x, {experts_, shape[0], shape[2]}), {op::Gather::kIndexed, 0, 2},
                     {n_.unsqueeze(chosen_, {2})}, shape);
  }

  NodeContext& n_;
  Value chosen_;
  Dim experts_;
  std::map<Value, Value> known_;
};

Value sum_of_chosen(NodeContext& n) {
  const Formula results = n[0], all_shares = n[1], chosen = n[2], shares = n[3];
  const Shape by_token = n.input(4, 2)->shape();
  const int last = results->rank() - 1;
  const bool has_usual_shapes = last >= 2 && results->dim(0) == by_token[1] &&
                                chosen->shape() == shares->shape() && chosen->rank() == 2 &&
                                chosen->dim(0) == by_token[0] &&
                                all_shares->shape() == collapsed(results->shape(), {last});
  if (!has_usual_shapes) return (results * all_shares).sum({0});
  const Value checked = n.bounded(chosen, by_token[1] - 1, "each row must have an expert");
  return (n(ChosenRows(n, checked, by_token[1]).of(results)) * shares.unsqueeze({2}))
      .sum({1})
      .reshape(sublist(results->shape(), 1, last + 1));
}

const Registration kExportedExpertsOperators([](Domains& to) {
  to.experts.add(kAllChoices, 1, all_choices);
  to.experts.add(kMatMulByChoice, 1,
                 [](NodeContext& n) { return times_chosen(n, stacked_weights(n), n.input(1, 2)); });
  to.experts.add(kMatMulByEnds, 1, matmul_by_ends);
  to.experts.add(kSumOfChosen, 1, sum_of_chosen);
});

}  // namespace
}  // namespace kiln
