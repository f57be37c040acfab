#include "targets/cuda/codegen/gemm/fp32_launch.h"

namespace kiln::cuda {
namespace {

constexpr int kFp32BlockK = 32;

}  // namespace

Dim fp32_tile_time(const Dim& k, const Dim& taps) {
  constexpr int kTimePerKTile = 600;  // At a quarter of an H100's rate in 16 bits.
  return ceil_div(k, kFp32BlockK) * taps * kTimePerKTile;
}

Refusal why_no_fp32_kernel(DType operands, const Gpu& gpu) {
  if (!gpu.features.wgmma) return "the device has no wgmma";
  if (operands != DType::F32 || gpu.options.allows_tf32) return "it is not in exact float32";
  return std::nullopt;
}

Variant fp32_variant(StepBuilder& b, const GemmCall& call, OperandMaps maps) {
  constexpr int kThreads = 384, kBoxRows = 64;
  const Gpu& gpu = b.gpu();
  const bool is_convolution = !maps.a.windows.empty();
  KernelConfig config("gemm/fp32_gemm");
  config.set_int("N", call.n)
      .set_int("K", call.k)
      .set_int("GROUPS", 1)
      .set_int("AXES", std::ssize(maps.a.windows))
      .set_bool("B_IS_K_MAJOR", call.b.is_column_major)
      .set_bool("IS_CONVOLUTION", is_convolution)
      .set_int("SHARED_BYTES", gpu.features.shared_bytes);
  config.set_int("HALO", 0);
  set_filter(config, maps.taps, maps.sliding);

  maps.a.rounds_to_tf32 = maps.b.rounds_to_tf32 = false;
  maps.a.box = {kFp32BlockK, is_convolution ? kFp32Block : kBoxRows};
  maps.b.box = {kFp32BlockK, call.b.is_column_major ? kBoxRows : kFp32BlockK};
  Parameters parameters;
  parameters.add("a", maps.a);
  parameters.add("b", maps.b);
  const std::string bias = parameters.add_optional("const float*", "bias", call.bias);
  parameters.add("float*", "result", call.result);
  const std::string rows = parameters.spell_ints({call.m});
  const std::string body = fmt::format("  Kernel::run(a, b, {}, result, {}, {{{}}});\n", bias, rows,
                                       parameters.spell_ints(maps.im2col));

  b.step.flop_cost = 4;
  const Dim tiles = ceil_div(call.m, kFp32Block) * ceil_div(call.n, kFp32Block);
  const Entry entry{"fp32_gemm_kernel", body, minimum(tiles, gpu.sms), kThreads,
                    gpu.features.shared_bytes};
  return {"ours",
          {{call.m, INT32_MAX - kFp32Block, "the number of rows"}},
          gpu.costs.launch + ceil_div(tiles, gpu.sms) * fp32_tile_time(call.k, product(maps.taps)),
          {b.launch(config, parameters, entry)}};
}

}  // namespace kiln::cuda
