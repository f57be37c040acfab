#include "import/node_matcher.h"

#include "import/expert_patterns.h"
#include "ir/fold.h"
#include "support/algorithm.h"

namespace kiln {

onnx::ModelNode recognised_node(const onnx::ModelNode& original, const char* op_type,
                                onnx::Names inputs) {
  return {.name = original.name,
          .domain = std::string(kExpertsDomain),
          .op_type = op_type,
          .opset = 1,
          .inputs = std::move(inputs),
          .outputs = original.outputs,
          .number = original.number};
}

const onnx::ModelNode* NodeMatcher::maker(const std::string& name, std::string_view op_type,
                                          size_t inputs) const {
  const onnx::ModelNode* node = maker(name);
  return node && is_standard(*node, op_type) && node->inputs.size() >= inputs ? node : nullptr;
}

std::string NodeMatcher::beneath(std::string name,
                                 std::initializer_list<std::string_view> op_types) const {
  for (;;) {
    const onnx::ModelNode* node = maker(name);
    if (!node || !node->domain.empty() || node->inputs.empty() ||
        !contains(op_types, node->op_type))
      return name;
    name = node->inputs[0];
  }
}

const Tensor* NodeMatcher::initializer(const std::string& name) const {
  const auto found = model_.initializers.find(beneath(name, {"Identity"}));
  return found == model_.initializers.end() ? nullptr : &found->second;
}

std::optional<Extents> NodeMatcher::integers(const std::string& name) const {
  if (const onnx::ModelNode* constant = maker(name, "Constant", 0)) {
    const auto list = constant->attributes.find("value_ints");
    const auto* values =
        list == constant->attributes.end() ? nullptr : std::get_if<Extents>(&list->second);
    return values ? std::optional(*values) : std::nullopt;
  }
  const Tensor* tensor = initializer(name);
  if (!tensor || !is_integer(tensor->dtype()) || tensor->count() > kMostFoldedElements)
    return std::nullopt;
  return tensor->values<int64_t>();
}

bool NodeMatcher::is_zeros(const std::string& name) const {
  const auto is_zero = [](const Tensor* x) {
    return x && x->count() == 1 && x->values<double>()[0] == 0;
  };
  if (const onnx::ModelNode* expand = maker(name, "Expand"))
    return is_zero(initializer(expand->inputs[0]));
  const onnx::ModelNode* fill = maker(name, "ConstantOfShape");
  if (!fill) return false;
  const auto value = fill->attributes.find("value");
  return value == fill->attributes.end() || is_zero(std::get_if<Tensor>(&value->second));
}

bool NodeMatcher::are_best_of_rows(const std::string& name) const {
  const onnx::ModelNode* top = maker(name, "TopK");
  return top && top->outputs.size() == 2 && top->outputs[1] == name &&
         std::abs(top->integer("axis", -1)) == 1;
}

}  // namespace kiln
