#pragma once

#include "ir/graph.h"

namespace kiln {

/// Work on larger constants is left for the target to do, once, at load.
constexpr int64_t kMostFoldedElements = 256;

/// Whether it has a fixed shape, of no more elements than that.
bool is_small(const Node& node);

/// The elements of a small value that depends on no input.
std::optional<Tensor> known_tensor(Value value);

/// The elements of a small integer value that depends on input sizes at most.
std::optional<std::vector<Dim>> known_dims(Value value);

/// The one number that fills a value of any size, if there is one and a double holds it exactly.
std::optional<double> splat_value(Value value);

/// A constant or sizes operator with the result of `node`, if that is small and known. Broadcasts
/// and iotas are left as they are, which says more than their elements would.
std::optional<Op> fold(const Node& node);

/// An integer or boolean function of symbolic operands, where Dim can express it.
std::optional<Dim> apply_symbolic(ScalarOp function, const std::vector<Dim>& operands,
                                  DType result);

}  // namespace kiln
