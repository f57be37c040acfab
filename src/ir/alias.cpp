#include "ir/alias.h"

#include "ir/evaluate.h"
#include "support/algorithm.h"

namespace kiln {

bool Alias::is_whole() const {
  return std::ranges::none_of(
      views, [](const auto& view) { return std::holds_alternative<op::Slice>(view.first); });
}

Tensor Alias::see(Tensor tensor, SizeValues sizes) const {
  for (const auto& [op, shape] : views)
    tensor = evaluate({op, {}, {tensor.dtype(), shape}}, {tensor}, sizes);
  if (tensor.dtype() == dtype) return tensor;
  return evaluate({op::Elementwise{ScalarOp::Cast}, {}, {dtype, to_shape(tensor.shape())}},
                  {tensor}, sizes);
}

void add_aliases(Aliases& aliases, const Aliases& more) {
  for (const auto& alias : more) {
    if (aliases.empty() || !aliases.back()->is_whole()) aliases.push_back(alias);
  }
}

Aliases aliases_beneath(const Node& view, const Aliases& aliases) {
  if (!view.is<op::Reshape, op::Transpose, op::Slice>()) return {};
  return mapped(aliases, [&](const std::shared_ptr<const Alias>& alias) {
    return std::make_shared<const Alias>(
        Alias{alias->name, alias->dtype, joined({{view.op, view.shape()}}, alias->views)});
  });
}

}  // namespace kiln
