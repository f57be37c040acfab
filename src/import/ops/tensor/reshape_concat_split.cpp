// Reshape, Transpose, Expand, Concat, Split and the other operators that only rearrange elements.

#include "import/registry.h"
#include "support/algorithm.h"
#include "support/text.h"

namespace kiln {
namespace {

Value reshape(NodeContext& n) {
  const Value x = n.input(0);
  const bool zero_copies = !n.flag("allowzero");
  Shape shape = n.dims(1);
  std::optional<int> inferred;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 0 && zero_copies) shape[axis] = x->dim(to_axis(axis, x->rank()));
    if (shape[axis] == -1 && !inferred) {
      inferred = axis;
      shape[axis] = 1;
    }
    // An open size may yet turn out to be the -1.
    n.require(Check::LikelyAtMost, 0, shape[axis], "all sizes but one must be at least zero");
  }
  if (inferred) {
    shape[*inferred] = n.divide_evenly(x->type.count(), product(shape),
                                       "the given sizes must divide the number of elements");
  }
  return n.reshape(x, shape);
}

Value flatten(NodeContext& n) {
  const Value x = n.input(0);
  const int64_t given = n.integer("axis", 1);
  const int axis = given == x->rank() ? x->rank() : to_axis(given, x->rank());
  return n.reshape(
      x, {product(sublist(x->shape(), 0, axis)), product(sublist(x->shape(), axis, x->rank()))});
}

Value squeeze(NodeContext& n) {
  const Value x = n.input(0);
  // An empty attribute is as good as none.
  if (const auto axes = n.integers("axes", 1); axes && (n.has_input(1) || !axes->empty()))
    return n.squeeze(x, to_axes(*axes, x->rank()));
  Shape shape = x->shape();
  if (!static_extents(shape)) throw UnknownValue{n.sizes(shape, {x->rank()})};
  std::erase(shape, 1);
  return n.reshape(x, shape);
}

Value unsqueeze(NodeContext& n) {
  const Value x = n.input(0);
  const Extents axes = n.opset() < 13 ? n.get<Extents>("axes") : n.integers(1);
  return n.unsqueeze(x, to_axes(axes, x->rank() + static_cast<int>(axes.size())));
}

Value transpose(NodeContext& n) {
  const Value x = n.input(0);
  if (const auto order = n.find<Extents>("perm")) return n.transpose(x, to_axes(*order, x->rank()));
  const Axes axes = sequence(0, x->rank());
  return n.transpose(x, {axes.rbegin(), axes.rend()});
}

/// Whether `size` is 1, or else is 0 only where `other` is too. PyTorch's index_add expands its
/// updates to the shape of the target's first row, which has such a size.
bool leaves_unchanged(const Dim& size, const Dim& other) {
  const Atom* atom = size.atom();
  if (!atom || atom->kind != Atom::Min) return false;
  return (atom->left == 1 && exact_div(other, atom->right)) ||
         (atom->right == 1 && exact_div(other, atom->left));
}

Value expand(NodeContext& n) {
  const Value x = n.input(0);
  Shape shape = n.shape(1);
  for (int back = 1; back <= std::min<int>(x->rank(), std::ssize(shape)); ++back) {
    if (leaves_unchanged(shape.end()[-back], x->dim(-back))) shape.end()[-back] = 1;
  }
  return n.broadcast(x, n.broadcast_shape(x->shape(), shape));
}

Value tile(NodeContext& n) {
  const Value x = n.input(0);
  const Shape repeats = n.shape(1);
  if (std::ssize(repeats) != x->rank())
    reject("expected {} repeats, found {}", x->rank(), bracketed(repeats));
  Shape spaced, stretched, tiled;
  for (int axis = 0; axis < x->rank(); ++axis) {
    spaced.insert(spaced.end(), {1, x->dim(axis)});
    stretched.insert(stretched.end(), {repeats[axis], x->dim(axis)});
    tiled.push_back(repeats[axis] * x->dim(axis));
  }
  return n.reshape(n.broadcast(n.reshape(x, spaced), stretched), tiled);
}

Value concat(NodeContext& n) {
  const Values parts = n.all_inputs();
  const int axis = to_axis(n.get<int64_t>("axis"), parts[0]->rank());
  // As in ONNX Runtime, the other axes of a part that adds nothing need not agree. A list that a
  // loop grows often starts as [0, 0].
  Values kept;
  for (const Value part : parts) {
    const bool is_alike = part->rank() == parts[0]->rank() && part->dtype() == parts[0]->dtype();
    if (!is_alike) return n.concat(parts, axis);  // Which refuses them.
    if (part->dim(axis) != 0) kept.push_back(part);
  }
  return kept.empty() ? parts[0] : n.concat(kept, axis);
}

Shape split_lengths(NodeContext& n, const Dim& total) {
  Shape stated =
      n.has_input(1) ? n.dims(1) : to_shape(n.find<Extents>("split").value_or(Extents()));
  if (!stated.empty()) return stated;
  const int count = std::max(n.output_count(), 1);
  if (!n.find<int64_t>("num_outputs"))
    return Shape(count, n.divide_evenly(total, count, "the parts must divide the axis"));
  Shape lengths(count, ceil_div(total, count));
  lengths.back() = total - lengths[0] * (count - 1);
  return lengths;
}

Outputs split_axis(NodeContext& n) {
  const Value x = n.input(0);
  const int axis = to_axis(n.integer("axis", 0), x->rank());
  Values parts;
  Dim start = 0;
  for (const Dim& length : split_lengths(n, x->dim(axis))) {
    n.require(Check::AtMost, 0, length, "a part's length must be at least zero");
    parts.push_back(n.slice(x, axis, start, length));
    start += length;
  }
  n.require(Check::Equal, start, x->dim(axis), "the parts must add up to the axis");
  return parts;
}

Value depth_to_space(NodeContext& n) {
  const Formula x = n(n.input(0, 4));
  const Dim block = n.positive("blocksize"), batch = x->dim(0), height = x->dim(2),
            width = x->dim(3);
  const Dim channels =
      n.divide_evenly(x->dim(1), block * block, "the block must divide the channels");
  const Formula blocks =
      n.choice("mode", {"DCR", "CRD"}) == "DCR"
          ? x.reshape({batch, block, block, channels, height, width}).transpose({0, 3, 4, 1, 5, 2})
          : x.reshape({batch, channels, block, block, height, width}).transpose({0, 1, 4, 2, 5, 3});
  return blocks.reshape({batch, channels, height * block, width * block});
}

Value space_to_depth(NodeContext& n) {
  const Formula x = n(n.input(0, 4));
  const Dim block = n.positive("blocksize"), batch = x->dim(0), channels = x->dim(1);
  const Dim height = n.divide_evenly(x->dim(2), block, "the block must divide the height"),
            width = n.divide_evenly(x->dim(3), block, "the block must divide the width");
  const bool is_depth_last = n.choice("mode", {"DCR", "CRD"}) == "DCR";
  return x.reshape({batch, channels, height, block, width, block})
      .transpose(is_depth_last ? Axes{0, 3, 5, 1, 2, 4} : Axes{0, 1, 3, 5, 2, 4})
      .reshape({batch, block * block * channels, height, width});
}

const Registration kReshapeConcatSplitOperators([](Domains& to) {
  to.standard.add("Reshape", 5, reshape);
  to.standard.add("Flatten", 1, flatten);
  to.standard.add("Squeeze", 1, squeeze);
  to.standard.add("Unsqueeze", 1, unsqueeze);
  to.standard.add("Transpose", 1, transpose);
  to.standard.add("Expand", 8, expand);
  to.standard.add("Tile", 6, tile);
  to.standard.add("Concat", 4, concat);
  to.standard.add("Split", 2, split_axis);
  to.standard.add("DepthToSpace", 1, depth_to_space);
  to.standard.add("SpaceToDepth", 1, space_to_depth);
});

}  // namespace
}  // namespace kiln
