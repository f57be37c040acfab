#include "kernel/domain.h"

#include "support/algorithm.h"

namespace kiln {
namespace {

/// The variables that a reduction adds are numbered from here, apart from the group's own.
constexpr int kFirstNewColumn = 256;

/// The variables in `at`, if each coordinate is a different one that spans its whole axis.
std::optional<Coordinates> plain_variables(const Shape& shape, const Coordinates& at) {
  Coordinates variables;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1 && at[axis] == 0) continue;
    if (extent_of(at[axis]) != shape[axis] || contains(variables, at[axis])) return std::nullopt;
    variables.push_back(at[axis]);
  }
  return variables;
}

/// The group's variables that pick the row `at` of `shape`, if they pick no row twice.
std::optional<Coordinates> variables_of_rows(const Group& group, const Shape& shape,
                                             const Coordinates& at) {
  const auto is_mentioned = [&](const Dim& variable) {
    return std::ranges::any_of(at, [&](const Dim& x) { return x.mentions(variable); });
  };
  Coordinates variables = variables_of(group);
  std::erase_if(variables, std::not_fn(is_mentioned));
  if (product(extents_of(variables)) != product(shape)) return std::nullopt;
  return variables;
}

}  // namespace

const Axes* reduction_axes(Value node) {
  if (const auto* reduce = node->as<op::Reduce>()) return &reduce->axes;
  if (const auto* softmax = node->as<op::Softmax>()) return &softmax->axes;
  if (const auto* norm = node->as<op::Norm>()) return &norm->axes;
  return nullptr;
}

Coordinates variables_of(const Group& group) { return joined(group.rows, group.columns); }

bool can_store(const Group& group, const Element& element, bool is_in_range) {
  const Shape& shape = element.node->shape();
  const auto variables = plain_variables(shape, element.at);
  if (variables) {
    return std::ranges::is_permutation(*variables, group.rows) ||
           std::ranges::is_permutation(*variables, variables_of(group));
  }
  return is_in_range && product(shape) == product(extents_of(variables_of(group))) &&
         expand_remainders(flatten(shape, element.at)) == position_of(variables_of(group));
}

bool adopt_reduction(Group& group, const Element& element, bool is_in_range) {
  const Axes& axes = *reduction_axes(element.node);
  const Shape& shape = element.node->inputs[0]->shape();
  Coordinates row_at = element.at;
  for (const int axis : axes) row_at[axis] = 0;
  auto kept = plain_variables(collapsed(shape, axes), row_at);
  if (!kept && is_in_range) kept = variables_of_rows(group, collapsed(shape, axes), row_at);
  if (!kept) return false;

  Coordinates rows, columns;
  for (const Dim& variable : variables_of(group))
    (contains(*kept, variable) ? rows : columns).push_back(variable);
  if (rows.size() < kept->size() || (group.reduces && rows != group.rows)) return false;

  if (element.node->is<op::Reduce>()) {
    Shape extents = select(shape, axes);
    std::erase(extents, 1);
    if (!group.reduces && columns.empty()) columns = variables_over(extents, kFirstNewColumn);
    if (plain_variables(extents, joined(columns, Coordinates(extents.size()))) != columns)
      return false;
  } else {
    const auto own = plain_variables(select(shape, axes), select(element.at, axes));
    if (!own || !std::ranges::is_permutation(*own, columns)) return false;
  }
  group.rows = rows;
  group.columns = columns;
  group.reduces = true;
  return true;
}

Coordinates reduced_coordinates(const Group& group, Value reduction, Coordinates at) {
  auto column = group.columns.begin();
  for (const int axis : *reduction_axes(reduction))
    at[axis] = reduction->inputs[0]->dim(axis) == 1 ? 0 : *column++;
  return at;
}

}  // namespace kiln
