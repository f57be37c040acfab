#pragma once

#include "ir/graph.h"

/// Views as arithmetic on coordinates.
namespace kiln {

using Coordinates = std::vector<Dim>;

/// A variable for each axis, numbered from `first`. An axis of size 1 has just 0.
Coordinates variables_over(const Shape& shape, int first = 0);

/// The variable's extent, if `coordinate` is a plain variable.
std::optional<Dim> extent_of(const Dim& coordinate);

Shape extents_of(const Coordinates& variables);

bool mentions_variable(const Dim& dim);

/// Between coordinates and their row-major position.
Dim flatten(const Shape& shape, const Coordinates& at);
/// The position of a visit among all those of these variables.
Dim position_of(const Coordinates& variables);
Coordinates unflatten(const Shape& shape, const Dim& position);

/// Where in its operand a view finds the element `at`.
Coordinates through_view(Value view, const Coordinates& at);

/// The same for a reshape of `from` to `to`.
Coordinates through_reshape(const Shape& from, const Shape& to, const Coordinates& at);

/// The one stride that walks the axes [first, last) as if they were a single axis.
std::optional<Dim> joint_stride(const Shape& shape, const Shape& strides, int first, int last);

/// The node that holds the bytes of `value`: a reshape or a LaidOut moves none, and fills share the
/// first one's.
Value storage_of(Value value);

/// A value whose element `at` lies at offset + at . strides in `base`.
struct StridedView {
  Value base = nullptr;
  Dim offset;
  Shape strides;  ///< Zero on axes of size 1.

  bool operator==(const StridedView&) const = default;
};

/// `value` as it lies in its own storage.
StridedView dense_view(Value value);

/// `value` as it lies in the first node beneath its views, if strides can express it.
std::optional<StridedView> strided_view(Value value);

/// The strides of an attention's Q, K or V, as those of [batch, heads, length, size]. Packed ones
/// are [tokens, heads, size], and their batch is then stepped through by a sequence's offset.
Shape strides_by_heads(const Shape& strides);

}  // namespace kiln
