#include "passes/storage.h"

#include <array>
#include <cmath>

#include "passes/match.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

bool adds_up(Value node) {
  const auto* pool = node->as<op::Pool>();
  return pool ? pool->reducer == Reducer::Sum : node->is<op::Reduce, op::Scan, op::Fft>();
}

bool is_reciprocal(Value node) {
  return node->applies(ScalarOp::Div) && splat_value(node->inputs[0]);
}

/// Whether a modest operand can give a result that is huge or tiny.
bool spreads_widely(Value node) {
  const bool is_square = node->applies(ScalarOp::Mul) && node->inputs[0] == node->inputs[1];
  return adds_up(node) || is_square || is_reciprocal(node) || node->applies(ScalarOp::Pow) ||
         node->applies(ScalarOp::Exp);
}

bool has_small_result(Value node) {
  using enum ScalarOp;
  return node->is<op::Softmax, op::Norm>() ||
         std::ranges::any_of(std::array{Tanh, Sigmoid, Erf, Log, Log1p},
                             [&](ScalarOp function) { return node->applies(function); });
}

/// For each node, whether it scales or shifts a value that is about to be quantised.
std::vector<bool> find_quantisers(const Graph& graph) {
  using enum ScalarOp;
  std::vector<bool> is_step(graph.size());
  for (const Value node : graph.nodes()) {
    const bool converts = node->applies(Saturate) || node->applies(Cast);
    if (!converts || !(is_quantised_type(node->dtype()) || is_tiny(node->dtype()))) continue;
    Value x = node->inputs[0];
    for (const ScalarOp step : {Min, Max, Add, Round, Div, Mul}) {
      if (!x->applies(step)) continue;
      is_step[x->id] = true;
      x = x->inputs[0];
    }
  }
  return is_step;
}

class StoragePolicy {
 public:
  StoragePolicy(const Graph& graph, DType narrow, const NodeNames& wide_nodes)
      : graph_(graph),
        narrow_(narrow),
        wide_nodes_(wide_nodes),
        is_static_(find_static_nodes(graph)),
        is_quantiser_(find_quantisers(graph)),
        is_kept_wide_(graph.size()),
        needs_(graph.size()),
        storage_(graph.size()) {}

  std::vector<Storage> run() && {
    for (const Value node : graph_.nodes()) {
      if (node->dtype() == DType::F32) decide(node);
    }
    return std::move(storage_);
  }

 private:
  /// What a float32 value asks of those that read it.
  enum class Need : uint8_t {
    Nothing,
    Range,    ///< It may be beyond the narrow type, and so may what is made of it.
    Inverse,  ///< The same, but a product with it is a normalised value.
  };

  void decide(Value node) {
    const bool is_kept = is_named(node) || (node->is_view() && is_kept_wide_[node->inputs[0]->id]);
    is_kept_wide_[node->id] = is_kept;
    Storage& storage = storage_[node->id];
    storage.works_narrow = !is_kept && wants_narrow(node);
    storage.is_narrow = storage.works_narrow || (!is_kept && node->is<op::Norm>());
    storage.is_rounded = storage.is_narrow;
    if (!storage.works_narrow) needs_[node->id] = need_of(node);
    storage.needs_range = is_kept || needs_[node->id] != Need::Nothing;
    for (Value operand : storage.works_narrow ? data_of(node) : Values()) {
      for (; operand->is_view(); operand = operand->inputs[0])
        storage_[operand->id].is_rounded = true;
      storage_[operand->id].is_rounded = true;
    }
  }

  bool is_named(Value node) const {
    return std::ranges::any_of(
        node->origins, [&](int origin) { return wide_nodes_.contains((*graph_.origins)[origin]); });
  }

  static Values data_of(Value node) {
    Values data;
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      if (follows_reader(node, i)) data.push_back(node->inputs[i]);
    }
    return data;
  }

  bool wants_narrow(Value node) const {
    constexpr int64_t kLargeTable = 1 << 16;
    const Values data = data_of(node);
    const auto any_data = [&](const auto& test) { return std::ranges::any_of(data, test); };
    if (data.empty() || spreads_widely(node) || node->applies(ScalarOp::Cast) ||
        is_quantiser_[node->id] ||
        any_data([&](Value x) { return is_kept_wide_[x->id] || is_huge_constant(x); }))
      return false;
    const Value first = node->inputs[0];
    // An outer product gains nothing, and is how rotary embeddings get their angles.
    if (node->is<op::MatMul>()) return first->dtype() == DType::F32 && first->dim(-1) != 1;
    if (node->is<op::Conv, op::GroupedMatMul>() || node->attention()) return true;
    // Its state adds up thousands of tokens.
    if (node->is<op::LinearAttention>()) return false;
    if (node->is<op::Gather>() && is_static_[first->id] &&
        first->type.count().offset() >= kLargeTable)
      return true;
    return any_data([&](Value x) { return storage_[x->id].is_narrow; }) &&
           !any_data([&](Value x) { return needs_[x->id] != Need::Nothing; });
  }

  /// For a node that stays float32.
  Need need_of(Value node) const {
    if (node->is<op::Constant>()) {
      const auto tensor = known_tensor(node);
      return tensor && !survives_as(narrow_, *tensor) ? Need::Range : Need::Nothing;
    }
    const auto needs = mapped(data_of(node), [&](Value x) { return needs_[x->id]; });
    const Need inherited = needs.empty() ? Need::Nothing : std::ranges::max(needs);
    if (is_static_[node->id]) return inherited;
    if (is_reciprocal(node) || (node->applies(ScalarOp::Rsqrt) && inherited != Need::Nothing))
      return Need::Inverse;
    const bool normalises = node->applies(ScalarOp::Div)
                                ? needs[1] != Need::Nothing && !is_static_[node->inputs[1]->id]
                                : node->applies(ScalarOp::Mul) && inherited == Need::Inverse;
    if (normalises || has_small_result(node)) return Need::Nothing;
    return spreads_widely(node) ? Need::Range : inherited;
  }

  /// The cast of a small constant is folded while compiling, where no check would see it overflow.
  bool is_huge_constant(Value x) const {
    while (x->is_view()) x = x->inputs[0];
    if (!x->is<op::Constant>() || needs_[x->id] == Need::Nothing) return false;
    return x->type.count() != 1 || std::fabs(splat_value(x).value_or(0)) > 1;
  }

  const Graph& graph_;
  DType narrow_;
  const NodeNames& wide_nodes_;
  std::vector<bool> is_static_, is_quantiser_, is_kept_wide_;
  std::vector<Need> needs_;
  std::vector<Storage> storage_;
};

}  // namespace

std::vector<Storage> choose_storage(const Graph& graph, DType narrow, const NodeNames& wide_nodes) {
  return StoragePolicy(graph, narrow, wide_nodes).run();
}

bool follows_reader(Value reader, size_t operand) {
  const bool is_for_scores = reader->attention() && operand >= 3;
  const bool is_box = reader->is<op::RoiAlign>() && operand == 1;
  return reader->inputs[operand]->dtype() == DType::F32 && !is_for_scores && !is_box;
}

bool survives_as(DType narrow, const Tensor& constant) {
  const std::vector<double> exact = constant.values<double>();
  const std::vector<double> rounded = Tensor::of(narrow, constant.shape(), exact).values<double>();
  return std::ranges::equal(exact, rounded, [&](double a, double b) {
    return std::isinf(a) == std::isinf(b) &&
           (exact.size() > 1 || !(std::fabs(a - b) > std::fabs(a) / 128));
  });
}

}  // namespace kiln
