#include "ir/text_form.h"
#include "support/algorithm.h"
#include "support/text.h"

namespace kiln {
namespace {

constexpr int64_t kMostShownElements = 16;

template <class T>
std::string spell(const T& value) {
  return fmt::format("{}", value);
}

template <class T>
std::string spell(const std::vector<T>& values) {
  return bracketed(values);
}

std::string spell(Reducer reducer) { return std::string(name_of(reducer)); }

std::string spell(const std::string& text) {
  std::string quoted = "\"";
  for (const unsigned char c : text) {
    const bool is_plain = c >= ' ' && c != '"' && c != '\\' && c != 0x7f;
    quoted += is_plain ? std::string(1, static_cast<char>(c)) : fmt::format("\\{:02x}", c);
  }
  return quoted + '"';
}

std::string spell(const Tensor& tensor) {
  if (tensor.count() > kMostShownElements) return "...";
  if (!is_float(tensor.dtype())) return bracketed(tensor.values<int64_t>());
  if (tensor.dtype() == DType::F64) return bracketed(tensor.values<double>());
  return bracketed(mapped(tensor.values<double>(), [](double x) { return static_cast<float>(x); }));
}

std::string references(const Values& values) {
  return join(mapped(values, [](Value value) { return fmt::format("%{}", value->id); }));
}

}  // namespace

std::vector<std::pair<std::string, std::string>> attributes_of(const Node& node) {
  std::vector<std::pair<std::string, std::string>> attributes;
  Op op = node.op;
  for_each_field(op, [&](std::string_view name, const auto& value) {
    if constexpr (requires { value.has_value(); }) {
      if (value) attributes.emplace_back(name, spell(*value));
    } else {
      attributes.emplace_back(name, spell(value));
    }
  });
  return attributes;
}

std::string to_text(const Node& node) {
  std::string text = fmt::format("%{} = {}", node.id, node.name());
  if (!node.inputs.empty()) text += " " + references(node.inputs);
  for (const auto& [name, value] : attributes_of(node)) text += fmt::format(" {}={}", name, value);
  return text + " : " + node.type.to_string();
}

std::string to_text(const Graph& graph) {
  std::string text;
  for (const Value node : graph.nodes()) text += to_text(*node) + "\n";
  return text + "return " + references(graph.outputs) + "\n";
}

}  // namespace kiln
