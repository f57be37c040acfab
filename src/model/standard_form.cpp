#include "model/standard_form.h"

#include <array>

#include "support/algorithm.h"
#include "support/error.h"

namespace kiln::onnx {
namespace {

/// A subgraph makes its outputs itself, under names that no outer graph has.
ModelGraph standard_graph(ModelGraph graph, const ModelNode* owner, const std::string& role) {
  for (ModelNode& node : graph.nodes) {
    for (auto& [name, attribute] : node.attributes) {
      if (std::holds_alternative<Opaque>(attribute))
        reject("{}: its attribute '{}' is of a kind that cannot be written", node.describe(), name);
      if (auto* body = std::get_if<Subgraph>(&attribute))
        *body = std::make_shared<ModelGraph>(standard_graph(**body, &node, name));
    }
  }
  for (size_t i = 0; owner && i < graph.outputs.size(); ++i) {
    std::string& name = graph.outputs[i].name;
    const auto maker_of = [&](const std::string& value) {
      return std::ranges::find_if(
          graph.nodes, [&](const ModelNode& node) { return contains(node.outputs, value); });
    };
    // The model may have been written before.
    std::string own = fmt::format("{}#{}.{}.{}", name, owner->number, role, i);
    while (maker_of(own) != graph.nodes.end()) own += '+';
    const auto maker = maker_of(name);
    if (maker == graph.nodes.end()) {
      graph.nodes.push_back(
          {.op_type = "Identity", .opset = 1, .inputs = {name}, .outputs = {own}});
      name = own;
    } else if (contains(owner->outputs, name)) {
      name = own;
      maker->outputs = {own};
    }
  }
  return graph;
}

Opsets opsets_of(const ModelGraph& graph) {
  constexpr int64_t kAnyOpset = 21;
  Opsets opsets;
  for (const ModelNode* node : all_nodes(graph)) {
    // normalise() and standard_graph() add such nodes, which fit any opset.
    const bool is_made_up = node->op_type == "Identity" && node->opset == 1;
    if (!is_made_up)
      opsets[node->domain] = std::max({opsets[node->domain], node->opset, int64_t{1}});
  }
  opsets.try_emplace("", kAnyOpset);
  return opsets;
}

/// The oldest IR version that has the opset, since engines refuse one that they do not know. The
/// numbers are from the table of releases in ONNX's Versioning.md.
int64_t ir_version_for(int64_t opset) {
  // The newest opset of each IR version from 8 on.
  constexpr std::array<int64_t, 6> kNewestOpsets = {18, 20, 22, 23, 24, 27};
  return 8 + (std::ranges::lower_bound(kNewestOpsets, opset) - kNewestOpsets.begin());
}

}  // namespace

StandardModel standard_form(const ModelGraph& normal) {
  ModelGraph graph = standard_graph(normal, nullptr, "");
  const Opsets opsets = opsets_of(graph);
  return {std::move(graph), opsets, ir_version_for(opsets.at(""))};
}

}  // namespace kiln::onnx
