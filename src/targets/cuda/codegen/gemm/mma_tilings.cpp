#include "targets/cuda/codegen/gemm/mma_tilings.h"

#include "support/algorithm.h"
#include "support/arithmetic.h"

namespace kiln::cuda {
namespace {

// The rates are fitted on an H200, to the feed-forward layers of BERT-large.
// clang-format off
constexpr auto kMmaTilings = std::to_array<MmaTiling>({
    // M   N    warps  CTAs/SM  K tile  stages  flops
    {128,  256, 2, 4,  1,       128,    4,      4080},
    {128,  128, 2, 2,  2,       64,     4,      3630},
    {128,  64,  2, 2,  2,       128,    3,      3130},
    {64,   128, 2, 2,  2,       128,    3,      3130},
    {128,  32,  4, 1,  2,       128,    3,      2100},
    {64,   64,  2, 2,  2,       128,    3,      2110},
    {64,   32,  2, 2,  2,       128,    6,      1430},
    {32,   32,  2, 2,  2,       128,    6,      1170},
});
// clang-format on

int64_t bytes_along_k(const MmaProblem& problem) {
  return problem.taps * problem.call.k.offset() * size_of(problem.call.operand_type);
}

/// With as long a pipeline as leaves room for the SM's other CTAs.
MmaTiling fitted_to_device(const MmaProblem& problem, MmaTiling tiling, const Gpu& gpu) {
  constexpr int kShortKTile = 64, kLargestWarpTile = 64 * 64;
  const bool has_cp_async = gpu.features.mma_sync;
  // The registers that a K tile passes through leave no room for so many accumulators.
  if (!has_cp_async &&
      tiling.block_m * tiling.block_n * 32 / tiling.threads() == kLargestWarpTile) {
    tiling.warps_n *= 2;
    tiling.ctas_per_sm = 1;
  }
  const int reserved = has_cp_async ? 1024 : 0;  // From sm_80 on, the driver takes these per CTA.
  const int budget = (gpu.features.shared_bytes + reserved) / tiling.ctas_per_sm - reserved;
  const auto stages_that_fit = [&] { return budget / problem.layout(tiling).stage_bytes; };
  if (tiling.k_tile_bytes > kShortKTile &&
      (stages_that_fit() < (has_cp_async ? 3 : 2) || bytes_along_k(problem) <= kShortKTile)) {
    tiling.k_tile_bytes = kShortKTile;
    tiling.flops -= tiling.flops / 10;  // It has twice the barriers.
  }
  const int64_t useful = ceil_div(bytes_along_k(problem), tiling.k_tile_bytes);
  const auto most = std::min<int64_t>({tiling.stages, stages_that_fit(), useful});
  tiling.stages = has_cp_async ? static_cast<int>(std::max<int64_t>(most, 2)) : 2;
  if (problem.layout(tiling).bytes > budget) tiling.ctas_per_sm = 1;
  return tiling;
}

}  // namespace

std::string MmaTiling::name() const { return fmt::format("{}x{}m", block_m, block_n); }

std::span<const MmaTiling> all_mma_tilings() { return kMmaTilings; }

bool an_mma_tiling_holds(int parts, int64_t block) {
  constexpr int kWidestOnEveryDevice = 128;
  return kWidestOnEveryDevice / parts % block == 0;
}

shared_layout::MmaGemm MmaProblem::layout(const MmaTiling& tiling) const {
  return {tiling.block_m, tiling.block_n, tiling.k_tile_bytes, tiling.stages,
          size_of(call.result_type)};
}

std::vector<MmaTiling> MmaProblem::usable_tilings(const Gpu& gpu) const {
  std::vector<MmaTiling> usable =
      mapped(kMmaTilings, [&](const MmaTiling& x) { return fitted_to_device(*this, x, gpu); });
  std::erase_if(usable, [&](const MmaTiling& x) {
    return layout(x).bytes > gpu.features.shared_bytes || x.block_n / parts % block != 0;
  });
  return usable;
}

Dim MmaProblem::tiles(const MmaTiling& tiling) const {
  const int64_t tiles_n = groups * ceil_div(call.n.offset() / groups, tiling.block_n);
  return call.batch * ceil_div(call.m, tiling.block_m) * tiles_n;
}

Dim MmaProblem::time(const MmaTiling& tiling, const Gpu& gpu) const {
  constexpr int kResultsPerNanosecond = 20;  // That one SM's epilogue stores.
  const int64_t results = int64_t{tiling.block_m} * tiling.block_n;
  const int64_t multiplying =
      ceil_div(results * round_up(bytes_along_k(*this), tiling.k_tile_bytes), tiling.flops);
  const int64_t waiting = gpu.costs.dram_latency + results * effort / kResultsPerNanosecond;
  const Dim rounds = ceil_div(tiles(tiling), gpu.sms);
  if (tiling.ctas_per_sm == 1) return gpu.costs.launch + rounds * (multiplying + waiting);
  // Two CTAs hide most of each other's waits. Alone, one leaves the tensor cores idle at times.
  return gpu.costs.launch + waiting + multiplying / 8 + rounds * (multiplying + waiting / 3);
}

std::vector<MmaTiling> MmaProblem::shortlist(const Gpu& gpu) const {
  const std::vector<MmaTiling> usable = usable_tilings(gpu);
  const int64_t fewest = std::clamp<int64_t>(call.m.with_every_symbol_at(1), 64, 1 << 20);
  std::vector<MmaTiling> chosen;
  MmaProblem sample = *this;
  for (const int64_t factor : {1, 16, 1024}) {
    sample.call.m = call.m.constant().value_or(fewest * factor);
    sample.call.batch = call.batch.constant().value_or(factor);
    const MmaTiling best = std::ranges::min(
        usable, {}, [&](const MmaTiling& x) { return sample.time(x, gpu).offset(); });
    if (std::ranges::count(chosen, best.name(), &MmaTiling::name) == 0) chosen.push_back(best);
  }
  return chosen;
}

}  // namespace kiln::cuda
