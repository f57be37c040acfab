#pragma once

#include <map>
#include <optional>

#include "kernel/indexing.h"
#include "targets/cpu/elements.h"
#include "targets/cpu/tile.h"

namespace kiln::cpu {

/// The variables of a kernel, and which of them span a tile.
struct TileLayout {
  static constexpr int kNone = -1;

  Coordinates variables;
  int outer = 0;  ///< How many come before the columns of its reductions.
  int row = kNone, lane = kNone;
  bool has_whole_rows = false;  ///< Whether one tile spans all the columns.
};

/// Elements in memory: that at row r and lane l of a tile is
/// start[r] + indices[r, l] + r * pitch + l * step.
struct Access {
  plan::Address address;
  DType dtype;
  Register start, indices, pitch, step;
  bool by_row, by_lane;
};

/// Float32 work that is not emitted yet, so that more can join it: `first`, taken through some
/// links or else through one function.
struct Chain {
  static constexpr size_t kMostLinks = 12;
  struct Step {
    ScalarOp function;
    bool is_reversed;
    Register operand;
    std::optional<HardSwish> hard_swish = {};
  };

  Register first;
  std::vector<Step> links = {};
  GridFunction function = nullptr;  ///< Of one operand. There are then no links.

  static bool can_link(ScalarOp function);
  /// A chain does all its work at each element of its result, so `first` must vary as that does.
  static bool covers(const Register& first, const Register& operand) {
    return first.dtype == DType::F32 && first.by_lane && (first.by_row || !operand.by_row);
  }
};

/// Appends operations on registers to a program.
class TileBuilder {
 public:
  explicit TileBuilder(TileLayout tiling);

  TileProgram program;
  Operations* out = nullptr;  ///< Where they go.

  Register number(DType held, double value);
  /// A function of sizes alone.
  Register size(const Dim& value);
  Register variable(int position);
  Register apply(ScalarOp function, const std::vector<Register>& operands);
  /// function(a, b), where that can be a link.
  Chain link(ScalarOp function, Chain a, Chain b);
  /// `x` must vary by lane.
  Chain link(const HardSwish& hard_swish, const Chain& x);
  Register finish(const Chain& chain);
  /// Finishes it in memory, where lanes are neighbours.
  void store(const Access& to, const Chain& chain);
  /// Through the type `stored`, and then read back as if those bits were `read_as`.
  Register convert(Register x, DType stored, DType read_as);
  Register cast(const Register& x, DType dtype) { return convert(x, dtype, dtype); }
  /// To the nearest value of the type `quantised`, and then to `held`.
  Register saturate(const Register& x, DType quantised, DType held);

  /// Zero where the guard is false.
  Register load(const Access& from, std::optional<Register> guard, DType held);
  void store(const Access& to, const Register& x, Converter put);
  /// `x` as a coordinate, or -1. Calls `refuse(index, extent)` for a bad one whose guard is true.
  Register lookup(const Register& x, const Register& extent, bool wraps,
                  std::optional<Register> guard, std::function<void(int64_t, int64_t)> refuse);
  /// Sets the frame's flag if float16 cannot hold an element. Infinities and NaNs count unless
  /// `may_be_infinite`.
  void check_overflow(const Register& x, bool may_be_infinite);
  /// Over the columns, from `neutral`. Sums of floats are float64.
  Register fold(TileProgram::Phase& phase, ScalarOp function, const Register& x,
                const Register& neutral);

 protected:
  const TileLayout tiling_;

 private:
  Register make(DType dtype, bool by_row, bool by_lane);
  Register apply(GridFunction call, DType result_type, const std::vector<Register>& operands);
  /// `chain` with one more link.
  Chain extended(Chain chain, const Chain::Step& step);
  /// `target(tile)` gives the grid for the result, which varies as `shape` does.
  void emit(const Chain& chain, const Register& shape, const auto& target);
  Register converted(const Register& x, DType dtype, Converter put);
  /// A function that finds the access's elements in a tile.
  auto locator_of(const Access& access) const;

  // Each of these is set up once. A number goes by its bits.
  std::map<std::pair<DType, uint64_t>, Register> numbers_;
  std::vector<std::pair<Dim, Register>> sizes_;
};

}  // namespace kiln::cpu
