#include "model/model.h"

#include "support/algorithm.h"
#include "support/text.h"

namespace kiln::onnx {

std::string Node::describe() const {
  if (!name.empty()) return fmt::format("{} node '{}'", op_type, name);
  return fmt::format("{} node that makes '{}'", op_type, outputs.empty() ? "" : outputs[0]);
}

std::string Input::describe() const {
  if (!shape) return fmt::format("{} [...]", dtype);
  const auto spell = [](const Axis& axis) {
    if (axis.size) return std::to_string(*axis.size);
    return axis.label.empty() ? "?" : axis.label;
  };
  return fmt::format("{} {}", dtype, bracketed(mapped(*shape, spell)));
}

}  // namespace kiln::onnx
