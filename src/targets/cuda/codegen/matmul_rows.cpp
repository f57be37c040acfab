// The variants of a matmul that stream its weights past a few rows.

#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "support/text.h"
#include "targets/cuda/codegen/matmul.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

using fmt::arg;

constexpr int kBand = 16, kMostPackedBands = 4, kSlabBytes = 1024;
/// More than half of a processor's, or some would get two blocks while others had none. The rest
/// lets an attention start beside them.
constexpr int kRowsSharedBytes = 150 << 10;
constexpr int kRowsBytesAhead = 8 << 20;
constexpr int kUsualStagedBytes = 16 << 10, kMostStagedBytes = 64 << 10, kMostStagedRows = 4;
constexpr int kMostNibbleRows = 2;  ///< Of slabs.cuh's NibbleMultiplier.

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
constexpr int SLAB_SCALES = {slab_scales};
constexpr bool IS_STAGED = {is_staged}, HAS_BIAS = {has_bias}, B_IS_READY = {b_ready};
#include <matmul_rows.cuh>

ENTRY(THREADS, 1) {name}({parameters}) {{
  multiply({a}, {{levels, scales, {ahead}}}, {bias}, rows, {stage}, [&](const Chunk& chunk) {{
{epilogue}  }});
}}
)";

/// A matmul's weights, as they lie column by column. Sizes are in bytes.
struct WeightColumns {
  WeightColumns(const Group& head, const plan::MatMulCall& matmul)
      : call(matmul), pitch(2 * call.b.leading_stride.offset()) {
    const auto* packed = head.root->inputs[1]->as<op::Unpack>();
    if (!packed) return;
    bits = packed->bits, block = packed->block, blocks = ceil_div(call.depth.offset(), block);
    pitch = 4 * head.operands[1].base->dim(1).offset();
  }

  bool is_packed() const { return bits < 16; }
  int64_t levels_bytes() const { return blocks * block * bits / 8; }

  /// The words of scales that a slab may need. Unless they line up, it starts within a block, and
  /// its copy at an earlier one. The spare ones also put neighbouring columns in different banks.
  int slab_scales() const {
    const int64_t terms = kSlabBytes * 8 / bits, spare = terms % (4 * block) == 0 ? 4 : 5;
    return is_packed() ? static_cast<int>(round_up(terms / block + spare, 4)) : 4;
  }

  plan::TensorMap map(plan::Address start, int64_t offset, int64_t bytes, int box_words) const {
    start.offset += offset;
    return {.address = start,
            .dtype = DType::F32,
            .extents = {bytes / 4, call.columns, 1, 1},
            .strides = {pitch, 16, 16},
            .box = {box_words, 8},
            .is_swizzled = false};
  }

  std::string constants() const {
    return fmt::format(kWeightsPreamble, storage_type(call.operand_type), call.columns, call.depth,
                       bits, block, pitch, levels_bytes());
  }

  const plan::MatMulCall& call;
  int64_t pitch, block = 1, blocks = call.depth.offset();
  int bits = 16;
};

struct RowTiling {
  RowTiling(const WeightColumns& weights, int64_t own_rows, bool stages_them)
      : rows(static_cast<int>(own_rows)), is_staged(stages_them) {
    warps = is_staged && !weights.is_packed() ? 8 : 16;
    const auto staged = static_cast<int>(is_staged ? 2 * rows * weights.call.depth.offset() : 0);
    const int fixed = staged + 128 * warps * rows + 256,
              stage = 16 * (kSlabBytes + 4 * weights.slab_scales()) + 16;
    stages = (kRowsSharedBytes - fixed) / stage, bytes = fixed + stages * stage;
  }

  int threads() const { return 32 * (warps + 2); }

  int rows;
  bool is_staged;
  int warps, stages, bytes;
};

/// The fastest first.
std::vector<RowTiling> row_tilings(const WeightColumns& weights) {
  const int64_t row_bytes = 2 * weights.call.depth.offset(),
                staged = std::clamp<int64_t>(kUsualStagedBytes / row_bytes, 1, kMostStagedRows);
  std::vector<RowTiling> tilings;
  if (weights.bits == 4 && staged > kMostNibbleRows)
    tilings.emplace_back(weights, kMostNibbleRows, true);
  if (row_bytes <= kMostStagedBytes) tilings.emplace_back(weights, staged, true);
  tilings.emplace_back(weights, kBand, false);
  return tilings;
}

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
  return {b.add_module(fmt::format(kUnpackKernel, WeightColumns(head, call).constants(), kThreads,
                                   kThreads)),
          "unpack_weights",
          ceil_div(call.columns * call.depth, 8 * kThreads),
          kThreads,
          0,
          {b.read(head.operands[1].base), call.b.address}};
}

void add_row_variants(StepBuilder& b, const MatMulStep& step, const plan::MatMulCall& call,
                      const Epilogue& epilogue, const std::optional<plan::KernelCall>& first) {
  const kernel::Bundle& bundle = step.bundle;
  const std::optional<int64_t> reach = epilogue.reach();
  if (!reach) return;
  const Layout& stored = bundle.head->operands[1];
  const WeightColumns weights(*bundle.head, call);
  const int64_t tiles = ceil_div(call.columns.offset(), 2 * *reach) * (*reach / 8);
  Parameters common;
  const std::string finishing = epilogue.code_for_elements(common);
  const plan::Address start = b.read(stored.base, stored.offset);
  const plan::TensorMap levels = weights.map(start, 0, weights.levels_bytes(), kSlabBytes / 4);
  common.add("levels", levels);
  common.add("scales", weights.is_packed() ? weights.map(start, weights.levels_bytes(),
                                                         4 * weights.blocks, weights.slab_scales())
                                           : levels);
  if (call.bias) common.add("const Result*", "bias", *call.bias);
  common.add("i64", "rows", call.rows);
  const std::string ahead = connect_ahead(b, step, kRowsBytesAhead, common);

  for (const RowTiling& tiling : row_tilings(weights)) {
    const int most_rows =
        tiling.rows * (weights.is_packed() && !tiling.is_staged ? kMostPackedBands : 1);
    if (is_less(most_rows, call.rows)) continue;
    const bool makes_rows = tiling.is_staged && bundle.prologue;
    Parameters own = common;
    if (!makes_rows) own.add("const Element*", "a", call.a.address);
    const std::string a = makes_rows ? "nullptr, 0" : "a, " + spell(call.a.leading_stride);
    const std::string stage =
        makes_rows
            ? fmt::format("[&](Element* out0, u32 row) {}",
                          own.adopt(b.inputs_of(*bundle.prologue),
                                    code_for_row(*bundle.prologue, tiling.threads(), b.device())))
            : fmt::format("Copy{{{}}}", a);
    own.add_sizes(a), own.add_sizes(stage), own.add_sizes(finishing);
    const std::string name = fmt::format("{}_rows{}", b.step.name, tiling.rows);
    const std::string source = fmt::format(
        kRowsKernel, arg("weights", weights.constants()),
        arg("result", storage_type(call.result_type)), arg("reach", *reach),
        arg("rows", tiling.rows), arg("warps", tiling.warps), arg("stages", tiling.stages),
        arg("slab_scales", weights.slab_scales()), arg("bytes", tiling.bytes),
        arg("is_staged", tiling.is_staged), arg("has_bias", call.bias.has_value()),
        arg("b_ready", stored.base->is<op::Input>()), arg("name", name),
        arg("parameters", join(own.declarations)), arg("a", a), arg("ahead", ahead),
        arg("bias", call.bias ? "bias" : "nullptr"), arg("stage", stage),
        arg("epilogue", finishing));
    const Dim blocks =
        std::min<int64_t>(tiles, b.device().processors) * ceil_div(call.rows, tiling.rows);
    plan::Variant variant{plan::forbid_excess(call.rows, most_rows) + (tiling.is_staged ? 0 : 1),
                          {plan::KernelCall{b.add_module(source), name, blocks, tiling.threads(),
                                            tiling.bytes, own.arguments}},
                          fmt::format("rows{}", tiling.rows)};
    if (first && !makes_rows) begin_with(variant, *first, call.a.address.buffer);
    b.step.variants.push_back(variant);
  }
}

}  // namespace kiln::cuda
