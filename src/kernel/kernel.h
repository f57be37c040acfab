#pragma once

#include "kernel/grouping.h"

/// The kernel IR: what a group does for one combination of its variables. Values of 16-bit float
/// type are held as float32, and rounded only by a cast or a store.
namespace kiln::kernel {

struct Literal {
  double value;
  /// By bits, so that 0 is not -0.
  bool operator==(const Literal& other) const;
};

/// An integer that follows from sizes and variables.
struct Index {
  Dim value;
  bool operator==(const Index&) const = default;
};

/// Whether value >= 0.
struct Test {
  Dim value;
  bool operator==(const Test&) const = default;
};

/// An element of an input, or zero where the guard is false.
struct Load {
  int input;
  Dim offset;
  bool operator==(const Load&) const = default;
};

struct Apply {
  ScalarOp function;
  bool operator==(const Apply&) const = default;
};

constexpr int kNoFault = -1;

/// Its operand as a coordinate in [0, extent), which later instructions can use as a variable. One
/// out of range gives -1 and, where the guard is true, raises a fault.
struct Lookup {
  Dim extent;
  bool wraps;  ///< Whether a negative index counts from the end.
  int fault;   ///< Or kNoFault, if the operand is known to be in range.
  bool operator==(const Lookup&) const = default;
};

/// Over the columns.
struct Reduction {
  Reducer reducer;
  bool operator==(const Reduction&) const = default;
};

/// The mean and inverse deviation over the columns, in one pass. Only Normalise reads them.
struct Moments {
  double epsilon;
  bool operator==(const Moments&) const = default;
};

/// (x, moments)
struct Normalise {
  bool operator==(const Normalise&) const = default;
};

constexpr int kNoGuard = -1;

/// The variable numbered kFirstLookup + i is the result of instruction i.
constexpr int kFirstLookup = 1024;

struct Instruction {
  std::variant<Literal, Index, Test, Load, Apply, Lookup, Reduction, Moments, Normalise> op;
  DType dtype;
  std::vector<int> operands;
  int guard = kNoGuard;

  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&op);
  }
  bool applies(ScalarOp function) const { return as<Apply>() && as<Apply>()->function == function; }
  bool loads(int input) const { return as<Load>() && as<Load>()->input == input; }
  bool is_reduction() const { return as<Reduction>() || as<Moments>(); }
  /// The expression in variables that it evaluates, if any.
  const Dim* expression() const;
  /// Its operands, its guard, and the lookups that its expression mentions.
  std::vector<int> dependencies() const;
  bool operator==(const Instruction&) const = default;
};

struct Store {
  Value output;
  int value;
  Dim offset;
  bool once_per_row;
};

/// A gather that may meet a bad index.
struct Fault {
  Value gather;
  Dim extent;
};

struct Kernel {
  Coordinates rows, columns;  ///< A kernel without reductions has only columns.
  bool reduces = false;
  Values inputs;
  std::vector<Instruction> instructions;
  std::vector<Store> stores;
  std::vector<Fault> faults;
  /// Values that count as a float16 overflow if they are not finite, and those that do if they are
  /// finite and too large.
  std::vector<int> must_be_finite, must_fit_half;

  bool checks_overflow() const { return !must_be_finite.empty() || !must_fit_half.empty(); }

  /// The values that it stores, and those that say where.
  std::vector<int> results() const;

  /// Whether what it stores depends on this variable.
  bool varies_with(const Dim& variable) const;

  /// Which instructions `roots` need, in order. Unless `through_reductions`, what a reduction
  /// consumes is left out.
  std::vector<int> needed_by(const std::vector<int>& roots, bool through_reductions) const;
};

Kernel build_kernel(const Group& group, const std::vector<bool>& is_stored);

/// Whether `store` may overwrite `input`: each element is read only by the visit that writes it.
bool can_overwrite(const Kernel& kernel, const Store& store, int input);

/// What a group does, such as "add_layer_norm".
std::string name_of(const Group& group);

}  // namespace kiln::kernel
