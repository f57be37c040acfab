#include "targets/cuda/codegen/survey.h"

#include <cmath>

#include "passes/match.h"
#include "support/algorithm.h"
#include "support/text.h"
#include "targets/cuda/codegen/bias_functor.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

using enum ScalarOp;

constexpr std::string_view kSource = R"(#include <prelude.cuh>

{}
constexpr bool IS_RELATIVE = {};
#include <survey.cuh>

ENTRY(THREADS) survey_mask({}) {{
  survey(codes, {}, {});
}}
)";

bool is_zero_or_minus_infinity(Value bias, int depth = 0) {
  if (const auto number = splat_value(bias)) return *number == 0 || *number == -HUGE_VAL;
  const auto holds = [&](Value x) { return depth < 8 && is_zero_or_minus_infinity(x, depth + 1); };
  if (bias->is_view() || bias->applies(Cast)) return holds(bias->inputs[0]);
  return bias->applies(Select) && holds(bias->inputs[1]) && holds(bias->inputs[2]);
}

}  // namespace

Surveyor::Surveyor(const Graph& graph) {
  const std::vector<bool> is_cheap = find_cheap_nodes(graph);
  is_stored_ = mapped(graph.nodes(), [&](Value node) -> bool {
    return node->is<op::Input>() || (node->is<op::Constant>() && !splat_value(node)) ||
           (!is_cheap[node->id] && !node->is_view());
  });
}

Value Surveyor::survey(Rewriter& b, Value old_bias) const {
  const Coordinates at = variables_over(old_bias->shape());
  const kernel::Kernel kernel =
      kernel::build_kernel({.root = old_bias, .results = {{old_bias, at}}}, is_stored_);
  Value bias = b[old_bias];
  for (const int axis : {0, 1, 2}) {
    if (!kernel.varies_with(at[axis])) bias = b.slice(bias, axis, 0, minimum(bias->dim(axis), 1));
  }
  const auto squares = [&](int axis) { return ceil_div(bias->dim(axis), op::Survey::kSquare); };
  return b.add(op::Survey{!is_zero_or_minus_infinity(old_bias)}, {bias},
               {DType::U8, {bias->dim(0), bias->dim(1), squares(2), squares(3)}});
}

void lower_survey(StepBuilder& b, Value node, const kernel::Kernel& bias) {
  constexpr int kThreads = 256, kSquaresToAShare = 16;
  const bool is_relative = node->as<op::Survey>()->is_relative;
  const Shape& shape = node->inputs[0]->shape();
  const BiasFunctor functor(b, bias, shape[2]);
  const Dim shares = is_relative ? 1 : ceil_div(node->dim(3), kSquaresToAShare);
  Parameters parameters = functor.captures;
  parameters.add("u8*", "codes", b.write(node));
  const std::string sizes = parameters.add_ints({shape[1], shape[2], shape[3], shares});
  const int module =
      b.add_module(fmt::format(kSource, functor.definition, is_relative,
                               join(parameters.declarations), sizes, functor.instance));
  const Dim blocks = product(sublist(node->shape(), 0, 3)) * shares;
  b.step.variants.push_back(
      {0, {plan::KernelCall{module, "survey_mask", blocks, kThreads, 0, parameters.arguments}}});
}

}  // namespace kiln::cuda
