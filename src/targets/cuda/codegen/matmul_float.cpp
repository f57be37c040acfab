// Float32 on the tensor cores. The libraries do without those, which wins only on a few tiles.

#include "support/text.h"
#include "targets/cuda/codegen/matmul.h"

namespace kiln::cuda {
namespace {

constexpr int kFloatTile = 128, kFloatStep = 32, kFloatThreads = 384;
/// A tile takes as long as cuBLASLt does for this many of its rows.
constexpr int kFloatTileCost = 36;

constexpr std::string_view kFloatKernel = R"(constexpr int COLUMNS = {}, DEPTH = {}, GROUPS = 1;
constexpr bool B_IS_COLUMN_MAJOR = {}, IS_CONVOLUTION = {};
{}#include <matmul_float.cuh>

ENTRY(THREADS, 1) matmul_float({}) {{
  multiply(a, b, {}, result, int(rows), Windows{{{}}});
}}
)";

}  // namespace

Dim cublas_float_cost(const plan::MatMulCall& call) {
  return call.rows * ceil_div(call.columns, kFloatTile);
}

Dim cudnn_float_cost(const plan::MatMulCall& call) {
  // It wins on none of ResNet-50's layers even at batch 1, so it is left only the tiny ones.
  constexpr int kSlowness = 32;
  return ceil_div(kSlowness * call.rows * call.columns, kFloatTile);
}

void add_float_variant(StepBuilder& b, const plan::MatMulCall& call, OperandMaps maps) {
  const bool is_convolution = maps.a.windows.has_value();
  maps.a.rounds_to_tf32 = maps.b.rounds_to_tf32 = false;
  maps.a.box = {kFloatStep, is_convolution ? kFloatTile : 64};
  maps.b.box = {kFloatStep, call.b.is_column_major ? 64 : kFloatStep};
  Parameters parameters;
  parameters.add("a", maps.a), parameters.add("b", maps.b);
  if (call.bias) parameters.add("const float*", "bias", *call.bias);
  parameters.add("float*", "result", call.result);
  parameters.add("i64", "rows", call.rows);
  const std::string windows = parameters.add_ints(maps.windows);
  const int module = b.add_module(fmt::format(
      kFloatKernel, call.columns, call.depth, call.b.is_column_major, is_convolution, maps.sliding,
      join(parameters.declarations), call.bias ? "bias" : "nullptr", windows));
  const int processors = b.device().processors;
  const Dim tiles = ceil_div(call.rows, kFloatTile) * ceil_div(call.columns, kFloatTile),
            limit = plan::forbid_excess(call.rows, INT32_MAX - kFloatTile);
  // Where no other variant is valid, the launch is refused.
  b.step.variants.push_back(
      {kFloatTileCost * ceil_div(tiles, processors) * processors + limit,
       {plan::KernelCall{module, "matmul_float", minimum(tiles, processors) + limit, kFloatThreads,
                         kHopperSharedBytes, parameters.arguments}},
       "ours"});
  b.step.flop_cost = 4;
}

}  // namespace kiln::cuda
