// The variants of a matmul that stream its weights past a few rows.

#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "support/text.h"
#include "targets/cuda/codegen/matmul.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

using fmt::arg;

int knob(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }  // KNOB

constexpr int kBand = 16, kMostPackedBands = 4;
constexpr int kUsualStagedBytes = 16 << 10, kMostStagedBytes = 64 << 10, kMostStagedRows = 4;

constexpr std::string_view kWeightsPreamble = R"(#include <prelude.cuh>

using Element = {};
constexpr int COLUMNS = {}, DEPTH = {}, BITS = {}, BLOCK = {};
constexpr i64 PITCH = {}, SCALES_AT = {};
)";

constexpr std::string_view kUnpackKernel = R"({}#include <packed_weights.cuh>

ENTRY({}) unpack_weights(const char* from, Bytes16* to) {{ unpack<{}>(from, to); }}
)";

constexpr std::string_view kRowsKernel = R"({weights}using Result = {result};
constexpr int REACH = {reach}, ROWS = {rows}, WARPS = {warps}, STAGES = {stages}, SHARED_BYTES = {bytes};
constexpr bool IS_STAGED = {is_staged}, HAS_BIAS = {has_bias}, B_IS_READY = {b_ready};
#include <matmul_rows.cuh>

ENTRY(THREADS, {per_processor}) {name}({parameters}) {{
  multiply({a}, b, {bias}, rows, {stage}, [&](const Chunk& chunk) {{
{epilogue}  }});
}}
)";

std::string describe_weights(const Group& head, const plan::MatMulCall& call) {
  const auto* packed = head.root->inputs[1]->as<op::Unpack>();
  const Dim pitch = packed ? 4 * head.operands[1].base->dim(1) : 2 * call.b.leading_stride;
  const Dim scales_at =
      packed ? ceil_div(call.depth, packed->block) * (packed->block * packed->bits / 8) : 0;
  return fmt::format(kWeightsPreamble, storage_type(call.operand_type), call.columns, call.depth,
                     packed ? packed->bits : 16, packed ? packed->block : 1, pitch, scales_at);
}

/// How a block spends half of a processor's shared memory. The next kernel fills the other half.
struct RowTiling {
  int rows, warps;
  bool is_staged;

  int fixed_bytes(int64_t depth) const {
    return static_cast<int>(is_staged ? 2 * rows * depth : 0) + 128 * warps * rows + 32;
  }
  int stage_bytes(bool is_packed) const { return warps * (is_packed ? 1280 : 1024); }
};

}  // namespace

bool streams_weights(Value node, const DeviceInfo& device, const LoweringOptions& options) {
  const Value weights = node->inputs[1];
  const bool is_wanted = options.matmul.empty() || options.matmul == "ours"
                             ? options.generates || weights->is<op::Unpack>()
                             : options.matmul == "rows";
  return is_wanted && options.passes.has(Pass::StreamWeights) &&
         suits_wgmma(node, device, options) && is_narrow_float(weights->dtype()) &&
         weights->rank() == 2;
}

bool can_stream(const Group& head, const DeviceInfo& device, const LoweringOptions& options) {
  if (!head.root->is<op::MatMul>() || !streams_weights(head.root, device, options)) return false;
  const plan::MatMulCall call = describe_matmul(head, options);
  return fits_wgmma(head, device, options) && !call.a.is_column_major && call.b.is_column_major &&
         call.b.leading_stride.is_constant();
}

bool can_stage(const kernel::Kernel& maker, const Group& head, const DeviceInfo& device) {
  const Value operand = head.root->inputs[0];
  const kernel::Store& store = maker.stores[0];
  const Coordinates all = joined(maker.rows, maker.columns);
  return maker.reduces && maker.faults.empty() && !store.once_per_row &&
         storage_of(operand) == store.output && store.offset == flatten(extents_of(all), all) &&
         product(extents_of(maker.columns)) == operand->dim(-1) && holds_its_rows(maker, device);
}

plan::KernelCall launch_unpacking(StepBuilder& b, const Group& head, const plan::MatMulCall& call) {
  constexpr int kThreads = 256;
  return {
      b.add_module(fmt::format(kUnpackKernel, describe_weights(head, call), kThreads, kThreads)),
      "unpack_weights",
      ceil_div(call.columns * call.depth, 8 * kThreads),
      kThreads,
      0,
      {b.read(head.operands[1].base), call.b.address}};
}

void add_row_variants(StepBuilder& b, const kernel::Bundle& bundle, const plan::MatMulCall& call,
                      const Epilogue& epilogue, const std::optional<plan::KernelCall>& first) {
  const std::optional<int64_t> reach = epilogue.reach();
  if (!reach) return;
  const Layout& weights = bundle.head->operands[1];
  const bool is_packed = bundle.head->root->inputs[1]->is<op::Unpack>();
  const int64_t depth = call.depth.offset(),
                tiles = ceil_div(call.columns.offset(), 2 * *reach) * (*reach / 8);
  Parameters common;
  const std::string finishing = epilogue.code_for_elements(common);
  common.add("const char*", "b", b.read(weights.base, weights.offset));
  if (call.bias) common.add("const Result*", "bias", *call.bias);
  common.add("i64", "rows", call.rows);

  const auto staged_rows = std::clamp<int64_t>(kUsualStagedBytes / (2 * depth), 1, kMostStagedRows);
  for (const RowTiling& tiling :
       {RowTiling{static_cast<int>(staged_rows), knob("K_WARPS", 8), true},
        RowTiling{kBand, knob("K_WARPS16", 8), false}}) {
    const int most_rows = tiling.rows * (is_packed && !tiling.is_staged ? kMostPackedBands : 1);
    if ((tiling.is_staged && 2 * depth > kMostStagedBytes) || is_less(most_rows, call.rows))
      continue;
    if (!tiling.is_staged && !is_packed && knob("K_NO16", 0)) continue;  // KNOB
    const int threads = 32 * (tiling.warps + 1), fixed = tiling.fixed_bytes(depth);
    const int stages = std::min(knob("K_STAGES", 99),
                                (knob("K_KB", 112) * 1024 - fixed) / tiling.stage_bytes(is_packed));
    const int bytes = fixed + stages * tiling.stage_bytes(is_packed);
    const bool makes_rows = tiling.is_staged && bundle.prologue;
    Parameters own = common;
    if (!makes_rows) own.add("const Element*", "a", call.a.address);
    const std::string a = makes_rows ? "nullptr, 0" : "a, " + spell(call.a.leading_stride);
    const std::string stage =
        makes_rows ? fmt::format("[&](Element* out0, u32 row) {}",
                                 own.adopt(b.inputs_of(*bundle.prologue),
                                           code_for_row(*bundle.prologue, threads, b.device())))
                   : fmt::format("Copy{{{}}}", a);
    own.add_sizes(a + stage + finishing);
    const std::string name = fmt::format("{}_rows{}", b.step.name, tiling.rows);
    const std::string source = fmt::format(
        kRowsKernel, arg("weights", describe_weights(*bundle.head, call)),
        arg("result", storage_type(call.result_type)), arg("reach", *reach),
        arg("rows", tiling.rows), arg("warps", tiling.warps), arg("stages", stages),
        arg("bytes", bytes), arg("is_staged", tiling.is_staged),
        arg("per_processor", tiling.is_staged ? 2 : knob("K_PER16", 2)),
        arg("has_bias", call.bias.has_value()), arg("b_ready", weights.base->is<op::Input>()),
        arg("name", name), arg("parameters", join(own.declarations)), arg("a", a),
        arg("bias", call.bias ? "bias" : "nullptr"), arg("stage", stage),
        arg("epilogue", finishing));
    const Dim blocks = std::min<int64_t>(tiles, b.device().processors * knob("K_BLOCKS", 1)) *
                       ceil_div(call.rows, tiling.rows);
    plan::Variant variant{
        plan::forbid_excess(call.rows, most_rows) + (tiling.is_staged ? 0 : 1),
        {plan::KernelCall{b.add_module(source), name, blocks, threads, bytes, own.arguments}},
        fmt::format("rows{}", tiling.rows)};
    if (first && !makes_rows) begin_with(variant, *first, call.a.address.buffer);
    b.step.variants.push_back(variant);
  }
}

}  // namespace kiln::cuda
