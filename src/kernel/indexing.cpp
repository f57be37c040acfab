#include "kernel/indexing.h"

#include "support/algorithm.h"

namespace kiln {

// Maps each run of axes on its own, where the shapes agree on its bounds. This keeps the
// expressions short, and out of reach of what Dim cannot prove.
Coordinates through_reshape(const Shape& from, const Shape& to, const Coordinates& at) {
  for (size_t length = 2; length < from.size() + to.size(); ++length) {
    for (size_t i = 1; i < length; ++i) {
      const size_t j = length - i;
      if (i >= from.size() || j >= to.size()) continue;
      const Shape head = sublist(from, 0, i), new_head = sublist(to, 0, j);
      if (product(head) != product(new_head)) continue;
      return joined(unflatten(head, flatten(new_head, sublist(at, 0, j))),
                    through_reshape(sublist(from, i, from.size()), sublist(to, j, to.size()),
                                    sublist(at, j, at.size())));
    }
  }
  return unflatten(from, flatten(to, at));
}

Coordinates variables_over(const Shape& shape, int first) {
  return mapped(shape, [&](const Dim& extent) { return Dim::index(first++, extent); });
}

std::optional<Dim> extent_of(const Dim& coordinate) {
  const Atom* atom = coordinate.atom();
  return atom && atom->kind == Atom::Index ? std::optional(atom->left) : std::nullopt;
}

Shape extents_of(const Coordinates& variables) {
  return mapped(variables, [](const Dim& variable) { return extent_of(variable).value(); });
}

bool mentions_variable(const Dim& dim) {
  return dim.mentions([](const Atom& atom) { return atom.has_index; }, Dim::Interned::Skip);
}

Dim flatten(const Shape& shape, const Coordinates& at) {
  Dim position = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) position = position * shape[axis] + at[axis];
  return position;
}

Dim position_of(const Coordinates& variables) { return flatten(extents_of(variables), variables); }

Coordinates unflatten(const Shape& shape, const Dim& position) {
  const Shape strides = strides_of(shape);
  Coordinates at(shape.size());
  bool is_outermost = true;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    at[axis] = floor_div(position, strides[axis]);
    if (!is_outermost) at[axis] = remainder(at[axis], shape[axis]);
    is_outermost = false;
  }
  return at;
}

Coordinates through_view(Value view, const Coordinates& at) {
  const Value operand = view->inputs[0];
  if (view->is<op::Reshape>()) return through_reshape(operand->shape(), view->shape(), at);
  Coordinates source = at;
  for (int axis = 0; axis < view->rank(); ++axis) {
    if (const auto* transpose = view->as<op::Transpose>()) {
      source[transpose->order[axis]] = at[axis];
    } else if (const auto* slice = view->as<op::Slice>()) {
      source[axis] = slice->starts[axis] + at[axis] * slice->steps[axis];
    } else if (operand->dim(axis) == 1) {
      source[axis] = 0;
    }
  }
  return source;
}

std::optional<Dim> joint_stride(const Shape& shape, const Shape& strides, int first, int last) {
  std::optional<Dim> stride;
  Dim span = 1;
  for (int axis = last - 1; axis >= first; --axis) {
    if (shape[axis] == 1) continue;
    if (!stride) stride = strides[axis];
    if (strides[axis] != *stride * span) return std::nullopt;
    span *= shape[axis];
  }
  return stride.value_or(0);
}

Value storage_of(Value value) {
  while (value->is<op::Reshape, op::LaidOut>()) value = value->inputs[0];
  while (value->is<op::Fill>() && value->inputs.size() == 2) value = value->inputs[1];
  return value;
}

StridedView dense_view(Value value) {
  StridedView view{storage_of(value), 0, value->type.strides()};
  for (int axis = 0; axis < value->rank(); ++axis) {
    if (value->dim(axis) == 1) view.strides[axis] = 0;
  }
  return view;
}

Shape strides_by_heads(const Shape& strides) {
  return strides.size() == 3 ? select(strides, {0, 1, 0, 2}) : strides;
}

std::optional<StridedView> strided_view(Value value) {
  constexpr int kMostViews = 8;
  if (value->is<op::LaidOut>()) return dense_view(value);
  const Coordinates variables = variables_over(value->shape());
  Coordinates at = variables;
  for (int views = 0; storage_of(value)->is_view(); ++views) {
    if (views == kMostViews || !std::ranges::all_of(at, is_modest)) return std::nullopt;
    at = through_view(value, at);
    value = value->inputs[0];
  }
  StridedView view{storage_of(value), expand_remainders(flatten(value->shape(), at)), {}};
  for (const Dim& variable : variables) {
    const Dim stride = view.offset.substitute(variable, variable + 1) - view.offset;
    if (mentions_variable(stride)) return std::nullopt;
    view.strides.push_back(stride);
    view.offset = view.offset - stride * variable;
  }
  return mentions_variable(view.offset) ? std::nullopt : std::optional(view);
}

}  // namespace kiln
