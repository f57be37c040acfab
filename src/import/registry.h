#pragma once

#include <functional>
#include <map>

#include "import/node_context.h"

namespace kiln {

/// The values of a node's outputs. Null stands for one that is not computed.
struct Outputs {
  Outputs(Value value) : values{value} {}
  Outputs(Values values) : values(std::move(values)) {}

  Values values;
};

using Importer = std::function<Outputs(NodeContext&)>;

/// The operators of one domain.
class Domain {
 public:
  explicit Domain(int64_t newest_opset) : newest_opset_(newest_opset) {}

  /// `importer` serves from the opset `since`, until that of another importer for this name.
  void add(const std::string& name, int64_t since, Importer importer);

  const Importer* find(const std::string& name, int64_t opset) const;
  std::vector<std::string> names() const;
  int64_t newest_opset() const { return newest_opset_; }

 private:
  int64_t newest_opset_;
  std::map<std::string, std::map<int64_t, Importer>> importers_;
};

/// By name, which is empty for the standard operators.
const std::map<std::string, Domain>& known_domains();

// Each family has a file of its own.
void add_elementwise_operators(Domain& standard);
void add_activation_operators(Domain& standard, Domain& microsoft);
void add_generator_operators(Domain& standard);
void add_shape_operators(Domain& standard);
void add_indexing_operators(Domain& standard);
void add_reduction_operators(Domain& standard);
void add_matrix_operators(Domain& standard, Domain& microsoft);
void add_norm_operators(Domain& standard, Domain& microsoft);
void add_convolution_operators(Domain& standard);
void add_rotary_operators(Domain& standard, Domain& microsoft);
void add_standard_attention(Domain& standard);
void add_microsoft_attention(Domain& microsoft);
void add_group_query_attention(Domain& microsoft);

}  // namespace kiln
