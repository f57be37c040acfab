#pragma once

#include "model/model.h"

namespace kiln::tensorflow {

/// A NodeDef. Its attributes are parsed when they are asked for.
struct NodeDef {
  std::string name, op;
  std::vector<std::string> inputs;  ///< Without those that only order the nodes.
  std::map<std::string, Bytes, std::less<>> attributes;

  bool has(std::string_view attribute) const { return attributes.contains(attribute); }
  // These refuse a missing attribute, unless it has a fallback.
  int64_t integer(std::string_view attribute, std::optional<int64_t> fallback = {}) const;
  bool flag(std::string_view attribute, bool fallback = false) const;
  float real(std::string_view attribute, float fallback) const;
  std::string text(std::string_view attribute,
                   const std::optional<std::string>& fallback = {}) const;
  Extents integers(std::string_view attribute, const std::optional<Extents>& fallback = {}) const;
  DType dtype(std::string_view attribute, std::optional<DType> fallback = {}) const;
  Tensor tensor(std::string_view attribute) const;
  /// Negative where a size is open. Nothing, if not even the rank is stated.
  std::optional<Extents> shape(std::string_view attribute) const;

  /// "Conv2D node 'conv1/Conv2D'"
  std::string describe() const;
};

struct GraphDef {
  explicit GraphDef(const Bytes& file);

  std::vector<NodeDef> nodes;
  int64_t producer = 0;  ///< The version of the format.
};

}  // namespace kiln::tensorflow
