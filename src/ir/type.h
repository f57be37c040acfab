#pragma once

#include "ir/dim.h"
#include "model/tensor.h"

namespace kiln {

using Shape = std::vector<Dim>;
using Axes = std::vector<int>;

Dim product(std::span<const Dim> dims);
Shape strides_of(const Shape& shape);
Shape to_shape(const Extents& extents);
std::optional<Extents> static_extents(const Shape& shape);
Extents evaluate(const Shape& shape, SizeValues sizes);

/// `shape` with a 1 on each of `axes`.
Shape collapsed(Shape shape, const Axes& axes);

/// Item i of the result is items[axes[i]].
Shape select(const Shape& items, const Axes& axes);

struct Type {
  DType dtype = DType::F32;
  Shape shape;

  Dim count() const { return product(shape); }
  Dim bytes() const { return count() * size_of(dtype); }
  std::string to_string() const;
  bool operator==(const Type&) const = default;
};

}  // namespace kiln
