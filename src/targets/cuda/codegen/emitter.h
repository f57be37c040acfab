#pragma once

#include "kernel/epilogue_map.h"
#include "targets/cuda/codegen/parameters.h"
#include "targets/cuda/codegen/traversal.h"

namespace kiln::cuda {

/// Whether it is a literal whose bits are the parameter `number` and its position. Quantised layers
/// differ in little but their scales, and can then share their code.
bool is_passed_in(const kernel::Kernel& kernel, const kernel::Instruction& instruction);

/// Writes a kernel's instructions as statements, each at most once in a scope. The sizes that they
/// mention are added to the parameters.
class Emitter {
 public:
  /// For code that walks tiles of rows.
  Emitter(const kernel::Kernel& kernel, Parameters& parameters, const Traversal& order);
  /// For code that takes one input from a Fragment, whose vectors may be from several rows.
  Emitter(const kernel::Kernel& kernel, Parameters& parameters, int width,
          const kernel::EpilogueMap& map);
  /// For code in which each variable has a name, by its number.
  Emitter(const kernel::Kernel& kernel, Parameters& parameters, std::vector<std::string> variables);

  /// Writes what these values need. Reductions must have been defined.
  void compute(const std::vector<int>& values) { compute(values, kByItem | kByElement); }
  /// Only as much of that as is the same in every column.
  void compute_for_row(const std::vector<int>& values) { compute(values, of_rows_); }
  /// Gives a reduction its value. Where vectors span rows, that is for the element `e`.
  void define(int value, const std::string& expression);
  void store(const kernel::Store& store, const std::string& pointer);

  /// The value for element e of vector k.
  std::string element(int value) const;
  /// The name of an array that has the value for every element of the tile.
  std::string tile_of(int value);

  void line(const std::string& text);
  /// What is computed between these two is unknown after them.
  void open(const std::string& heading);
  void close();

  const std::string& code() const { return code_; }

 private:
  /// What a value varies with in a thread's tile: the item `k`, the element `e`, both or neither.
  using Variation = unsigned;
  static constexpr Variation kByItem = 1, kByElement = 2;

  void compute(const std::vector<int>& values, Variation most);
  void emit(int value);
  void check_overflow(int value);
  std::string expression(const kernel::Instruction& instruction, Variation variation) const;
  std::string guard(const kernel::Instruction& instruction, Variation variation) const;
  /// An expression of the kernel's in terms of the row, the vector and the element.
  Dim localise(const Dim& dim) const;
  Dim local_expression(const kernel::Instruction& instruction) const;
  /// The offset of a vector's first element, if the rest follow it and it is aligned.
  std::optional<Dim> vector_offset(const Dim& local) const;
  std::string spell_local(const Dim& local) const;
  void follow(const Traversal& order);
  bool reads_fragment(const kernel::Instruction& instruction) const;
  void find_variations();

  const kernel::Kernel& kernel_;
  Parameters& parameters_;
  int width_ = 1;
  Variation of_rows_ = 0;  ///< That of a reduction.
  bool may_lack_columns_ = false;
  std::string has_item_ = "tile.has(k)";
  std::optional<kernel::EpilogueMap> map_;
  Dim row_, vector_, element_;  ///< The first only where it varies within a tile.
  Coordinates variables_, localised_;
  std::vector<std::string> names_;
  std::vector<Variation> variations_;
  std::vector<std::vector<int>> scopes_{1};
  int spare_names_ = 0;
  std::string code_ = kernel_.checks_overflow() ? "  OverflowCheck overflow{overflow_flag};\n" : "";
};

}  // namespace kiln::cuda
