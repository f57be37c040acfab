#include "targets/cuda/codegen/gemm/multistage.h"

#include "support/arithmetic.h"
#include "targets/cuda/codegen/gemm/problem.h"
#include "targets/cuda/codegen/spelling.h"
#include "targets/cuda/kernels/gemm/multistage_layout.h"

namespace kiln::cuda {
namespace {

using MultistageLayout = shared_layout::Multistage;

/// With fewer rows, mma.sync takes little time beside dequantising.
bool uses_wgmma(const WeightColumns& weights, int block_m, const Gpu& gpu) {
  return gpu.features.wgmma && weights.bits == 4 && block_m >= 32;
}

/// The CTAs are as wide as one wave of them must be, or else they make equal waves.
MultistageLayout multistage_layout(const WeightColumns& weights, int64_t tiles_n, int rows,
                                   int block_m, const Gpu& gpu) {
  constexpr int kWarpgroup = 4, kFewestStages = 3;
  const bool has_wgmma = uses_wgmma(weights, block_m, gpu);
  const int most_warps = has_wgmma ? 16 : 14, team = has_wgmma ? kWarpgroup : 1;
  const int most_teams_n = has_wgmma ? most_warps / team : most_warps / 2;
  // Packed weights are read faster than they are multiplied, so they need no deep pipeline.
  const int usual_stages = weights.is_packed() ? kFewestStages : 6;
  const int most_stages = weights.is_packed() ? 4 : 8;

  const int64_t per_cta =
      ceil_div(tiles_n, std::max<int64_t>(gpu.sms / ceil_div(rows, block_m), 1));
  const int tiles = per_cta > 1 && !has_wgmma ? 2 : 1;
  const int64_t wanted = ceil_div(per_cta, tiles * team);
  const int warps_n = team * static_cast<int>(ceil_div(wanted, ceil_div(wanted, most_teams_n)));
  // Beside so few columns of packed weights, the activations would fill most of each stage, and
  // whole warpgroups would leave half of the SMs idle.
  if (weights.is_packed() && per_cta <= 2 && block_m > 16)
    return multistage_layout(weights, tiles_n, rows, block_m / 2, gpu);

  const auto group_size = static_cast<int>(weights.group_size);
  int warps_k = 8, runs = 1;
  const auto with = [&](int stages) {
    return MultistageLayout{weights.bits, group_size, block_m, tiles,
                            warps_n,      warps_k,    runs,    stages};
  };
  const int room = gpu.features.shared_bytes;
  const int64_t k = weights.call.k.offset();
  while (warps_k > 1 && (warps_k * warps_n > most_warps || with(kFewestStages).bytes > room))
    warps_k /= 2;
  while (2 * with(usual_stages).bytes <= room && 2 * usual_stages * with(1).block_k <= k) runs *= 2;
  const int64_t stages =
      std::min<int64_t>(room / with(1).stage_bytes, ceil_div(k, with(1).block_k) + 1);
  return with(static_cast<int>(std::min<int64_t>(stages, most_stages)));
}

}  // namespace

KernelConfig few_rows_config(std::string_view kernel, const Anchor& anchor,
                             const WeightColumns& weights, const Epilogue& epilogue) {
  return weights.config(kernel)
      .set_type("Result", weights.call.result_type)
      .set_bool("HAS_BIAS", weights.call.bias.has_value())
      .set_bool("B_IS_WEIGHT", weights_of(anchor) != nullptr)
      .set_int("PAIR_DISTANCE", epilogue.pair_distance().value());
}

int64_t paired_tiles_of(const WeightColumns& weights, const Epilogue& epilogue) {
  const int64_t pair_distance = epilogue.pair_distance().value();
  return ceil_div(weights.call.n.offset(), 2 * pair_distance) * (pair_distance / 8);
}

Variant multistage_variant(StepBuilder& b, const Anchor& anchor, const WeightColumns& weights,
                           const Epilogue& epilogue, int rows) {
  constexpr int kFlopsPerSm =
      2400;  // In a nanosecond: a third of the peak, as it also dequantises.
  const Gpu& gpu = b.gpu();
  const GemmCall& call = weights.call;
  const int64_t tiles_n = paired_tiles_of(weights, epilogue);
  const int block_m = uses_wgmma(weights, rows, gpu) ? rows : std::min(rows, 32);
  const MultistageLayout layout = multistage_layout(weights, tiles_n, rows, block_m, gpu);
  KernelConfig config = few_rows_config("gemm/multistage", anchor, weights, epilogue);
  config.set_int("BLOCK_M", layout.block_m)
      .set_int("TILES", layout.tiles)
      .set_int("WARPS_N", layout.warps_n)
      .set_int("WARPS_K", layout.warps_k)
      .set_int("RUNS", layout.runs)
      .set_int("STAGES", layout.stages)
      .set_bool("USES_WGMMA", uses_wgmma(weights, layout.block_m, gpu));

  Parameters parameters;
  const std::string finish = epilogue.lambda(parameters, 1);
  parameters.add(pointer_to_const(call.operand_type), "a", call.a.address);
  const std::string pitch = parameters.spell(call.a.leading_stride);
  parameters.add("const char*", "b", call.b.address);
  const std::string next = connect_next_weights(b, anchor, kMostPrefetchedBytes, parameters);
  const std::string bias =
      parameters.add_optional(pointer_to_const(call.result_type), "bias", call.bias);
  parameters.add("i64", "rows", call.m);

  const std::string name = fmt::format("multistage{}", rows);
  const Entry entry{
      fmt::format("{}_{}", b.step.name, name),
      fmt::format("  Kernel::run(a, {}, b, {}, {}, rows, {});\n", pitch, next, bias, finish),
      ceil_div(tiles_n, layout.block_n / 16) * ceil_div(call.m, layout.block_m), layout.threads,
      layout.bytes};
  // As for the other GEMMs, the weights count at the rate of L2: DRAM slows them all alike.
  const Dim to_read = ceil_div(call.n * weights.pitch, gpu.costs.l2_bytes);
  const Dim to_multiply = call.m * ceil_div(2 * call.n * call.k, kFlopsPerSm * gpu.sms);
  return {name,
          {},
          gpu.costs.launch + gpu.costs.dram_latency / 2 + maximum(to_read, to_multiply),
          {b.launch(config, parameters, entry)}};
}

}  // namespace kiln::cuda
