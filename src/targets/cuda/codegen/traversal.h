#pragma once

#include "kernel/kernel.h"

namespace kiln::cuda {

/// The order in which a generated kernel visits its variables, which decides whether its accesses
/// coalesce. A thread works on vectors of `width` neighbouring visits.
struct Traversal {
  Coordinates rows, columns;  ///< The kernel's variables, outermost first.
  int width = 1;
  /// Whether a vector holds neighbouring rows, as in a mean over pixels with their channels last.
  /// Otherwise it holds neighbouring columns.
  bool spans_rows = false;
  /// Unless it is zero, the last axis of the columns is cut into strips this wide, and each strip
  /// is walked down the axis before it. A transpose then moves whole sectors on both sides.
  int64_t strip = 0;
  /// Whether some large access is scattered all the same.
  bool is_scattered = false;

  /// The order with the fewest strided accesses.
  static Traversal of(const kernel::Kernel& kernel);

  /// Each counts vectors if they lie that way, and otherwise single visits.
  Dim row_count() const;
  Dim column_count() const;
  /// The value of each of the rows' variables and then the columns', for an element of the vector
  /// at a row and a column. In the last strip, the last may exceed its extent.
  Coordinates coordinates(const Dim& row, const Dim& column, const Dim& element) const;

 private:
  Shape column_extents() const;
};

}  // namespace kiln::cuda
