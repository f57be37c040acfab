#include "targets/ref/interpreter.h"

#include "ir/decompose.h"
#include "ir/evaluate.h"
#include "passes/rewriter.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/stopwatch.h"

namespace kiln::ref {
namespace {

class Interpretation final : public Run {
 public:
  Interpretation(const Graph& graph, SizeValues sizes)
      : graph_(graph), sizes_(sizes.begin(), sizes.end()), milliseconds_(graph.size()) {}

  void upload(const std::vector<Tensor>& inputs) override { inputs_ = inputs; }
  std::vector<Tensor> download() override {
    return mapped(outputs_, [](const Tensor& output) { return output.cloned(); });
  }
  int64_t peak_bytes() const override { return peak_bytes_; }

  void execute() override {
    std::vector<Tensor> values(graph_.size());
    std::vector<int> uses_left = graph_.use_counts();
    int64_t live_bytes = 0;
    for (const Value source : graph_.nodes())
      live_bytes += source->inputs.empty() ? bytes_of(source) : 0;
    for (size_t i = 0; i < inputs_.size(); ++i) values[graph_.inputs[i]->id] = inputs_[i];

    for (const Value node : graph_.nodes()) {
      if (node->is<op::Input>()) continue;
      const Stopwatch stopwatch;
      const auto operands =
          mapped(node->inputs, [&](Value operand) { return values[operand->id]; });
      values[node->id] =
          within(graph_.origin_of(node), [&] { return evaluate(*node, operands, sizes_); });
      milliseconds_[node->id] += stopwatch.milliseconds();
      live_bytes += node->inputs.empty() ? 0 : bytes_of(node);
      peak_bytes_ = std::max(peak_bytes_, live_bytes);
      for (const Value operand : node->inputs) {
        if (--uses_left[operand->id] > 0 || operand->inputs.empty()) continue;
        values[operand->id] = {};
        live_bytes -= bytes_of(operand);
      }
    }
    outputs_ = mapped(graph_.outputs, [&](Value output) { return values[output->id]; });
  }

  std::vector<StepTime> time_steps(int count) override {
    std::ranges::fill(milliseconds_, 0);
    for (int i = 0; i < count; ++i) execute();
    std::vector<StepTime> steps;
    for (const Value node : graph_.nodes()) {
      if (node->inputs.empty()) continue;
      StepTime step{
          std::string(node->name()), {graph_.origin_of(node)}, 1, milliseconds_[node->id] / count};
      for (const Value value : joined(node->inputs, {node})) step.bytes += bytes_of(value);
      if (node->is<op::MatMul>())
        step.flops = (2 * node->type.count() * node->inputs[0]->dim(-1)).evaluate(sizes_);
      steps.push_back(step);
    }
    return steps;
  }

 private:
  int64_t bytes_of(Value value) const { return value->type.bytes().evaluate(sizes_); }

  const Graph& graph_;
  Extents sizes_;
  std::vector<Tensor> inputs_, outputs_;
  std::vector<double> milliseconds_;
  int64_t peak_bytes_ = 0;
};

class Interpreter final : public Executable {
 public:
  explicit Interpreter(Graph graph) : graph_(std::move(graph)) {}

  std::unique_ptr<Run> prepare(SizeValues sizes) const override {
    return std::make_unique<Interpretation>(graph_, sizes);
  }

 private:
  Graph graph_;
};

}  // namespace

std::unique_ptr<Executable> compile(const Graph& graph) {
  return std::make_unique<Interpreter>(
      Rewriter::rebuild(graph, {.fold_constants = false}, [](Rewriter& b, Value old) {
        if (const auto* constant = old->as<op::Constant>())
          return b.constant(constant->value.cloned());
        const Value node = b.copy(old);
        const auto* attention = node->as<op::Attention>();
        return attention ? decompose_attention(b, *attention, node->inputs).result : node;
      }));
}

}  // namespace kiln::ref
