#include "ir/alias.h"

#include "ir/evaluate.h"
#include "support/algorithm.h"

namespace kiln {

bool Alias::is_whole() const {
  return std::ranges::none_of(
      views, [](const auto& view) { return std::holds_alternative<op::Slice>(view.first); });
}

Tensor Alias::see(Tensor tensor, SizeValues sizes) const {
  for (const auto& [op, type] : views) {
    // A pass may have narrowed the node since the view was noted.
    const DType result = std::holds_alternative<op::Elementwise>(op) ? type.dtype : tensor.dtype();
    tensor = evaluate({op, {}, {result, type.shape}}, {tensor}, sizes);
  }
  if (tensor.dtype() == dtype) return tensor;
  return evaluate({op::Elementwise{ScalarOp::Cast}, {}, {dtype, to_shape(tensor.shape())}},
                  {tensor}, sizes);
}

void add_aliases(Aliases& aliases, const Aliases& more) {
  for (const auto& alias : more) {
    if (aliases.empty() || !aliases.back()->is_whole()) aliases.push_back(alias);
  }
}

Aliases aliases_beneath(const Node& node, const Aliases& aliases) {
  if (node.is<op::Broadcast>()) return {};
  return mapped(aliases, [&](const std::shared_ptr<const Alias>& alias) {
    return std::make_shared<const Alias>(
        Alias{alias->name, alias->dtype, joined({{node.op, node.type}}, alias->views)});
  });
}

}  // namespace kiln
