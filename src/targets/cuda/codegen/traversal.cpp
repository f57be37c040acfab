#include "targets/cuda/codegen/traversal.h"

#include <climits>
#include <cstdlib>
#include <ranges>
#include <utility>

#include "support/algorithm.h"

namespace kiln::cuda {
namespace {

using namespace kernel;

/// The least that memory moves at once.
constexpr int kSectorBytes = 32;

/// A load or a store, with the bytes that it costs each visit if it is strided.
struct Access {
  Dim offset;
  int bytes;
};

/// A small tensor stays in L1 however it is read, and a row's results are few.
std::vector<Access> large_accesses(const Kernel& kernel) {
  constexpr int kMostCachedElements = 4096;
  std::vector<Access> accesses;
  for (const int value : kernel.needed_by(kernel.results(), true)) {
    const Instruction& instruction = kernel.instructions[value];
    const auto* load = instruction.as<Load>();
    if (load && !is_fixed(kernel.inputs[load->input]->type.count(), kMostCachedElements))
      accesses.push_back({load->offset, size_of(instruction.dtype)});
  }
  // L2 has to merge a partial write, where L1 can serve the rest of a sector that was read.
  for (const Store& store : kernel.stores) {
    if (!store.once_per_row) accesses.push_back({store.offset, 2 * size_of(store.output->dtype())});
  }
  return accesses;
}

/// Tells which accesses are strided along one variable.
class Axis {
 public:
  Axis(const Kernel& kernel, Dim variable) : variable_(std::move(variable)) {
    for (const Instruction& instruction : kernel.instructions) {
      const Dim* expression = instruction.expression();
      varies_.push_back(
          (expression && step_of(*expression) != 0) ||
          std::ranges::any_of(instruction.operands, [&](int x) -> bool { return varies_[x]; }));
    }
  }

  bool is_contiguous(const Access& access) const {
    const auto step = step_of(access.offset);
    return step == 1 || step == -1;
  }

  bool is_invariant(const Access& access) const { return step_of(access.offset) == 0; }

  bool is_strided(const Access& access) const {
    const auto step = step_of(access.offset);
    return !step || std::abs(*step) > 1;
  }

  /// Whether each visit has an index of its own.
  bool is_gathered(const Dim& offset) const {
    const auto is_varying_lookup = [&](const Atom& atom) {
      return atom.kind == Atom::Index && atom.id >= kFirstLookup && varies_[atom.id - kFirstLookup];
    };
    return offset.mentions(is_varying_lookup, Dim::Interned::Skip);
  }

  int strided_bytes(const std::vector<Access>& accesses) const {
    int bytes = 0;
    for (const Access& access : accesses) bytes += is_strided(access) ? access.bytes : 0;
    return bytes;
  }

 private:
  static constexpr int kPair = kFirstLookup - 1;

  /// How far an offset moves from one visit to the next, if that is fixed. It looks within a pair
  /// of visits, as a reshape may have cut the axis into short runs.
  std::optional<int64_t> step_of(const Dim& offset) const {
    if (is_gathered(offset)) return std::nullopt;
    if (!offset.mentions(variable_)) return 0;
    const auto pairs = exact_div(extent_of(variable_).value(), 2);
    if (!pairs) return (offset.substitute(variable_, variable_ + 1) - offset).constant();
    const auto at = [&](int second) {
      return expand_remainders(
          offset.substitute(variable_, 2 * Dim::index(kPair, *pairs) + second));
    };
    return (at(1) - at(0)).constant();
  }

  Dim variable_;
  std::vector<bool> varies_;  // For each instruction.
};

/// Of the variables along which some access is contiguous, the one with the fewest strided bytes,
/// and the last among equals.
std::optional<Dim> best_axis(const Kernel& kernel, const Coordinates& variables,
                             const std::vector<Access>& accesses) {
  std::optional<Dim> best;
  int fewest = INT_MAX;
  for (const Dim& variable : variables) {
    const Axis axis(kernel, variable);
    const auto is_contiguous = [&](const Access& access) { return axis.is_contiguous(access); };
    const int bytes = axis.strided_bytes(accesses);
    if (bytes > fewest || std::ranges::none_of(accesses, is_contiguous)) continue;
    best = variable;
    fewest = bytes;
  }
  return best;
}

void move_to_end(Coordinates& variables, const Dim& variable) {
  std::erase(variables, variable);
  variables.push_back(variable);
}

/// Of the kernel's inputs and outputs, apart from masks.
int narrowest_bytes(const Kernel& kernel) {
  int bytes = 8;
  for (const Value node : joined(
           kernel.inputs, mapped(kernel.stores, [](const Store& store) { return store.output; }))) {
    if (node->dtype() != DType::Bool) bytes = std::min(bytes, size_of(node->dtype()));
  }
  return bytes;
}

/// As many elements as fill 16 bytes in the narrowest data, if they divide `count`.
int vector_width(const Kernel& kernel, const Dim& count) {
  int width = std::min(16 / narrowest_bytes(kernel), 8);
  while (!exact_div(count, width)) width /= 2;
  return width;
}

/// Rotary reads more bytes of its tables than it stores, and all heads read the same ones. Where
/// rows are short, such an axis goes next to the rows, so that L1 serves all heads but the first.
void keep_tables_in_l1(Coordinates& outer, const Kernel& kernel, const Dim& row_length,
                       const std::vector<Access>& accesses) {
  constexpr int kLineBytes = 128, kLongestRow = 256;
  const int element_bytes = narrowest_bytes(kernel);
  if (!is_fixed(row_length, kLongestRow) || row_length.offset() * element_bytes < kLineBytes)
    return;
  const auto bytes_shared_along = [&](const Dim& variable) {
    const Axis axis(kernel, variable);
    int bytes = 0;
    for (const Access& access : accesses) bytes += axis.is_invariant(access) ? access.bytes : 0;
    return bytes;
  };
  if (outer.size() < 2) return;
  const auto reversed = std::views::reverse(outer);
  const Dim best = std::ranges::max(reversed, {}, bytes_shared_along);
  if (bytes_shared_along(best) - bytes_shared_along(outer.back()) >= 2 * element_bytes)
    move_to_end(outer, best);
}

}  // namespace

Traversal Traversal::of(const Kernel& kernel) {
  Traversal order{kernel.rows, kernel.columns};
  order.width = vector_width(kernel, order.column_count());
  if (kernel.columns.empty()) return order;

  std::vector<Access> accesses = large_accesses(kernel);
  Dim inner = kernel.columns.back();
  const int strided_bytes = Axis(kernel, inner).strided_bytes(accesses);
  if (strided_bytes == 0) {
    if (kernel.reduces) {
      keep_tables_in_l1(order.rows, kernel, product(extents_of(kernel.columns)), accesses);
    } else if (const Dim length = extent_of(inner).value(); exact_div(length, order.width)) {
      order.columns.pop_back();
      keep_tables_in_l1(order.columns, kernel, length, accesses);
      order.columns.push_back(inner);
    }
    return order;
  }
  const auto best = best_axis(kernel, joined(kernel.rows, kernel.columns), accesses);
  if (best && Axis(kernel, *best).strided_bytes(accesses) < strided_bytes) inner = *best;
  order.spans_rows = contains(kernel.rows, inner);
  move_to_end(order.spans_rows ? order.rows : order.columns, inner);

  const Axis along(kernel, inner);
  std::erase_if(accesses, [&](const Access& access) { return !along.is_strided(access); });
  order.is_scattered = !accesses.empty();
  const Dim length = extent_of(inner).value();
  if (const auto down =
          kernel.reduces
              ? std::nullopt
              : best_axis(kernel, sublist(order.columns, 0, order.columns.size() - 1), accesses)) {
    move_to_end(order.columns, *down);
    move_to_end(order.columns, inner);
    const int sector = kSectorBytes / narrowest_bytes(kernel);
    if (!is_fixed(length, 2 * sector)) order.strip = sector;
  }
  if (order.spans_rows || order.strip > 0 || order.columns != kernel.columns)
    order.width = vector_width(kernel, length);
  // Gathered elements are loaded one by one. The closer a warp's lanes, the fewer lines they touch.
  constexpr int kWidestGathered = 2;
  if (std::ranges::any_of(accesses, [&](const Access& x) { return along.is_gathered(x.offset); }))
    order.width = std::min(order.width, kWidestGathered);
  return order;
}

Shape Traversal::column_extents() const {
  Shape extents = extents_of(columns);
  if (strip == 0) return extents;
  const Dim length = std::exchange(extents.back(), strip);
  extents.insert(extents.end() - 2, ceil_div(length, strip));
  return extents;
}

Dim Traversal::row_count() const {
  return floor_div(product(extents_of(rows)), spans_rows ? width : 1);
}

Dim Traversal::column_count() const {
  return floor_div(product(column_extents()), spans_rows ? 1 : width);
}

Coordinates Traversal::coordinates(const Dim& row, const Dim& column, const Dim& element) const {
  Coordinates at = unflatten(column_extents(), spans_rows ? column : column * width + element);
  if (strip > 0) {
    at.back() += strip * *(at.end() - 3);
    at.erase(at.end() - 3);
  }
  return joined(unflatten(extents_of(rows), spans_rows ? row * width + element : row), at);
}

}  // namespace kiln::cuda
