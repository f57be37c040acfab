#include "targets/cuda/codegen/gemm/tilings.h"

#include <cmath>

#include "support/algorithm.h"
#include "support/arithmetic.h"

namespace kiln::cuda {
namespace {

using WgmmaLayout = shared_layout::WgmmaGemm;

// The times are fitted on an H100, to whole runs of BERT's layers at widths of 384 to 1,024, and to
// the layers of ResNet and MobileNet. Those of 128 x 160 are extrapolated from the two wider tiles.
// Those of split-K in 128 rows are set high, so that only a very long K takes them.
// clang-format off
constexpr auto kTilings = std::to_array<Tiling>({
    // M   N    multicast  split-K  CTAs/SM  K tile  launch  epilogue warps
    {128,  256, 2,         1,       1,       600,    3800},
    {128,  192, 2,         1,       1,       452,    3500},
    {128,  160, 2,         1,       1,       378,    3350},
    {128,  128, 1,         1,       1,       300,    3160},
    {128,  96,  1,         1,       1,       216,    3090},
    {128,  64,  1,         1,       1,       160,    2780},
    {128,  192, 2,         1,       1,       458,    3550,   7},
    {128,  160, 2,         1,       1,       383,    3400,   7},
    {128,  128, 2,         1,       1,       315,    4000,   7},
    {128,  128, 1,         1,       1,       315,    3200,   7},
    {128,  96,  1,         1,       1,       226,    3130,   7},
    {128,  64,  1,         1,       1,       165,    2820,   7},
    {128,  32,  1,         1,       1,       140,    2750,   7},
    {128,  128, 1,         2,       1,       300,    7500},
    {128,  64,  1,         4,       1,       200,    5500},
    {64,   96,  1,         1,       2,       166,    2820},
    {64,   64,  1,         1,       1,       127,    2820},
    {64,   64,  1,         1,       2,       140,    2600},
    {64,   32,  1,         1,       2,       108,    2550},
    {64,   64,  1,         4,       2,       172,    2390},
    {64,   32,  1,         2,       2,       101,    1930},
    {64,   32,  1,         4,       2,       99,     2060},
});
// clang-format on

/// What is added to each tile, to each K tile with a prologue, and to each tile under split-K.
constexpr int kTileTime = 380, kPrologueTime = 250, kSplitKTime = 1000;

int64_t k_tiles_of(const GemmProblem& problem, const Tiling& tiling) {
  const int64_t bytes = problem.call.k.offset() * size_of(problem.call.operand_type);
  return ceil_div(problem.taps * ceil_div(bytes, WgmmaLayout::K_TILE_BYTES), tiling.split_k);
}

int64_t tiles_n_of(const GemmProblem& problem, const Tiling& tiling) {
  return problem.groups * ceil_div(problem.call.n.offset() / problem.groups, tiling.block_n);
}

WgmmaLayout wgmma_layout(const GemmProblem& problem, const Tiling& tiling, int stages,
                         bool b_is_resident) {
  const GemmCall& call = problem.call;
  const bool is_scaled = size_of(call.operand_type) == 1 && is_float(call.result_type);
  const int bytes_per_column = is_scaled ? 2 * size_of(DType::F32) : size_of(call.result_type);
  return {tiling.block_m,
          tiling.block_n,
          problem.halo(tiling),
          stages,
          b_is_resident ? 1 : tiling.shared_taps,
          b_is_resident ? static_cast<int>(k_tiles_of(problem, tiling)) : stages,
          tiling.staging_stages(),
          size_of(tiling.split_k > 1 ? DType::F32 : call.result_type),
          (call.bias ? tiling.block_n : 2) * bytes_per_column};
}

/// With a resident B, they come in multiples of the tiles in a row, so that each keeps to its
/// columns.
int64_t most_clusters(const GemmProblem& problem, const Tiling& tiling, const Gpu& gpu) {
  const bool is_resident = problem.pipeline_for(tiling, gpu).b_is_resident;
  const int64_t unit = is_resident ? tiles_n_of(problem, tiling) : 1;
  return std::max<int64_t>(gpu.sms / tiling.cluster() / unit, 1) * unit;
}

/// The tiling's time for a K tile. Where taps share A and each brings its own B, an H100 takes no
/// less for a narrow tile than for one of about 100 columns.
int k_tile_time(const GemmProblem& problem, const Tiling& tiling, const Gpu& gpu) {
  constexpr int kLeastTimeOfATap = 240;
  const bool has_floor = tiling.shared_taps > 1 && !problem.pipeline_for(tiling, gpu).b_is_resident;
  return std::max(tiling.k_tile_time, has_floor ? kLeastTimeOfATap : 0);
}

/// How long the epilogue warps take for a tile, while the next one is multiplied.
int epilogue_time(const GemmProblem& problem, const Tiling& tiling) {
  constexpr int kFixedTime = 600, kTimePerColumn = 13;  // For 128 rows.
  const int time = (kFixedTime + kTimePerColumn * tiling.block_n) * tiling.block_m / 128;
  return time * problem.effort / (tiling.has_wide_epilogue() ? 2 : 1);
}

bool can_use(const GemmProblem& problem, const Tiling& tiling, const Gpu& gpu) {
  constexpr int kFewestStages = 3;
  // A prologue needs registers beside the accumulators. So does the slow path for zero padding,
  // which more warps do not leave.
  constexpr int kWidestWithRegisters = 128;
  const bool needs_registers =
      problem.has_prologue || (problem.is_zero_padded && tiling.has_wide_epilogue());
  if (problem.middle > 0) {
    return tiling.block_m == 128 && tiling.block_n == 128 && tiling.cluster() == 1 &&
           tiling.has_wide_epilogue();
  }
  return problem.pipeline_for(tiling, gpu).count >= kFewestStages &&
         (!needs_registers || tiling.block_n <= kWidestWithRegisters) &&
         (tiling.split_k == 1 || (problem.can_split_k && is_float(problem.call.result_type))) &&
         tiling.block_n / problem.parts % std::lcm(problem.box_of_b(tiling), problem.block) == 0;
}

/// A K tile takes as long as the tensor cores or TMA need for it. Shared taps spare TMA most of A,
/// and give both the halo's rows to do.
Tiling with_shared_taps(const GemmProblem& problem, const Tiling& plain, const Gpu& gpu) {
  constexpr double kGatheredRowTime = 1.8, kRowTime = 1.2;  // In nanoseconds, on an H200.
  constexpr double kLeastGain = 1.1;
  if (plain.block_m < 128 || plain.split_k > 1 || problem.middle > 0) return plain;
  const auto time_of = [&](const Tiling& tiling, int multiplying) {
    const int halo = problem.halo(tiling);
    const bool loads_b = !problem.pipeline_for(tiling, gpu).b_is_resident;
    const double loading = kGatheredRowTime * (tiling.block_m + halo) / tiling.shared_taps +
                           (loads_b ? kRowTime * tiling.block_n / tiling.multicast : 0);
    return std::max<double>(loading, multiplying) *
           (1 + halo / static_cast<double>(problem.line.likely_width));
  };
  // The floor of k_tile_time() would hide how much faster it is to share four taps than two. So it
  // only decides whether to share at all.
  const auto without_floor = [&](const Tiling& x) { return time_of(x, x.k_tile_time); };
  Tiling best = plain;
  for (Tiling next = plain; ++next.shared_taps <= problem.line.taps;) {
    if (problem.halo(next) > problem.line.most_halo) break;
    if (problem.line.taps % next.shared_taps != 0 || !can_use(problem, next, gpu)) continue;
    if (without_floor(next) < without_floor(best)) best = next;
  }
  const double gain = without_floor(plain) / time_of(best, k_tile_time(problem, best, gpu));
  return gain > kLeastGain ? best : plain;
}

}  // namespace

std::string Tiling::name() const {
  return fmt::format("{}x{}{}{}{}{}", block_m, block_n,
                     split_k > 1 ? fmt::format("/{}", split_k) : "", multicast > 1 ? "s" : "",
                     ctas_per_sm > 1 ? "c" : "", has_wide_epilogue() ? "e" : "");
}

std::span<const Tiling> all_tilings() { return kTilings; }

GemmProblem::Stages GemmProblem::pipeline_for(const Tiling& tiling, const Gpu& gpu) const {
  constexpr int kMostStages = 12, kFewestResidentStages = 4;
  constexpr int kMostResidentTilesN = 8, kMostResidentKTiles = 64;
  constexpr int kReservedBytes = 1024;  // The driver takes these for each CTA.
  const int budget =
      (gpu.features.shared_bytes + kReservedBytes) / tiling.ctas_per_sm - kReservedBytes;
  const int64_t k_tiles = k_tiles_of(*this, tiling);
  const auto bytes_with = [&](int stages, bool is_resident) {
    return wgmma_layout(*this, tiling, stages, is_resident).bytes;
  };
  const bool is_resident = middle == 0 && tiling.block_m == 128 && tiling.cluster() == 1 &&
                           (call.batch == 1 || call.b.batch_stride == 0) &&
                           tiles_n_of(*this, tiling) <= kMostResidentTilesN &&
                           k_tiles <= kMostResidentKTiles &&
                           bytes_with(kFewestResidentStages, true) <= budget;
  int stages = 0;
  while (stages < kMostStages && bytes_with(stages + 1, is_resident) <= budget) ++stages;
  return {is_resident, stages, static_cast<int>(round_up(bytes_with(stages, is_resident), 1024))};
}

std::vector<Tiling> GemmProblem::usable_tilings(const Gpu& gpu) const {
  std::vector<Tiling> usable;
  for (const Tiling& tiling : kTilings) {
    if (can_use(*this, tiling, gpu)) usable.push_back(with_shared_taps(*this, tiling, gpu));
  }
  return usable;
}

Dim GemmProblem::rows(const Tiling& tiling) const {
  return halo(tiling) == 0 ? call.m : call.m + floor_div(call.m, line.width) * halo(tiling);
}

int GemmProblem::box_of_b(const Tiling& tiling) const {
  return call.b.is_column_major ? tiling.block_n / std::max(tiling.multicast, parts) : 64;
}

Dim GemmProblem::tiles(const Tiling& tiling) const {
  const int64_t tiles_n = middle > 0 ? 1 : tiles_n_of(*this, tiling);
  return call.batch * ceil_div(ceil_div(rows(tiling), tiling.block_m) * tiles_n, tiling.multicast);
}

Dim GemmProblem::blocks(const Tiling& tiling, const Gpu& gpu) const {
  const Dim all = tiles(tiling);
  return (tiling.split_k > 1 ? all : minimum(all, most_clusters(*this, tiling, gpu))) *
         tiling.cluster();
}

Dim GemmProblem::time(const Tiling& tiling, const Gpu& gpu) const {
  const int64_t k_tiles = k_tiles_of(*this, tiling);
  const Dim waves = ceil_div(tiles(tiling), most_clusters(*this, tiling, gpu));
  if (middle > 0) {
    const int64_t panels = ceil_div(middle, 64), tiles_n = tiles_n_of(*this, tiling);
    const int64_t first = k_tiles * tiling.k_tile_time * panels / 2 + kTileTime;
    return tiling.launch_time + first +
           waves * std::max(first + tiles_n * (panels * tiling.k_tile_time + kTileTime),
                            tiles_n * epilogue_time(*this, tiling));
  }
  const int64_t wave_time =
      k_tiles * (k_tile_time(*this, tiling, gpu) + (has_prologue ? kPrologueTime : 0)) + kTileTime +
      (tiling.split_k > 1 ? kSplitKTime : 0);
  // The consumers wait for the epilogue of each tile but the last, with which they help.
  const int64_t waiting = std::max<int64_t>(epilogue_time(*this, tiling) - wave_time, 0);
  const int loaded_rows = tiling.block_m * tiling.multicast / tiling.shared_taps +
                          (pipeline_for(tiling, gpu).b_is_resident ? 0 : tiling.block_n);
  const int64_t loaded_bytes = WgmmaLayout::K_TILE_BYTES * k_tiles * tiling.split_k * loaded_rows;
  return tiling.launch_time + maximum(waves * (wave_time + waiting) - waiting,
                                      tiles(tiling) * (loaded_bytes / gpu.costs.l2_bytes));
}

std::vector<Tiling> GemmProblem::shortlist(const Gpu& gpu, int kinds_of_layer) const {
  constexpr int64_t kFewestRows = 48, kManyRows = 100'000;
  const std::vector<Tiling> usable = usable_tilings(gpu);
  // times[sample][tiling], at an M that grows by a quarter each time.
  std::vector<std::vector<double>> times;
  GemmProblem sample = *this;
  sample.line.width = line.likely_width;
  const int64_t fewest = std::clamp<int64_t>(call.m.with_every_symbol_at(1), kFewestRows, 1 << 20);
  for (int64_t m = fewest; m < std::max(kManyRows, 128 * fewest); m += m / 4) {
    sample.call.m = call.m.constant().value_or(m);
    sample.call.batch = call.batch.constant().value_or(m / kFewestRows);
    times.push_back(mapped(usable, [&](const Tiling& tiling) {
      return static_cast<double>(sample.time(tiling, gpu).offset());
    }));
  }
  // Each round adds the tiling that saves the most, as a share of the time at each size.
  constexpr double kLeastGainPerKind = 0.0004;
  const double least_gain = kLeastGainPerKind * std::max(kinds_of_layer, 8);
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
    if (usable.empty() || gains[winner] < least_gain) return chosen;
    chosen.push_back(usable[winner]);
    for (size_t s = 0; s < times.size(); ++s) best[s] = std::min(best[s], times[s][winner]);
  }
}

}  // namespace kiln::cuda
