#pragma once

#include "ir/graph.h"

namespace kiln {

/// What `node` means, computed naively: floats in double, rounded once into the result's type.
/// Inputs have no meaning of their own, and composites have that of their decomposition.
Tensor evaluate(const Node& node, const std::vector<Tensor>& operands, SizeValues sizes);

/// The elements of a value whose operands, at any depth, are no inputs. `known` remembers them.
Tensor evaluate_from_sizes(Value node, SizeValues sizes, std::map<Value, Tensor>& known);

/// The highest or lowest value of a type, as a scalar: what an empty min or max gives.
Tensor extreme_of(DType dtype, bool highest);

/// What every target says of a gather's bad index.
std::string index_error(std::string_view rule, int64_t index, int64_t extent);

}  // namespace kiln
