// The loops of a generated kernel: which variables span a tile, and how threads share the tiles.

#include <cstring>

#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "targets/cpu/loop_nest.h"
#include "targets/cpu/memory.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {
namespace {

using namespace kernel;

constexpr int kFewLanes = 8, kShortRow = 64, kLeastTile = 256, kFewestSharingRows = 8;
constexpr int64_t kFewTiles = 16, kLeastPart = 16 * kTileElements;

/// With `open_rows_are_few`, an extent that is not known yet makes poor rows.
TileLayout choose_tiling(const Kernel& kernel, bool open_rows_are_few) {
  TileLayout tiling{joined(kernel.rows, kernel.columns)};
  const int count = static_cast<int>(tiling.variables.size());
  tiling.outer = kernel.reduces ? static_cast<int>(kernel.rows.size()) : count;
  const Shape offsets = offsets_of(kernel);
  const auto fitness = [&](int position) {
    const Dim& variable = tiling.variables[position];
    const auto is_next_door = [&](const Dim& offset) { return stride_of(offset, variable) == 1; };
    // What depends on this variable alone, as a bias or a table of indices does, is loaded once for
    // all rows, and so matters least.
    const auto is_large = [&](const Dim& offset) {
      return is_next_door(offset) && mentions_variable(offset - variable);
    };
    const std::pair neighbours(std::ranges::count_if(offsets, is_large),
                               std::ranges::count_if(offsets, is_next_door));
    // A tile of a reduction is best with one axis to keep and one to fold.
    const bool complements = tiling.lane != TileLayout::kNone &&
                             (position < tiling.outer) != (tiling.lane < tiling.outer);
    const Dim extent = extent_of(variable).value();
    bool is_long = !is_less(extent, kFewLanes);
    bool transposes = false;
    if (tiling.lane != TileLayout::kNone) {
      is_long &= extent.is_constant() || !open_rows_are_few;
      // However few they are, rows along which a large operand is dense make the tile a transpose.
      // Short rows as well would leave it too small to pay for its interpretation.
      transposes = neighbours.first > 0 &&
                   !is_less(extent * extent_of(tiling.variables[tiling.lane]).value(), kLeastTile);
    }
    return std::tuple(position != tiling.lane, complements || transposes, is_long || transposes,
                      neighbours, position);
  };
  if (count > 0) tiling.lane = std::ranges::max(sequence(0, count), {}, fitness);
  if (count > 1) tiling.row = std::ranges::max(sequence(0, count), {}, fitness);
  return tiling;
}

/// Work that varies by lane alone is shared between rows, and so are the lines that a transpose
/// reads.
bool wants_many_rows(const Kernel& kernel, const TileLayout& tiling) {
  if (tiling.row == TileLayout::kNone) return false;
  const Dim& lane = tiling.variables[tiling.lane];
  const auto is_awkward = [&](const Dim& offset) {
    return offset.mentions(lane) && stride_of(offset, lane) != 1;
  };
  const auto is_about_lanes = [&](const Instruction& x) {
    return !x.as<Load>() && x.expression() && x.expression()->mentions(lane);
  };
  return tiling.row >= tiling.outer || std::ranges::any_of(offsets_of(kernel), is_awkward) ||
         std::ranges::any_of(kernel.instructions, is_about_lanes);
}

class Generated {
 public:
  Generated(const Kernel& kernel, const Wiring& wiring, TileLayout tiling, bool batch_invariant)
      : tiling_(std::move(tiling)),
        extents_(extents_of(tiling_.variables)),
        most_lanes_(wants_many_rows(kernel, tiling_) ? kShortRow : kTileElements),
        keeps_its_tiles_(batch_invariant && kernel.reduces),
        program_(compile_tiles(kernel, wiring, tiling_)) {
    if (program_.phases.size() < 2) return;
    TileLayout whole = tiling_;
    whole.has_whole_rows = true;
    for_short_rows_ = compile_tiles(kernel, wiring, whole);
  }

  int64_t rows(const TaskFrame& frame) const { return frame(extents_[tiling_.row]); }

  void operator()(const TaskFrame& frame) const {
    thread_local Scratch room;
    auto* const extents = room.room_for<int64_t>(std::ssize(extents_));
    std::ranges::transform(extents_, extents, std::cref(frame));
    const auto length = [&](int position) {
      return position == TileLayout::kNone ? 1 : std::max<int64_t>(extents[position], 1);
    };
    Extent size{};
    const int64_t room_for_lanes = kTileElements / length(tiling_.row) / kShortRow * kShortRow;
    size.lanes = std::min(length(tiling_.lane),
                          keeps_its_tiles_ ? most_lanes_ : std::max(most_lanes_, room_for_lanes));
    // Unless a tile has whole rows, each phase computes its operand again.
    if (for_short_rows_ && !keeps_its_tiles_ && tiling_.lane >= tiling_.outer &&
        length(tiling_.lane) <= kTileElements / kFewestSharingRows)
      size.lanes = length(tiling_.lane);
    size.rows = std::min({length(tiling_.row), kTileElements / size.lanes, kMostTileRows});
    const Loops outer{*this, extents, {0, tiling_.outer}, size},
        inner{*this, extents, {tiling_.outer, std::ssize(extents_)}, size};
    const int64_t passes = inner.count();
    const int64_t cost = passes * size.rows * size.lanes;
    if (const int64_t parts = count_parts(outer.count(), cost); parts > 1)
      return run_in_parts(outer, inner, parts, frame);
    const TileProgram& program = passes == 1 && for_short_rows_ ? *for_short_rows_ : program_;
    share_out(frame.team, outer.count(), cost, [&](Range tiles) {
      Tile tile(program, frame);
      for (int64_t number = tiles.first; number < tiles.last; ++number) {
        outer.move(tile, number);
        for (const TileProgram::Phase& phase : program.phases) {
          tile.run(phase.start);
          inner.run(tile, {0, passes}, phase.each);
          tile.run(phase.finish);
        }
        inner.run(tile, {0, passes}, program.stores);
        tile.run(program.row_stores);
      }
    });
  }

 private:
  /// Over some of the variables, a tile at a time.
  struct Loops {
    const Generated& kernel;
    const int64_t* extents;
    Range positions;
    Extent size;

    int64_t step(int64_t position) const {
      return position == kernel.tiling_.lane  ? size.lanes
             : position == kernel.tiling_.row ? size.rows
                                              : 1;
    }

    int64_t count() const {
      int64_t tiles = 1;
      for (int64_t i = positions.first; i < positions.last; ++i)
        tiles = checked_multiply(tiles, ceil_div(extents[i], step(i)));
      return tiles;
    }

    void move(Tile& tile, int64_t number) const {
      for (int64_t i = positions.last - 1; i >= positions.first; --i) {
        const int64_t extent = extents[i], steps = (extent + step(i) - 1) / step(i);
        tile.at[i] = number % steps * step(i);
        number /= steps;
        if (i == kernel.tiling_.lane) tile.extent.lanes = std::min(size.lanes, extent - tile.at[i]);
        if (i == kernel.tiling_.row) tile.extent.rows = std::min(size.rows, extent - tile.at[i]);
      }
    }

    void run(Tile& tile, Range numbers, const Operations& operations) const {
      for (int64_t number = numbers.first; number < numbers.last && !operations.empty(); ++number) {
        if (number % 1024 == 1023) check_deadline_if_due();
        move(tile, number);
        tile.run(operations);
      }
    }
  };

  /// Few long rows are cut into parts, which threads can share. Their number decides the order of
  /// the sums, so it must not depend on the threads.
  int64_t count_parts(int64_t tiles, int64_t cost) const {
    if (keeps_its_tiles_ || tiles == 0 || tiles >= kFewTiles) return 1;
    return std::min(cost / kLeastPart, 2 * kFewTiles / tiles);
  }

  /// Each phase is a job, which saves the totals of each part. The next job starts by merging them.
  void run_in_parts(const Loops& outer, const Loops& inner, int64_t parts,
                    const TaskFrame& frame) const {
    const int64_t tasks = outer.count() * parts, phases = std::ssize(program_.phases);
    // A total has elements of eight bytes, and varies only along the axes that are kept.
    const int64_t total_size = (tiling_.row < tiling_.outer ? outer.size.rows : 1) *
                               (tiling_.lane < tiling_.outer ? outer.size.lanes : 1);
    size_t most_totals = 0;
    for (const auto& phase : program_.phases)
      most_totals = std::max(most_totals, phase.totals.size());
    thread_local Scratch room;
    auto* const all = room.room_for<int64_t>(phases * tasks * most_totals * total_size);
    const auto saved = [&](int64_t phase, int64_t task, size_t total) {
      return all + ((phase * tasks + task) * most_totals + total) * total_size;
    };
    const auto tile_after = [&](int64_t done, int64_t number) {
      Tile tile(program_, frame);
      outer.move(tile, number);
      for (int64_t i = 0; i < done; ++i) {
        const TileProgram::Phase& phase = program_.phases[i];
        tile.run(phase.start);
        for (size_t k = 0; k < phase.totals.size(); ++k) {
          Grid other = tile[phase.totals[k].value];
          for (int64_t task = number * parts; task < (number + 1) * parts; ++task) {
            other.data = saved(i, task, k);
            phase.totals[k].merge(tile, other);
          }
        }
        tile.run(phase.finish);
      }
      return tile;
    };
    const Range passes{0, inner.count()};
    for (int64_t i = 0; i < phases; ++i) {
      const TileProgram::Phase& phase = program_.phases[i];
      frame.team.run(tasks, [&](int64_t task) {
        Tile tile = tile_after(i, task / parts);
        tile.run(phase.start);
        inner.run(tile, passes.part(task % parts, parts), phase.each);
        for (size_t k = 0; k < phase.totals.size(); ++k) {
          const Register& total = phase.totals[k].value;
          const auto [rows, lanes] = tile.extent_of(total);
          std::memcpy(saved(i, task, k), tile[total].data, rows * lanes * sizeof(*all));
        }
      });
    }
    frame.team.run(program_.stores.empty() ? 0 : tasks, [&](int64_t task) {
      Tile tile = tile_after(phases, task / parts);
      inner.run(tile, passes.part(task % parts, parts), program_.stores);
    });
    // These come last, as they may overwrite an input.
    for (int64_t number = 0; number < outer.count(); ++number)
      tile_after(phases, number).run(program_.row_stores);
  }

  TileLayout tiling_;
  Shape extents_;
  int64_t most_lanes_;
  bool keeps_its_tiles_;  // Whether a row is summed in the same pieces however many rows there are.
  TileProgram program_;
  std::optional<TileProgram> for_short_rows_;  // Its phases share their values.
};

/// Where a tile's rows are tokens, a step of decoding has just one. That gets a tiling of its own.
Task tiled(const Kernel& kernel, const Wiring& wiring, bool batch_invariant) {
  const TileLayout usual = choose_tiling(kernel, false), other = choose_tiling(kernel, true);
  Generated first(kernel, wiring, usual, batch_invariant);
  if (kernel.reduces || batch_invariant || usual.row == other.row) return first;
  return [first, second = Generated(kernel, wiring, other, false)](const TaskFrame& frame) {
    (first.rows(frame) < kFewLanes && first.rows(frame) < second.rows(frame) ? second
                                                                             : first)(frame);
  };
}

}  // namespace

Task lower_generated(TaskBuilder& b, const Kernel& kernel) {
  const std::vector<Kernel> pieces = as_simple_loops(kernel);
  // A value that is only loaded stays in its input, where another store could overwrite it.
  const auto computes_all = [](const Kernel& piece) {
    return std::ranges::all_of(piece.stores, [&](const Store& store) {
      const Instruction& last = piece.instructions[store.value];
      return !last.as<Load>() &&
             (!last.as<Apply>() || last.as<Apply>()->function > ScalarOp::Bitcast);
    });
  };
  if (kernel.stores.size() == 1 || std::ranges::all_of(pieces, computes_all))
    b.allow_overwriting(kernel);
  const Wiring wiring = b.wire(kernel);
  return [all = mapped(pieces, [&](const Kernel& x) {
            return tiled(x, wiring, b.arithmetic.batch_invariant);
          })](const TaskFrame& frame) {
    for (const Task& piece : all) piece(frame);
  };
}

}  // namespace kiln::cpu
