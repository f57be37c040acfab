#include "targets/ref/interpreter.h"

#include <cmath>
#include <utility>

#include "ir/decompose.h"
#include "ir/evaluate.h"
#include "ir/overflow.h"
#include "passes/rewriter.h"
#include "passes/weights.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/progress.h"
#include "support/stopwatch.h"
#include "support/text.h"

namespace kiln::ref {
namespace {

struct Interpreted final : Executable {
  Graph graph;
  std::vector<std::shared_ptr<void>> weights;  ///< Each is a Tensor.
  bool checks_overflow = false;
};

/// Whether float16 has made an infinity in `result`: by rounding, or as a divisor of zero.
bool has_overflowed(Value node, const std::vector<Tensor>& operands, const Tensor& result) {
  const auto* elementwise = node->as<op::Elementwise>();
  const Value last = node->inputs.back();
  const bool divides_by_half =
      elementwise && has_pole(elementwise->function) &&
      (last->applies(ScalarOp::Cast) ? last->inputs[0] : last)->dtype() == DType::F16;
  if ((node->dtype() != DType::F16 && !divides_by_half) || node->is_view()) return false;
  const auto is_finite = [](double x) { return std::isfinite(x); };
  const std::vector<double> rounded = result.values<double>();
  if (std::ranges::all_of(rounded, is_finite)) return false;
  if (divides_by_half || is_rounded_unchecked(node)) return true;
  if (!elementwise) return false;

  // An infinity is the model's own if an operand has one in the same place.
  std::vector<bool> is_inherited(rounded.size());
  for (const Tensor& operand : operands) {
    const std::vector<double> values = operand.values<double>();
    for (size_t i = 0; i < values.size(); ++i) {
      if (!is_finite(values[i])) is_inherited[i] = true;
    }
  }
  for (size_t i = 0; i < rounded.size(); ++i) {
    if (std::isinf(rounded[i]) && !is_inherited[i]) return true;
  }
  return false;
}

class Interpreter final : public Session {
 public:
  using Session::Session;

  void run(const std::shared_ptr<const Executable>& executable, SizeValues sizes,
           const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) override {
    const auto& own = dynamic_cast<const Interpreted&>(*executable);
    const Graph& graph = own.graph;
    const auto bytes_of = [&](Value value) { return value->type.bytes().evaluate(sizes); };
    std::vector<Tensor> values(graph.size());
    std::vector<Budget::Charge> charges(graph.size());
    std::vector<int> uses_left = graph.use_counts();
    int64_t live_bytes = 0;
    for (const Value source : graph.nodes())
      live_bytes += source->inputs.empty() ? bytes_of(source) : 0;
    for (size_t i = 0; i < inputs.size(); ++i) values[graph.inputs[i]->id] = inputs[i];

    for (const Value node : graph.nodes()) {
      if (node->is<op::Input>()) continue;
      report_progress("Running");
      const auto operands =
          mapped(node->inputs, [&](Value operand) { return values[operand->id]; });
      if (!node->is<op::Constant>()) charges[node->id] = budget.charge(bytes_of(node));
      values[node->id] =
          within(graph.origin_of(node), [&] { return evaluate(*node, operands, sizes); });
      if (node->inputs.empty()) continue;
      if (own.checks_overflow && has_overflowed(node, operands, values[node->id]))
        overflowed_ = true;
      live_bytes += bytes_of(node);
      if (profile) time_node(graph, node, operands, sizes, live_bytes);
      for (const Value operand : node->inputs) {
        if (--uses_left[operand->id] > 0 || operand->inputs.empty()) continue;
        values[operand->id] = {};
        charges[operand->id] = {};
        live_bytes -= bytes_of(operand);
      }
    }
    for (size_t i = 0; i < outputs.size(); ++i) copy(outputs[i], values[graph.outputs[i]->id]);
  }

  bool take_overflow() override { return std::exchange(overflowed_, false); }

 private:
  void time_node(const Graph& graph, Value node, const std::vector<Tensor>& operands,
                 SizeValues sizes, int64_t live_bytes) const {
    const Stopwatch stopwatch;
    for (int i = 0; i < profile->repeats; ++i) evaluate(*node, operands, sizes);
    StepTime step{std::string(node->name()),
                  {graph.origin_of(node)},
                  1,
                  stopwatch.milliseconds() / profile->repeats};
    for (const Value value : joined(node->inputs, {node}))
      step.bytes += value->type.bytes().evaluate(sizes);
    if (node->is<op::MatMul>())
      step.flops = (2 * node->type.count() * node->inputs[0]->dim(-1)).evaluate(sizes);
    step.shapes = fmt::format("{} -> {} {}", join(mapped(operands, std::mem_fn(&Tensor::describe))),
                              node->dtype(), bracketed(evaluate(node->shape(), sizes)));
    step.live_bytes = live_bytes;
    profile->note(node, step);
  }

  bool overflowed_ = false;
};

class Reference final : public Backend {
 public:
  using Backend::Backend;

  std::unique_ptr<Session> open(std::optional<void*>) override {
    return std::make_unique<Interpreter>(budget);
  }

 private:
  std::shared_ptr<const Executable> build(const Graph& graph, bool checks_overflow) override {
    const auto result = std::make_shared<Interpreted>();
    result->checks_overflow = checks_overflow;
    std::map<std::string, std::shared_ptr<void>> made;
    result->graph =
        Rewriter::rebuild(graph, {.fold_constants = false}, [&](Rewriter& b, Value old) {
          if (const auto* constant = old->as<op::Constant>()) {
            const auto& weight = result->weights.emplace_back(copy_of(constant->value, made));
            return b.constant(*static_cast<const Tensor*>(weight.get()));
          }
          const Value node = b.copy(old);
          if (node->is<op::PagedAttention>()) return decompose_paged_attention(b, node);
          const auto* attention = node->as<op::Attention>();
          return attention ? decompose_attention(b, *attention, node->inputs).result
                           : decompose_windows(b, node);
        });
    weights.add(made);
    return result;
  }

  /// The model's own tensor will not do: its file may be rewritten.
  std::shared_ptr<void> copy_of(const Tensor& constant,
                                std::map<std::string, std::shared_ptr<void>>& made) const {
    const std::string key = key_of(constant);
    std::shared_ptr<void>& copy = made[key];
    if (!copy) copy = weights.find(key);
    if (!copy) {
      copy = std::make_shared<Tensor>(
          counted(budget, constant.dtype(), constant.shape(), [&] { return constant.cloned(); }));
    }
    return copy;
  }
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Budget& budget) {
  return std::make_unique<Reference>(budget);
}

}  // namespace kiln::ref
