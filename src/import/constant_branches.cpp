#include "import/constant_branches.h"

#include "ir/fold.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// For each output of a branch, the table that it is. Empty unless all are.
std::vector<Tensor> tables_of(const onnx::ModelGraph& branch, const NamedTensors& initializers) {
  std::map<std::string, std::string> sources;
  const auto source_of = [&](const std::string& name) {
    return sources.contains(name) ? sources.at(name) : name;
  };
  for (const onnx::ModelNode& node : branch.nodes) {
    if (!node.domain.empty() || node.op_type != "Identity" || node.inputs.size() != 1 ||
        node.outputs.size() != 1)
      return {};
    sources[node.outputs[0]] = source_of(node.inputs[0]);
  }
  std::vector<Tensor> tables;
  for (const onnx::ValueInfo& output : branch.outputs) {
    const auto found = initializers.find(source_of(output.name));
    if (found == initializers.end() || found->second.rank() != 2 ||
        !is_float(found->second.dtype()))
      return {};
    tables.push_back(found->second);
  }
  return tables;
}

}  // namespace

std::vector<TableChoice> tables_in_branches(AttributeReader& node,
                                            const NamedTensors& initializers) {
  const auto if_true = tables_of(*node.get<onnx::Subgraph>("then_branch"), initializers),
             if_false = tables_of(*node.get<onnx::Subgraph>("else_branch"), initializers);
  const auto can_join = [](const Tensor& a, const Tensor& b) {
    return a.dtype() == b.dtype() && a.shape()[1] == b.shape()[1];
  };
  if (!std::ranges::equal(if_true, if_false, can_join)) return {};
  return mapped(sequence(0, static_cast<int>(if_true.size())),
                [&](int i) { return TableChoice{if_true[i], if_false[i]}; });
}

Values choose_between_tables(NodeContext& n, const NamedTensors& initializers) {
  const auto condition = known_dims(n.input(0));
  if (!condition || condition->size() != 1 || n[0]->dtype() != DType::Bool) return {};
  const Dim holds = condition->front();
  Values outputs;
  for (const auto& [if_true, if_false] : tables_in_branches(n, initializers)) {
    const int64_t first_rows = if_false.shape()[0], second_rows = if_true.shape()[0];
    const Value both = n.concat({n.constant(if_false), n.constant(if_true)}, 0);
    outputs.push_back(
        n.slice(both, 0, holds * first_rows, holds * second_rows + (1 - holds) * first_rows));
  }
  return outputs;
}

}  // namespace kiln
