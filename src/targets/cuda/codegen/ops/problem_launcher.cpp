#include "targets/cuda/codegen/ops/problem_launcher.h"

#include "support/text.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {

ProblemLauncher::ProblemLauncher(StepBuilder& b, std::string_view kernel, int threads, DType dtype)
    : config(kernel), b_(b), name_(kernel.substr(kernel.rfind('/') + 1)), threads_(threads) {
  config.set_int("THREADS", threads).set_type("Element", dtype).set_type("Number", widened(dtype));
}

void ProblemLauncher::add_tensors(const Anchor& anchor) {
  for (const StridedView& operand : anchor.operands) {
    add(pointer_to_const(operand.base->dtype()), b_.read(operand.base));
    bytes_ += operand.base->type.bytes();
  }
  add(pointer_to(anchor.node->dtype()), b_.write(anchor.node));
  bytes_ += anchor.node->type.bytes();
}

void ProblemLauncher::add(std::string_view type, const Argument& argument) {
  parameters_.add(type, fmt::format("p{}", parameters_.names.size()), argument);
}

void ProblemLauncher::add_numbers(const std::vector<Argument>& numbers) {
  for (const Argument& number : numbers) add("i64", number);
}

void ProblemLauncher::set_combine(Reducer reducer) {
  config.add_member(
      fmt::format("DEVICE static Number combine(Number a, Number b) {{ return op::{}(a, b); }}",
                  traits_of(function_of(reducer)).name));
}

Variant ProblemLauncher::variant(const std::vector<Function>& functions) const {
  const Costs& costs = b_.gpu().costs;
  Dim time = ceil_div(bytes_, costs.dram_bytes);
  std::vector<Entry> entries;
  for (const Function& function : functions) {
    time += function.rounds * costs.launch;
    entries.push_back(
        {.name = fmt::format("{}_{}", name_, function.name),
         .body = fmt::format("  Kernel::{}({{{}}});\n", function.name, join(parameters_.names)),
         .blocks = function.blocks,
         .threads = threads_,
         .rounds = function.rounds});
  }
  return {
      std::string(name_), {}, time, b_.launch_all(config.source(threads_), parameters_, entries)};
}

}  // namespace kiln::cuda
