#include "targets/cuda/codegen/gemm/multistage.h"

#include "support/arithmetic.h"
#include "targets/cuda/codegen/gemm/problem.h"
#include "targets/cuda/codegen/spelling.h"
#include "targets/cuda/kernels/gemm/multistage_layout.h"

namespace kiln::cuda {
namespace {

using MultistageLayout = shared_layout::Multistage;

/// The CTAs are as wide as one wave of them must be, or else they make equal waves.
MultistageLayout multistage_layout(const WeightColumns& weights, int64_t tiles_n, int rows,
                                   int block_m, const Gpu& gpu) {
  constexpr int kMostWarpsN = 6, kMostWarps = 12;
  constexpr int kFewestStages = 3, kMostStages = 8, kUsualStages = 6;
  const int64_t per_cta =
      ceil_div(tiles_n, std::max<int64_t>(gpu.sms / ceil_div(rows, block_m), 1));
  const int tiles = per_cta > 1 ? 2 : 1;
  const int64_t wanted = ceil_div(per_cta, tiles);
  const auto warps_n = static_cast<int>(ceil_div(wanted, ceil_div(wanted, kMostWarpsN)));
  // Beside so few columns of packed weights, the activations would fill most of each stage.
  if (weights.is_packed() && warps_n == 1 && block_m > 16)
    return multistage_layout(weights, tiles_n, rows, block_m / 2, gpu);

  int warps_k = 8, runs = 1;
  const auto with = [&](int stages) {
    return MultistageLayout{weights.bits, block_m, tiles, warps_n, warps_k, runs, stages};
  };
  const int room = gpu.features.shared_bytes;
  const int64_t k = weights.call.k.offset();
  while (warps_k > 1 && (warps_k * warps_n > kMostWarps || with(kFewestStages).bytes > room))
    warps_k /= 2;
  while (2 * with(kUsualStages).bytes <= room && 2 * kUsualStages * with(1).block_k <= k) runs *= 2;
  const int64_t stages =
      std::min<int64_t>(room / with(1).stage_bytes, ceil_div(k, with(1).block_k) + 1);
  return with(static_cast<int>(std::min<int64_t>(stages, kMostStages)));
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
  constexpr int kMostBlockM = 32;
  constexpr int kFlopsPerSm =
      2400;  // In a nanosecond: a third of the peak, as it also dequantises.
  const Gpu& gpu = b.gpu();
  const GemmCall& call = weights.call;
  const int64_t tiles_n = paired_tiles_of(weights, epilogue);
  const MultistageLayout layout =
      multistage_layout(weights, tiles_n, rows, std::min(rows, kMostBlockM), gpu);
  KernelConfig config = few_rows_config("gemm/multistage", anchor, weights, epilogue);
  config.set_int("BLOCK_M", layout.block_m)
      .set_int("TILES", layout.tiles)
      .set_int("WARPS_N", layout.warps_n)
      .set_int("WARPS_K", layout.warps_k)
      .set_int("RUNS", layout.runs)
      .set_int("STAGES", layout.stages);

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
      ceil_div(tiles_n, layout.block_n / 16) * ceil_div(call.m, layout.block_m),
      32 * layout.warps_n * layout.warps_k, layout.bytes};
  // As for the other GEMMs, the weights count at the rate of L2: DRAM slows them all alike.
  const Dim to_read = ceil_div(call.n * weights.pitch, gpu.costs.l2_bytes);
  const Dim to_multiply = call.m * ceil_div(2 * call.n * call.k, kFlopsPerSm * gpu.sms);
  return {name,
          {},
          gpu.costs.launch + gpu.costs.dram_latency / 2 + maximum(to_read, to_multiply),
          {b.launch(config, parameters, entry)}};
}

}  // namespace kiln::cuda
