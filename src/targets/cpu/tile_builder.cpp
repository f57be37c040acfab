#include "targets/cpu/tile_builder.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "ir/overflow.h"
#include "ir/scalar_math.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "targets/cpu/place.h"

namespace kiln::cpu {
namespace {

char* byte_at(const Grid& grid, DType dtype, int64_t row, int64_t lane = 0) {
  return static_cast<char*>(grid.data) + (row * grid.pitch + lane * grid.by_lane) * size_of(dtype);
}

/// Calls `visit(lanes, truth)` for each run of lanes in which a guard is the same.
template <class Visit>
void for_each_run(const float* guard, bool by_lane, int64_t lanes, const Visit& visit) {
  for (int64_t first = 0, last = 0; first < lanes; first = last) {
    for (last = by_lane ? first + 1 : lanes; last < lanes && guard[last] == guard[first];) ++last;
    visit(Range{first, last}, guard[first] != 0);
  }
}

/// As one row, if the rows of `x` follow each other.
Extent flattened(const Grid& x, Extent extent) {
  return x.by_lane && x.pitch == extent.lanes ? Extent{1, extent.rows * extent.lanes} : extent;
}

template <class Total, class T>
void merge(ScalarOp function, const Grid totals, const Grid x, Extent extent) {
  const auto merge_by = [&](const auto& join) {
    for (int64_t row = 0; row < extent.rows; ++row) {
      auto* const own = totals.row<Total>(row);
      const T* const values = x.row<T>(row);
      if (totals.by_lane) {
        for (int64_t i = 0; i < extent.lanes; ++i) own[i] = join(own[i], values[i * x.by_lane]);
      } else {
        Total total = *own;
        for (int64_t i = 0; i < extent.lanes; ++i) total = join(total, values[i * x.by_lane]);
        *own = total;
      }
    }
  };
  // The commonest are spelled out, so that they are inlined. An ArgMax folds integers.
  if (std::is_floating_point_v<T> && function == ScalarOp::Add)
    return merge_by([](Total a, Total b) { return a + b; });
  if (std::is_integral_v<T> && function == ScalarOp::Max)
    return merge_by([](Total a, Total b) { return std::max(a, b); });
  if (std::is_integral_v<T> && function == ScalarOp::Min)
    return merge_by([](Total a, Total b) { return std::min(a, b); });
  merge_by([=](Total a, Total b) { return apply_scalar<Total>(function, a, b, 0); });
}

}  // namespace

TileBuilder::TileBuilder(TileLayout tiling) : tiling_(std::move(tiling)) {
  program.variables = static_cast<int>(tiling_.variables.size());
}

Register TileBuilder::make(DType dtype, bool by_row, bool by_lane) {
  constexpr int kLine = 64;
  const int64_t bytes = size_of(dtype) * (by_lane ? kTileElements : by_row ? kMostTileRows : 1);
  const int64_t offset = round_up(program.bytes, std::min<int64_t>(bytes, kLine));
  program.bytes = offset + bytes;
  return {program.registers++, dtype, by_row, by_lane, offset};
}

Register TileBuilder::number(DType held, double value) {
  const auto [entry, is_new] = numbers_.try_emplace({held, std::bit_cast<uint64_t>(value)});
  if (!is_new) return entry->second;
  const Register result = entry->second = make(held, false, false);
  program.setup.emplace_back([=, put = converter(DType::F64, held)](Tile& tile) {
    put(&value, 1, tile.fresh(result).data, 1, 1);
  });
  return result;
}

Register TileBuilder::size(const Dim& value) {
  const auto found = std::ranges::find(sizes_, value, &std::pair<Dim, Register>::first);
  if (found != sizes_.end()) return found->second;
  const Register result = sizes_.emplace_back(value, make(DType::I64, false, false)).second;
  program.setup.emplace_back(
      [=](Tile& tile) { *tile.fresh(result).row<int64_t>(0) = tile.frame(value); });
  return result;
}

Register TileBuilder::variable(int position) {
  const Register result = make(DType::I64, position == tiling_.row, position == tiling_.lane);
  out->emplace_back([=](Tile& tile) {
    auto* values = tile.fresh(result).row<int64_t>(0);
    const auto [rows, lanes] = tile.extent_of(result);
    std::iota(values, values + rows * lanes, tile.at[position]);
  });
  return result;
}

Register TileBuilder::apply(ScalarOp function, const std::vector<Register>& operands) {
  const DType held = operands.back().dtype;
  return apply(grid_function(function, held), traits_of(function).is_predicate ? DType::F32 : held,
               operands);
}

bool Chain::can_link(ScalarOp function) {
  using enum ScalarOp;
  return contains(std::array{Add, Sub, Mul, Div, Min, Max}, function);
}

Chain TileBuilder::link(ScalarOp function, Chain a, Chain b) {
  constexpr auto covers = Chain::covers;
  const bool may_swap =
      function == ScalarOp::Add || function == ScalarOp::Mul || function == ScalarOp::Sub;
  const bool is_reversed = may_swap && covers(b.first, a.first) &&
                           (!covers(a.first, b.first) || b.links.size() > a.links.size());
  if (is_reversed) std::swap(a, b);
  if (!covers(a.first, b.first)) return {apply(function, {finish(a), finish(b)})};
  return extended(a, {function, is_reversed, finish(b)});
}

Chain TileBuilder::link(const HardSwish& hard_swish, const Chain& x) {
  return extended(x, {ScalarOp::Mul, false, number(DType::F32, 1), hard_swish});
}

Chain TileBuilder::extended(Chain chain, const Chain::Step& step) {
  if (chain.function || chain.links.size() == Chain::kMostLinks) chain = {finish(chain)};
  chain.links.push_back(step);
  return chain;
}

void TileBuilder::emit(const Chain& chain, const Register& shape, const auto& target) {
  out->emplace_back([=, run = vector_kernels().run_chain](Tile& tile) {
    const Grid to = target(tile), first = tile[chain.first];
    Extent extent = tile.extent_of(shape);
    const auto is_dense = [&](const Grid& x) { return x.pitch == (x.by_lane ? extent.lanes : 0); };
    bool is_one_row = to.by_lane && is_dense(to) && is_dense(first);
    std::array<Link, Chain::kMostLinks> links;
    for (size_t i = 0; i < chain.links.size(); ++i) {
      const auto& [function, is_reversed, operand, hard_swish] = chain.links[i];
      links[i] = {function, is_reversed, tile[operand], hard_swish ? &*hard_swish : nullptr};
      is_one_row &= is_dense(links[i].operand);
    }
    if (is_one_row) extent = {1, extent.rows * extent.lanes};
    if (chain.function) return chain.function(to, {first}, extent);
    run(to, first, {links.data(), chain.links.size()}, extent);
  });
}

Register TileBuilder::finish(const Chain& chain) {
  if (chain.function) return apply(chain.function, DType::F32, {chain.first});
  if (chain.links.empty()) return chain.first;
  const Register result = make(DType::F32, chain.first.by_row, chain.first.by_lane);
  emit(chain, result, [=](Tile& tile) { return tile.fresh(result); });
  return result;
}

Register TileBuilder::apply(GridFunction call, DType result_type,
                            const std::vector<Register>& operands) {
  const Register result = make(result_type, std::ranges::any_of(operands, &Register::by_row),
                               std::ranges::any_of(operands, &Register::by_lane));
  out->emplace_back([=](Tile& tile) {
    const Extent extent = tile.extent_of(result);
    std::array<Grid, 3> grids;
    bool is_one_row = extent.rows > 1;
    for (size_t i = 0; i < operands.size(); ++i) {
      const Grid& grid = grids[i] = tile[operands[i]];
      is_one_row &=
          grid.pitch == (grid.by_lane || (extent.lanes == 1 && grid.pitch != 0) ? extent.lanes : 0);
    }
    if (!is_one_row) return call(tile.fresh(result), grids, extent);
    for (Grid& grid : grids) grid.by_lane = grid.pitch != 0;
    call(tile.fresh(result), grids, {1, extent.rows * extent.lanes});
  });
  return result;
}

Register TileBuilder::converted(const Register& x, DType dtype, Converter put) {
  const Register result = make(dtype, x.by_row, x.by_lane);
  out->emplace_back([=](Tile& tile) {
    const Grid source = tile[x], target = tile.fresh(result);
    const auto [rows, lanes] = flattened(source, tile.extent_of(result));
    for (int64_t row = 0; row < rows; ++row)
      put(byte_at(source, x.dtype, row), source.by_lane, byte_at(target, dtype, row), 1, lanes);
  });
  return result;
}

Register TileBuilder::convert(Register x, DType stored, DType read_as) {
  for (const auto& [from, to] :
       {std::pair(x.dtype, stored), std::pair(read_as, held_as(read_as))}) {
    if (from != to) x = converted(x, to, converter(from, to));
  }
  x.dtype = held_as(read_as);
  return x;
}

Register TileBuilder::saturate(const Register& x, DType quantised, DType held) {
  return converted(converted(x, quantised, saturator(quantised)), held, converter(quantised, held));
}

auto TileBuilder::locator_of(const Access& access) const {
  return
      [access, row = tiling_.row, lane = tiling_.lane, size = size_of(access.dtype)](Tile& tile) {
        const int64_t pitch = integer_in(tile[access.pitch]), step = integer_in(tile[access.step]);
        const int64_t origin = (access.by_row ? tile.at[row] * pitch : 0) +
                               (access.by_lane ? tile.at[lane] * step : 0);
        return Place{tile.frame.at(access.address),
                     tile[access.start],
                     tile[access.indices],
                     origin,
                     pitch,
                     step,
                     size};
      };
}

Register TileBuilder::load(const Access& from, std::optional<Register> guard, DType held) {
  const Register truth = guard ? *guard : number(DType::F32, 1);
  const Register result = make(held, from.by_row || truth.by_row, from.by_lane || truth.by_lane);
  const bool may_stay =
      from.dtype == result.dtype && !guard && !from.start.by_row && !from.indices.by_lane;
  out->emplace_back(
      [=, find = locator_of(from), get = converter(from.dtype, result.dtype)](Tile& tile) {
        const Place source = find(tile);
        if (may_stay && (source.step == 0 || source.step == 1)) {
          tile[result] = {source.at(0, 0), source.pitch, source.step == 1};
          return;
        }
        const Grid truths = tile[truth], target = tile.fresh(result);
        const Extent extent = tile.extent_of(result);
        if (!guard && from.dtype == DType::F32 && result.dtype == DType::F32 &&
            (source.indices.by_lane || source.step != 1 || source.start.pitch == 1))
          return source.gather(target, extent);
        const int64_t alike = truths.pitch == 0 ? extent.rows : 1, size = size_of(result.dtype);
        for (int64_t first = 0; first < extent.rows; first += alike) {
          for_each_run(truths.row<float>(first), truths.by_lane, extent.lanes,
                       [&](Range lanes, bool is_true) {
                         for (int64_t row = first; row < first + alike; ++row) {
                           char* to = byte_at(target, result.dtype, row, lanes.first);
                           if (!is_true) {
                             std::memset(to, 0, lanes.size() * size);
                           } else if (!source.indices.by_lane) {
                             get(source.at(row, lanes.first), source.step, to, 1, lanes.size());
                           } else if (from.dtype == DType::F32) {
                             source.gather_run(row, lanes, reinterpret_cast<float*>(to));
                           } else {
                             for (int64_t i = lanes.first; i < lanes.last; ++i, to += size)
                               get(source.at(row, i), 0, to, 1, 1);
                           }
                         }
                       });
        }
      });
  return result;
}

void TileBuilder::store(const Access& to, const Register& x, Converter put) {
  ensure(!to.indices.by_lane, "a store is scattered");
  const bool is_copy = to.dtype == DType::F32 && x.dtype == DType::F32 && !to.start.by_row;
  out->emplace_back(
      [=, find = locator_of(to), copy = grid_function(ScalarOp::Cast, DType::F32)](Tile& tile) {
        const Place target = find(tile);
        const Grid source = tile[x];
        const auto [rows, lanes] = tile.extent_of({.by_row = to.by_row, .by_lane = to.by_lane});
        if (is_copy && target.step == 1)
          return copy({target.at(0, 0), target.pitch, true}, {source}, {rows, lanes});
        if (is_copy && target.pitch == 1 && source.by_lane)
          return vector_kernels().transpose({target.at(0, 0), target.step, true}, source,
                                            {rows, lanes});
        for (int64_t row = 0; row < rows; ++row)
          put(byte_at(source, x.dtype, row), source.by_lane, target.at(row, 0), target.step, lanes);
      });
}

void TileBuilder::store(const Access& to, const Chain& chain) {
  const bool is_work = chain.function || !chain.links.empty();
  if (!is_work || to.start.by_row || to.indices.by_lane || to.by_row != chain.first.by_row ||
      !chain.first.by_lane)
    return store(to, finish(chain), converter(DType::F32, DType::F32));
  emit(chain, chain.first, [find = locator_of(to)](Tile& tile) {
    const Place target = find(tile);
    return Grid{target.at(0, 0), target.pitch, true};
  });
}

void TileBuilder::check_overflow(const Register& x, bool may_be_infinite) {
  const auto overflows = [=](float value) {
    return std::isfinite(value) ? std::fabs(value) >= kHalfOverflow : !may_be_infinite;
  };
  out->emplace_back([=, fold = vector_kernels().fold](Tile& tile) {
    const Grid grid = tile[x];
    auto [rows, lanes] = tile.extent_of(x);
    if (!grid.by_lane) lanes = 1;
    if (grid.pitch == lanes) lanes *= std::exchange(rows, 1);
    for (int64_t row = 0; row < rows; ++row) {
      const float* values = grid.row<float>(row);
      const bool all_fit = fold(ScalarOp::Max, values, lanes) < kHalfOverflow &&
                           fold(ScalarOp::Min, values, lanes) > -kHalfOverflow;
      if (!all_fit && std::any_of(values, values + lanes, overflows)) tile.frame.overflowed = true;
    }
  });
}

Register TileBuilder::lookup(const Register& x, const Register& extent, bool wraps,
                             std::optional<Register> guard,
                             std::function<void(int64_t, int64_t)> refuse) {
  const Register truth = guard ? *guard : number(DType::F32, 1);
  const Register result = make(DType::I64, x.by_row || truth.by_row, x.by_lane || truth.by_lane);
  out->emplace_back([=, refuse = std::move(refuse)](Tile& tile) {
    const Grid indices = tile[x], truths = tile[truth], target = tile.fresh(result);
    const int64_t limit = integer_in(tile[extent]);
    const auto [rows, lanes] = tile.extent_of(result);
    if (indices.pitch == lanes && (indices.by_lane || lanes == 1) &&
        vector_kernels().copy_if_below(indices.row<int64_t>(0), rows * lanes, limit,
                                       target.row<int64_t>(0)))
      return;
    for (int64_t row = 0; row < rows; ++row) {
      if (indices.by_lane && vector_kernels().copy_if_below(indices.row<int64_t>(row), lanes, limit,
                                                            target.row<int64_t>(row)))
        continue;
      for (int64_t i = 0; i < lanes; ++i) {
        const int64_t index = integer_in(indices, row, i);
        const bool is_good = index >= (wraps ? -limit : 0) && index < limit;
        if (!is_good && truths.row<float>(row)[i * truths.by_lane] != 0) refuse(index, limit);
        target.row<int64_t>(row)[i] = !is_good ? -1 : index < 0 ? index + limit : index;
      }
    }
  });
  return result;
}

Register TileBuilder::fold(TileProgram::Phase& phase, ScalarOp function, const Register& x,
                           const Register& neutral) {
  const auto is_kept = [&](int position) {
    return position != TileLayout::kNone && position < tiling_.outer;
  };
  const Register totals = make(x.dtype == DType::F32 ? DType::F64 : x.dtype, is_kept(tiling_.row),
                               is_kept(tiling_.lane));
  phase.start.emplace_back([=, put = converter(neutral.dtype, totals.dtype)](Tile& tile) {
    const auto [rows, lanes] = tile.extent_of(totals);
    put(tile[neutral].data, 0, tile.fresh(totals).data, 1, rows * lanes);
  });
  with_number_type(totals.dtype, [&]<class T>(T) {
    phase.totals.push_back({totals, [=](Tile& tile, const Grid& other) {
                              merge<T, T>(function, tile[totals], other, tile.extent_of(totals));
                            }});
  });
  if (x.dtype != DType::F32) {
    with_number_type(x.dtype, [&]<class T>(T) {
      phase.each.emplace_back(
          [=](Tile& tile) { merge<T, T>(function, tile[totals], tile[x], tile.extent); });
    });
    return totals;
  }
  // Vectors first shrink the tile to a part for each total.
  const Register parts = make(DType::F32, !totals.by_lane, totals.by_lane);
  phase.each.emplace_back([=](Tile& tile) {
    const Grid values = tile[x], partial = tile.fresh(parts);
    if (!values.by_lane || function == ScalarOp::Mul ||
        (totals.by_lane && (totals.by_row || tile.extent.rows == 1)))
      return merge<double, float>(function, tile[totals], values, tile.extent);
    const VectorKernels& kernels = vector_kernels();
    (totals.by_lane ? kernels.fold_columns : kernels.fold_rows)(function, values, tile.extent,
                                                                partial.row<float>(0));
    merge<double, float>(function, tile[totals], partial, tile.extent_of(parts));
  });
  return totals;
}

}  // namespace kiln::cpu
