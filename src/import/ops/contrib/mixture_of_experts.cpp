// com.microsoft's MoE and QMoE: a mixture of experts, of which each token takes the best k. The
// routing is part of the graph, and each projection is one grouped matmul.

#include <cmath>

#include "import/ops/contrib/quantised_experts.h"
#include "import/ops/nn/activations.h"
#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

class MixtureOfExperts {
 public:
  MixtureOfExperts(NodeContext& n, bool is_quantised)
      : n_(n), is_quantised_(is_quantised), logits_(n(n.input(1, 2)).wide()), chosen_(choose()) {}

  Value run() const {
    const Dim hidden = n_.fixed(n_[0]->dim(to_axis(-1, n_[0]->rank())));
    const Dim tokens = product(sublist(n_[0]->shape(), 0, n_[0]->rank() - 1));
    const Formula x = n_[0].reshape({tokens, 1, hidden});
    // The shares come first, so that their kernel also stores the choices for the projections.
    const Formula weights = shares().unsqueeze({2});
    const Formula results = project(2, activated(x).as(x->dtype()));
    n_.require(Check::Equal, results->dim(2), hidden, "the experts must keep the hidden size");
    return weighted_sum(results, weights).reshape(n_[0]->shape()).as(x->dtype());
  }

 private:
  static constexpr int kRouterWeights = 14;

  /// Over the chosen experts. A few terms are pointwise work, which joins the norm that follows.
  static Formula weighted_sum(const Formula& results, const Formula& weights) {
    constexpr int64_t kFewExperts = 12;
    if (!is_fixed(results->dim(1), kFewExperts)) return (results * weights).sum({1});
    Formula sum = results.at(1, 0) * weights.at(1, 0);
    for (int64_t i = 1; i < results->dim(1).offset(); ++i)
      sum = sum + results.at(1, i) * weights.at(1, i);
    return sum;
  }

  Formula choose() const {
    const int64_t k = n_.positive("k", 1);
    n_.require(Check::AtMost, k, logits_->dim(1), "'k' must not exceed the experts");
    return n_(n_.argsort(n_[1], 1, true)).slice(1, 0, k);
  }

  Formula of_chosen(Value by_expert) const {
    return n_(n_.gather(by_expert, {0, op::Gather::kIndexed}, {chosen_}, chosen_->shape()));
  }

  /// What each chosen expert's result is multiplied by.
  Formula shares() const {
    const bool normalises = n_.flag("normalize_routing_weights");
    if (n_.flag("use_sparse_mixer")) return sparse_mixer_shares();
    if (is_quantised_ && n_.has_input(kRouterWeights)) {
      const Formula given = of_chosen(n_.conform(n_[kRouterWeights], logits_->shape(),
                                                 "there must be a weight for each logit"))
                                .wide();
      const Formula total = given.reduce(Reducer::Sum, {1});
      return normalises ? total.equals(0).choose(0, given / total) : given;
    }
    return normalises ? n_(n_.softmax(of_chosen(logits_), {1}))
                      : of_chosen(n_.softmax(logits_, {1}));
  }

  /// SparseMixer, as Phi-3.5-MoE has it. Each of two experts gets its share of a softmax over those
  /// that are not yet chosen and whose logits are close to its own.
  Formula sparse_mixer_shares() const {
    constexpr double kJitter = 0.01;
    n_.require(Check::Equal, chosen_->dim(1), 2, "the sparse mixer must choose two experts");
    const Formula own = of_chosen(logits_).unsqueeze({2}), all = logits_.unsqueeze({1});
    const Shape shape = {logits_->dim(0), 2, logits_->dim(1)};
    const Formula is_far = (own - all) / all.map(Abs).max(own) > 2 * kJitter;
    const Formula is_taken = n_.along(shape, 1).equals(1) &
                             n_.along(shape, 2).equals(chosen_.slice(1, 0, 1).unsqueeze({2}));
    return 1 / (is_far | is_taken).choose(0, (all - own).map(Exp)).sum({2});
  }

  int weights_input(int number) const { return is_quantised_ ? 3 * number - 1 : 2 * number; }

  /// Widened. The three projections are numbered from 1, as the operator's inputs are.
  Formula project(int number, const Formula& rows) const {
    const GroupedWeights weights =
        is_quantised_ ? quantised_experts(n_, number, n_.fixed(rows->dim(2)))
                      : GroupedWeights::of_floats(n_, n_.input(weights_input(number), 3));
    n_.require(Check::Equal, logits_->dim(1), weights.groups,
               "there must be a logit for each expert");
    const int bias = weights_input(number) + (is_quantised_ ? 2 : 1);
    return weights.multiply(n_, rows, chosen_, n_.optional_input(bias)).wide();
  }

  /// The gate and the linear half of a gated activation.
  std::pair<Formula, Formula> halves(const Formula& x, const Formula& first, int64_t fusion) const {
    if (fusion == 0 && n_.has_input(weights_input(3))) return {first, project(3, x)};
    const Dim half = n_.divide_evenly(first->dim(2), 2, "a fused projection must have two halves");
    if (fusion == 2) return {first.slice(2, 0, half), first.slice(2, half, half)};
    // Files from before 'swiglu_fusion' interleave them too.
    return {n_(n_.slice(first, 2, 0, half, 2)), n_(n_.slice(first, 2, 1, half, 2))};
  }

  Formula activated(const Formula& x) const {
    const std::string name = n_.choice(
        "activation_type", {"relu", "gelu", "silu", "identity", "relu2", "swiglu", "geglu"});
    const ClampedSwiglu swiglu{n_.real("activation_alpha", 1), n_.real("activation_beta", 0),
                               n_.find<float>("swiglu_limit")};
    const bool limits_afterwards = n_.flag("swiglu_limit_after_activation");
    const int64_t fusion = n_.integer("swiglu_fusion", 0);
    if (fusion < 0 || fusion > 2) reject("'swiglu_fusion' must be 0, 1 or 2, found {}", fusion);
    Formula y = project(1, x);
    if (name == "swiglu" || name == "geglu") {
      const auto [gate, up] = halves(x, y, fusion);
      if (name == "geglu") return gate.map(GeluTanh) * up;
      return limits_afterwards ? swiglu.limiting_afterwards(gate, up) : swiglu(gate, up);
    }
    if (name == "gelu") y = y.map(GeluTanh);
    if (name == "silu") y = y * y.map(Sigmoid);
    if (name == "relu" || name == "relu2") y = y.max(0);
    if (name == "relu2") y = y * y;
    return n_.has_input(weights_input(3)) ? y * project(3, x) : y;
  }

  NodeContext& n_;
  bool is_quantised_;
  Formula logits_;
  Formula chosen_;  ///< The experts of each token, [tokens, k], the best first.
};

const Registration kMixtureOfExpertsOperators([](Domains& to) {
  to.microsoft.add("MoE", 1, [](NodeContext& n) { return MixtureOfExperts(n, false).run(); });
  to.microsoft.add("QMoE", 1, [](NodeContext& n) { return MixtureOfExperts(n, true).run(); });
  to.microsoft.limit("QMoE",
                     "Integer weights stay packed, FP4 ones take 8 bits each, and FP8 ones are "
                     "dequantised at load. `wfp4afp8` is refused");
});

}  // namespace
}  // namespace kiln
