#pragma once

#include <set>

#include "model/model.h"
#include "support/error.h"

namespace kiln {

/// The attributes of a node. It notes which are asked for, so that none is ignored in silence.
class AttributeReader {
 public:
  explicit AttributeReader(const onnx::ModelNode& node) : node_(node) {}

  const onnx::ModelNode& node() const { return node_; }
  int64_t opset() const { return node_.opset; }

  template <class T>
  std::optional<T> find(std::string_view name) {
    const onnx::Attribute* attribute = find_attribute(name);
    if (!attribute) return std::nullopt;
    if (const T* value = std::get_if<T>(attribute)) return *value;
    reject("the attribute '{}' has the wrong type", name);
  }
  template <class T>
  T get(std::string_view name) {
    if (auto value = find<T>(name)) return *value;
    reject("the attribute '{}' is missing", name);
  }
  int64_t integer(std::string_view name, int64_t fallback) {
    return find<int64_t>(name).value_or(fallback);
  }
  double real(std::string_view name, float fallback) {
    return find<float>(name).value_or(fallback);
  }
  bool flag(std::string_view name, bool fallback = false) { return integer(name, fallback) != 0; }
  /// An integer that must be at least 1.
  int64_t positive(std::string_view name, std::optional<int64_t> fallback = {});
  /// A word that must be one of `choices`, of which the first is the default.
  std::string choice(std::string_view name, std::initializer_list<std::string_view> choices);
  /// For an attribute that cannot change what is computed here.
  void ignore(std::string_view name) { find_attribute(name); }
  /// For an integer whose other values ask for what is not supported.
  void only(std::string_view name, int64_t value);

  void reject_unread_attributes() const;

 private:
  const onnx::Attribute* find_attribute(std::string_view name);

  const onnx::ModelNode& node_;
  std::set<std::string, std::less<>> read_;
};

/// An axis that may count from the end, as one that does not.
int to_axis(int64_t axis, int rank);
std::vector<int> to_axes(const Extents& axes, int rank);

}  // namespace kiln
