// The loop that Mixtral made usual, as PyTorch's tracing exporter unrolls it. For each expert e:
//
//     slot, token = nonzero(one_hot(chosen).permute(2, 1, 0)[e])
//     total.index_add_(0, token, f(x[token], weights[e]) * shares[token, slot])
//
// If all steps are alike but for their weights, and treat each row by itself, one step on the
// choices of all experts gives the same total.

#include "import/expert_loop.h"

#include "import/expert_patterns.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using onnx::ModelNode;

/// One expert's turn.
struct LoopStep {
  std::string total_before;
  const ModelNode *scatter, *nonzero, *one_hot;
  int64_t expert;
};

/// `node` adds to the total: by a scatter that adds, or by an Add of a scatter among zeros.
std::optional<LoopStep> step_ending_in(const NodeMatcher& m, const ModelNode& node) {
  const bool is_sum = is_standard(node, "Add") && node.inputs.size() == 2;
  const ModelNode* scatter =
      m.maker(is_sum ? node.inputs[1] : node.outputs[0], "ScatterElements", 3);
  if (!scatter || scatter->integer("axis", 0) != 0) return std::nullopt;
  if (is_sum) {
    const ModelNode* zeros = m.maker(scatter->inputs[0], "ConstantOfShape");
    const ModelNode* shape = zeros ? m.maker(zeros->inputs[0], "Shape") : nullptr;
    if (!shape || shape->inputs[0] != node.inputs[0] || !shape->attributes.empty() ||
        !m.is_zeros(scatter->inputs[0]) || !replaces(*scatter))
      return std::nullopt;
  } else if (!has_attribute(*scatter, "reduction", std::string("add"))) {
    return std::nullopt;
  }
  const ModelNode* nonzero = m.maker(
      m.beneath(scatter->inputs[1], {"Expand", "Unsqueeze", "Squeeze", "Split", "Transpose"}),
      "NonZero");
  const ModelNode* pick =
      nonzero ? m.maker(m.beneath(nonzero->inputs[0], {"Cast"}), "Gather", 2) : nullptr;
  const ModelNode* turn = pick ? m.maker(pick->inputs[0], "Transpose") : nullptr;
  const ModelNode* one_hot = turn ? m.maker(turn->inputs[0], "OneHot", 3) : nullptr;
  const Tensor* expert = one_hot ? m.initializer(pick->inputs[1]) : nullptr;
  if (!expert || expert->rank() != 0 || pick->integer("axis", 0) != 0 ||
      !has_attribute(*turn, "perm", Extents{2, 1, 0}) || one_hot->integer("axis", -1) != -1 ||
      m.integers(one_hot->inputs[2]) != Extents{0, 1} || !m.are_best_of_rows(one_hot->inputs[0]))
    return std::nullopt;
  return LoopStep{node.inputs[0], scatter, nonzero, one_hot, expert->values<int64_t>()[0]};
}

/// All the steps, by expert, if `last` ends that of the last expert.
std::vector<LoopStep> steps_ending_in(const NodeMatcher& m, const ModelNode& last) {
  std::optional<LoopStep> step = step_ending_in(m, last);
  if (!step || step->expert < 0 || step->expert > INT32_MAX ||
      m.integers(step->one_hot->inputs[1]) != Extents{step->expert + 1})
    return {};
  std::vector<LoopStep> steps = {*step};
  while (steps.back().expert > 0) {
    const ModelNode* before = m.maker(steps.back().total_before);
    step = before && before->outputs.size() == 1 ? step_ending_in(m, *before) : std::nullopt;
    if (!step || step->one_hot != steps[0].one_hot || step->expert != steps.back().expert - 1)
      return {};
    steps.push_back(*step);
  }
  std::ranges::reverse(steps);
  return steps;
}

bool have_equal_attributes(const ModelNode& a, const ModelNode& b) {
  const auto are_equal = []<class A, class B>(const A& x, const B& y) {
    if constexpr (std::is_same_v<A, B> && std::equality_comparable<A>) return x == y;
    return false;
  };
  return std::ranges::equal(a.attributes, b.attributes, [&](const auto& x, const auto& y) {
    return x.first == y.first && std::visit(are_equal, x.second, y.second);
  });
}

/// The first step, as the pattern of all.
class StepPattern {
 public:
  StepPattern(const NodeMatcher& m, const LoopStep& first) : m_(m), first_(first) {
    kinds_[first.total_before] = Kind::Total;
    kinds_[first.nonzero->outputs[0]] = Kind::Rows;
    // A graph's nodes lie in one array, in an order in which they can run.
    const ModelNode* maker = m.maker(first.total_before);
    for (const ModelNode* node = maker ? std::min(maker, first.nonzero) : first.nonzero;
         node != first.scatter; ++node) {
      const Kind kind = node == first.nonzero ? Kind::Rows : kind_of_results(*node);
      if (kind == Kind::Rows || kind == Kind::Size) body_.push_back(node);
      for (const std::string& name : node->outputs) kinds_.try_emplace(name, kind);
    }
  }

  /// Also notes the step's weights. Steps must come in order.
  bool matches(const LoopStep& step) {
    twins_ = {{first_.total_before, step.total_before},
              {first_.nonzero->outputs[0], step.nonzero->outputs[0]}};
    return std::ranges::all_of(std::array{1, 2}, [&](int i) {
      return kind_of(first_.scatter->inputs[i]) == Kind::Rows &&
             are_alike(first_.scatter->inputs[i], step.scatter->inputs[i], 0);
    });
  }

  /// The step on all choices, which gives the output of `last`.
  std::vector<ModelNode> for_all_experts(const ModelNode& last) const {
    const std::string& chosen = first_.one_hot->inputs[0];
    std::vector<ModelNode> nodes;
    for (const ModelNode* node : joined(body_, {first_.scatter})) {
      ModelNode copy = *node;
      if (node == first_.nonzero) copy = recognised_node(*node, kAllChoices, {chosen});
      if (const auto own = weights_.find(node); own != weights_.end())
        copy =
            recognised_node(*node, kMatMulByChoice, joined({node->inputs[0], chosen}, own->second));
      for (onnx::Names* names : {&copy.inputs, &copy.outputs}) {
        for (std::string& name : *names) {
          if (kind_of(name) == Kind::Rows || kind_of(name) == Kind::Size)
            name += ", for all experts";
        }
      }
      nodes.push_back(std::move(copy));
    }
    ModelNode& scatter = nodes.back();
    scatter.inputs[0] = first_.total_before;
    scatter.outputs = last.outputs;
    scatter.attributes["reduction"] = std::string("add");
    return nodes;
  }

 private:
  /// How a value depends on the step.
  enum class Kind : uint8_t {
    Plain,  ///< Not at all.
    Total,  ///< It is part of the total so far, and may serve only for its shape.
    Rows,   ///< It has a row for each of the expert's tokens, which depends on no other row.
    Size,   ///< It is the shape of such a value, and may serve only as a shape.
    Mixed,
  };

  Kind kind_of(const std::string& name) const {
    const auto found = kinds_.find(name);
    return found == kinds_.end() || name.empty() ? Kind::Plain : found->second;
  }

  Kind kind_of_results(const ModelNode& node) const {
    using enum Kind;
    const std::vector<Kind> in = mapped(node.reads(), [&](const auto& x) { return kind_of(x); });
    const auto all_are = [&](size_t first, std::initializer_list<Kind> kinds) {
      return std::all_of(in.begin() + first, in.end(), [&](Kind x) { return contains(kinds, x); });
    };
    const auto is_any = [&](std::initializer_list<std::string_view> op_types) {
      return node.domain.empty() && contains(op_types, node.op_type);
    };
    if (all_are(0, {Plain})) return Plain;
    if (is_any({"Shape"})) return in[0] == Total ? Plain : in[0] == Rows ? Size : Mixed;
    if (is_any({"Slice"}) && in[0] == Total && all_are(1, {Plain})) return Total;
    if (is_any({"Concat", "Gather", "Slice", "Unsqueeze"}) && all_are(0, {Plain, Size}))
      return in[0] == Size || is_any({"Concat"}) ? Size : Mixed;
    const bool reshapes =
        is_any({"Reshape", "Expand"}) && in[0] == Rows && all_are(1, {Plain, Size});
    const bool looks_up = is_any({"Gather"}) && in[0] == Plain && all_are(1, {Rows});
    const bool separates_indices =
        (is_any({"Transpose", "Split"}) &&
         m_.beneath(node.inputs[0], {"Transpose"}) == first_.nonzero->outputs[0]);
    const bool keeps_rows = (separates_indices || is_any({"MatMul", "Squeeze", "Unsqueeze"})) &&
                            in[0] == Rows && all_are(1, {Plain});
    const bool is_pointwise = is_any({"Add", "Cast", "Clip", "Div", "Erf", "Gelu", "Identity",
                                      "Mul", "Pow", "Relu", "Sigmoid", "Sub", "Swish", "Tanh"}) &&
                              all_are(0, {Plain, Rows});
    return reshapes || looks_up || keeps_rows || is_pointwise ? Rows : Mixed;
  }

  /// Whether `other` is to its step what `own` is to the first.
  bool are_alike(const std::string& own, const std::string& other, int depth) {
    constexpr int kDeepest = 64;
    if (const auto twin = twins_.find(own); twin != twins_.end()) return twin->second == other;
    if (own == other && kind_of(own) == Kind::Plain) return true;
    if (const Tensor* constant = m_.initializer(own))
      return m_.initializer(other) && *constant == *m_.initializer(other);
    const ModelNode *a = m_.maker(own), *b = m_.maker(other);
    const auto place = [](const ModelNode* node, const std::string& name) {
      return std::ranges::find(node->outputs, name) - node->outputs.begin();
    };
    if (!a || !b || depth == kDeepest || a->domain != b->domain || a->op_type != b->op_type ||
        a->inputs.size() != b->inputs.size() || a->outputs.size() != b->outputs.size() ||
        place(a, own) != place(b, other) || !have_equal_attributes(*a, *b))
      return false;
    const bool has_weights =
        a->op_type == "MatMul" && a->inputs.size() == 2 && kind_of(own) == Kind::Rows;
    if (has_weights) {
      const Tensor* weights =
          m_.initializer(m_.beneath(b->inputs[1], {"Cast", "DequantizeLinear", "Transpose"}));
      const Tensor* first =
          m_.initializer(m_.beneath(a->inputs[1], {"Cast", "DequantizeLinear", "Transpose"}));
      if (!weights || !first || weights->rank() != 2 || weights->shape() != first->shape())
        return false;
      weights_[a].push_back(b->inputs[1]);
    }
    for (size_t i = 0; i < (has_weights ? 1 : a->inputs.size()); ++i) {
      if (!are_alike(a->inputs[i], b->inputs[i], depth + 1)) return false;
    }
    twins_[own] = other;
    return true;
  }

  const NodeMatcher& m_;
  const LoopStep& first_;
  std::map<std::string, Kind> kinds_;
  onnx::Nodes body_;
  std::map<std::string, std::string> twins_;
  std::map<const ModelNode*, onnx::Names> weights_;
};

}  // namespace

std::vector<ModelNode> match_expert_loop(const NodeMatcher& m, const ModelNode& last) {
  const std::vector<LoopStep> steps = steps_ending_in(m, last);
  if (steps.empty()) return {};
  StepPattern pattern(m, steps[0]);
  const bool are_alike =
      std::ranges::all_of(steps, [&](const LoopStep& step) { return pattern.matches(step); });
  return are_alike ? pattern.for_all_experts(last) : std::vector<ModelNode>();
}

}  // namespace kiln
