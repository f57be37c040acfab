#include "targets/cuda/codegen/tilings.h"

#include <cmath>

#include "support/algorithm.h"
#include "support/arithmetic.h"

namespace kiln::cuda {
namespace {

constexpr int kCompactBytes = 113 << 10, kBarrierBytes = 256, kMostStages = 12;

// The times are fitted to whole runs of BERT's layers on an H100, at widths of 384 to 1,024,
// and to the layers of ResNet and MobileNet.
constexpr auto kTilings = std::to_array<Tiling>({
    {128, 256, 2, 1, false, 600, 3800},
    {128, 192, 2, 1, false, 452, 3500},
    {128, 128, 1, 1, false, 300, 3160},
    {128, 96, 1, 1, false, 216, 3090},
    {128, 64, 1, 1, false, 160, 2780},
    {128, 128, 2, 1, false, 315, 4000, 7},
    {128, 128, 1, 1, false, 315, 3200, 7},
    {128, 96, 1, 1, false, 226, 3130, 7},
    {128, 64, 1, 1, false, 165, 2820, 7},
    {128, 32, 1, 1, false, 140, 2750, 7},
    {64, 96, 1, 1, true, 166, 2820},
    {64, 64, 1, 1, false, 127, 2820},
    {64, 64, 1, 1, true, 140, 2600},
    {64, 32, 1, 1, true, 108, 2550},
    {64, 64, 1, 4, true, 172, 2390},
    {64, 32, 1, 2, true, 101, 1930},
    {64, 32, 1, 4, true, 99, 2060},
});
constexpr int kTileTime = 380, kPrologueTime = 250, kSplitTime = 1000,
              kCacheBytesPerNanosecond = 11'000;

/// The most tiles side by side among which b stays. Blocks come in multiples of them.
constexpr int kMostStayingTiles = 8;

int staging_bytes(const Tiling& tiling, DType result) {
  return tiling.stagings() * tiling.rows * (tiling.columns + 8) *
         (tiling.splits > 1 ? 4 : size_of(result));
}

/// Each warpgroup keeps the tile's biases, and for levels its scales.
int term_bytes(const Tiling& tiling, const plan::MatMulCall& call) {
  const bool is_scaled = size_of(call.operand_type) == 1 && is_float(call.result_type);
  const int per_column = is_scaled ? 8 : size_of(call.result_type);
  return tiling.rows / 64 * (call.bias ? tiling.columns : 2) * per_column;
}

int64_t steps_of(const Product& product, const Tiling& tiling) {
  const int64_t bytes = product.call.depth.offset() * size_of(product.call.operand_type);
  return ceil_div(product.taps * ceil_div(bytes, 128), tiling.splits);
}

int64_t tiles_across(const Product& product, const Tiling& tiling) {
  return ceil_div(product.call.columns.offset(), tiling.columns);
}

int64_t most_clusters(const Product& product, const Tiling& tiling, const DeviceInfo& device) {
  const int64_t unit = product.room(tiling).b_stays ? tiles_across(product, tiling) : 1;
  return std::max<int64_t>(device.processors / tiling.cluster() / unit, 1) * unit;
}

/// How long the finishers take for a tile, while the next one is multiplied.
int finishing_time(const Product& product, const Tiling& tiling) {
  const int time = (600 + 13 * tiling.columns) * tiling.rows / 128;
  return time * product.effort / tiling.stagings();
}

}  // namespace

std::string Tiling::name() const {
  return fmt::format("{}x{}{}{}{}{}", rows, columns, splits > 1 ? fmt::format("/{}", splits) : "",
                     sharers > 1 ? "s" : "", is_compact ? "c" : "",
                     has_more_finishers() ? "e" : "");
}

std::span<const Tiling> all_tilings() { return kTilings; }

Product::Room Product::room(const Tiling& tiling) const {
  const int fixed =
      staging_bytes(tiling, call.result_type) + term_bytes(tiling, call) + kBarrierBytes;
  const int left = (tiling.is_compact ? kCompactBytes : kHopperSharedBytes) - fixed;
  const int a = 128 * tiling.rows, b = 128 * tiling.columns;
  const int64_t whole_b = steps_of(*this, tiling) * b;
  const bool b_stays = middle == 0 && tiling.rows == 128 && tiling.cluster() == 1 &&
                       (call.batch == 1 || call.b.batch_stride == 0) &&
                       tiles_across(*this, tiling) <= kMostStayingTiles &&
                       whole_b + 4 * int64_t{a} <= left;
  const int held = b_stays ? static_cast<int>(whole_b) : 0, stage = b_stays ? a : a + b;
  const int stages = std::min((left - held) / stage, kMostStages);
  return {b_stays, stages, static_cast<int>(round_up(fixed + held + stages * stage, 1024))};
}

bool Product::can_use(const Tiling& tiling) const {
  if (middle > 0) return tiling.name() == "128x128e";
  // A prologue needs registers beside the sums.
  return room(tiling).stages >= 3 && (!has_prologue || tiling.columns <= 128) &&
         (tiling.splits == 1 || (can_split && is_float(call.result_type))) &&
         (groups == 1 || call.columns.offset() / groups % tiling.columns == 0) &&
         tiling.columns / parts % std::lcm(box_of_b(tiling), block) == 0;
}

int Product::box_of_b(const Tiling& tiling) const {
  return call.b.is_column_major ? tiling.columns / std::max(tiling.sharers, parts) : 64;
}

Dim Product::tiles(const Tiling& tiling) const {
  return call.batch * ceil_div(call.rows, tiling.rows * tiling.sharers) *
         (middle > 0 ? 1 : tiles_across(*this, tiling));
}

Dim Product::blocks(const Tiling& tiling, const DeviceInfo& device) const {
  const Dim all = tiles(tiling);
  return (tiling.splits > 1 ? all : minimum(all, most_clusters(*this, tiling, device))) *
         tiling.cluster();
}

Dim Product::time(const Tiling& tiling, const DeviceInfo& device) const {
  const int64_t steps = steps_of(*this, tiling);
  const Dim waves = ceil_div(tiles(tiling), most_clusters(*this, tiling, device));
  if (middle > 0) {
    const int64_t panels = ceil_div(middle, 64), across = tiles_across(*this, tiling);
    const int64_t first = steps * tiling.step_time * panels / 2 + kTileTime;
    return tiling.launch_time + first +
           waves * std::max(first + across * (panels * tiling.step_time + kTileTime),
                            across * finishing_time(*this, tiling));
  }
  const int64_t wave_time = steps * (tiling.step_time + (has_prologue ? kPrologueTime : 0)) +
                            kTileTime + (tiling.splits > 1 ? kSplitTime : 0);
  // The multipliers help with the last tile.
  const int64_t waiting = std::max<int64_t>(finishing_time(*this, tiling) - wave_time, 0);
  const int64_t fetched =
      128 * steps * tiling.splits *
      (tiling.rows * tiling.sharers + (room(tiling).b_stays ? 0 : tiling.columns));
  return tiling.launch_time + maximum(waves * (wave_time + waiting) - waiting,
                                      tiles(tiling) * (fetched / kCacheBytesPerNanosecond));
}

Dim Product::library_time(bool has_tail) const {
  constexpr int kLaunchTime = 7000, kTailLaunchTime = 1800, kRows = 64;
  // In a nanosecond: the bytes of operands that it multiplies, and those that memory moves.
  constexpr double kMultiplied = 800'000, kMoved = 3000;
  const auto columns = static_cast<double>(call.columns.offset());
  const int64_t read = taps * call.depth.offset() * size_of(call.operand_type),
                written = call.columns.offset() * size_of(call.result_type);
  // It has no fast kernel for rows that do not start at multiples of 16 bytes.
  const double slowdown = written % 16 == 0 ? 1 : 4;
  const double row_time =
      std::max(slowdown * columns * static_cast<double>(read) / kMultiplied,
               static_cast<double>(read + written) / kMoved) +
      2 * static_cast<double>(has_tail * written + has_prologue * read) / kMoved;
  return kLaunchTime + (has_tail + has_prologue) * kTailLaunchTime +
         ceil_div(call.batch * call.rows, kRows) *
             static_cast<int64_t>(std::ceil(kRows * row_time));
}

std::vector<Tiling> Product::shortlist(const DeviceInfo& device) const {
  std::vector<Tiling> usable;
  for (const Tiling& tiling : kTilings) {
    if (can_use(tiling)) usable.push_back(tiling);
  }
  // times[sample][tiling], at row counts that grow by a quarter each time.
  std::vector<std::vector<double>> times;
  Product sample = *this;
  const int64_t fewest = std::clamp<int64_t>(call.rows.with_every_symbol_at(1), 48, 1 << 20);
  for (int64_t rows = fewest; rows < std::max<int64_t>(100'000, 128 * fewest); rows += rows / 4) {
    sample.call.rows = call.rows.constant().value_or(rows);
    sample.call.batch = call.batch.constant().value_or(rows / 48);
    times.push_back(mapped(usable, [&](const Tiling& tiling) {
      return static_cast<double>(sample.time(tiling, device).offset());
    }));
  }
  // Each round adds the tiling that saves the most, as a share of the time at each size.
  constexpr double kLeastGain = 0.01;
  std::vector<Tiling> chosen;
  std::vector<double> best(times.size(), 1e18);
  for (;;) {
    const auto gains = mapped(sequence(0, static_cast<int>(usable.size())), [&](int i) {
      double gain = 0;
      for (size_t s = 0; s < times.size(); ++s)
        gain += std::max(std::log(best[s] / times[s][i]), 0.0) / static_cast<double>(times.size());
      return gain;
    });
    const size_t winner = std::ranges::max_element(gains) - gains.begin();
    if (usable.empty() || gains[winner] < kLeastGain) return chosen;
    chosen.push_back(usable[winner]);
    for (size_t s = 0; s < times.size(); ++s) best[s] = std::min(best[s], times[s][winner]);
  }
}

}  // namespace kiln::cuda
