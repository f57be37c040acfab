#include "import/attribute_reader.h"

#include "support/algorithm.h"
#include "support/text.h"

namespace kiln {

int64_t AttributeReader::positive(std::string_view name, std::optional<int64_t> fallback) {
  const int64_t value = fallback ? integer(name, *fallback) : get<int64_t>(name);
  if (value < 1) reject("'{}' must be positive, found {}", name, value);
  return value;
}

std::string AttributeReader::choice(std::string_view name,
                                    std::initializer_list<std::string_view> choices) {
  std::string word = find<std::string>(name).value_or(std::string(*choices.begin()));
  if (!contains(choices, word))
    reject("'{}' must be one of {}, found '{}'", name, bracketed(choices), word);
  return word;
}

void AttributeReader::only(std::string_view name, int64_t value) {
  if (const int64_t found = integer(name, value); found != value)
    reject("'{}' is supported only as {}, found {}", name, value, found);
}

const onnx::Attribute* AttributeReader::find_attribute(std::string_view name) {
  read_.emplace(name);
  const auto found = node_.attributes.find(name);
  return found == node_.attributes.end() ? nullptr : &found->second;
}

void AttributeReader::reject_unread_attributes() const {
  for (const auto& [name, value] : node_.attributes) {
    // Before opset 6, many operators took this hint about memory.
    if (!read_.contains(name) && name != "consumed_inputs")
      reject("the attribute '{}' is not supported", name);
  }
}

int to_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) reject("the axis {} is out of range for rank {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<int> to_axes(const Extents& axes, int rank) {
  std::vector<int> result = mapped(axes, [&](int64_t axis) { return to_axis(axis, rank); });
  if (std::set(result.begin(), result.end()).size() < axes.size())
    reject("the axes {} repeat", bracketed(axes));
  return result;
}

}  // namespace kiln
