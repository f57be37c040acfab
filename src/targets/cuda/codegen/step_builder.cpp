#include "targets/cuda/codegen/step_builder.h"

#include <set>

#include "support/algorithm.h"
#include "support/text.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {

void Parameters::add(std::string_view type, const std::string& name,
                     const plan::Argument& argument) {
  declarations.push_back(fmt::format("{} {}", type, name));
  names.push_back(name);
  arguments.push_back(argument);
}

void Parameters::add_sizes(std::string_view code) {
  std::set<int> symbols;
  for (size_t at = code.find(kSizePrefix); at != std::string_view::npos;
       at = code.find(kSizePrefix, at)) {
    at += kSizePrefix.size();
    const auto symbol =
        parse_integer(code.substr(at, code.find_first_not_of("0123456789", at) - at));
    if (symbol) symbols.insert(static_cast<int>(*symbol));
  }
  for (const int symbol : symbols) {
    const std::string name = spell(Dim::size(symbol));
    if (!contains(names, name)) add("i64", name, Dim::size(symbol));
  }
}

Parameters StepBuilder::inputs_of(const kernel::Kernel& kernel) {
  Parameters parameters;
  for (const Value input : kernel.inputs) {
    parameters.add(fmt::format("const {}*", storage_type(input->dtype())),
                   fmt::format("in{}", parameters.names.size()), read(input));
  }
  step.finds_faults = !kernel.faults.empty();
  if (step.finds_faults)
    parameters.add("Fault*", "faults", plan::FaultRecords{static_cast<int>(plan_.faults.size())});
  for (const kernel::Fault& fault : kernel.faults)
    plan_.faults.push_back(
        {graph_.origin_of(fault.gather), fault.gather->as<op::Gather>()->rule, fault.extent});
  return parameters;
}

int StepBuilder::add_module(const std::string& source) { return find_or_append(modules_, source); }

void StepBuilder::clear_if_empty(Value result, const Dim& terms) {
  if (is_less(0, terms)) return;
  step.variants.insert(step.variants.begin(),
                       {plan::forbid_excess(terms, 0), {plan::ClearCall{write(result).buffer}}});
}

}  // namespace kiln::cuda
