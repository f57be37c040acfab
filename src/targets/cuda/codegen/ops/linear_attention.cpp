// Linear attention: token by token on kernels/ops/linear_attention.cuh, and in chunks on
// kernels/ops/delta_rule_chunks.cuh and delta_rule_scan.cuh.

#include "ir/linear_attention.h"

#include "support/arithmetic.h"
#include "support/text.h"
#include "targets/cuda/codegen/family.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

/// What kernels/ops/linear_attention_problem.cuh needs.
struct LinearAttentionProblem : LinearAttentionSizes {
  using enum op::LinearAttention::Operand;

  LinearAttentionProblem(StepBuilder& b, const Anchor& anchor) : LinearAttentionSizes(anchor.node) {
    const Value node = anchor.node;
    config.set_type("Number", node->dtype())
        .set_bool("CORRECTS", node->as<op::LinearAttention>()->corrects)
        .set_bool("IS_PACKED", is_packed)
        .set_int("DEPTH", depth)
        .set_int("WIDTH", width)
        .set_int("QUERY_HEADS", node->inputs[Queries]->dim(2))
        .set_int("KEY_HEADS", node->inputs[Keys]->dim(2))
        .set_int("HEADS", heads)
        .set_int("OUTPUT_HEADS", output_heads)
        .set_int("DECAYS", node->inputs[Decay]->dim(3));
    const auto add_operands = [&](size_t first, std::initializer_list<const char*> names) {
      for (const char* name : names) {
        const Value stored = anchor.operands[first++].base;
        parameters.add(pointer_to_const(stored->dtype()), name, b.read(stored));
      }
    };
    add_operands(0, {"queries", "keys", "values", "decay", "beta", "first_states"});
    parameters.add(pointer_to(node->dtype()), "result", b.write(node));
    parameters.add("i64", "sequences", sequences);
    parameters.add("i64", "length", length);
    if (is_packed) add_operands(kOffsets, {"offsets", "slots"});
    initialiser = fmt::format("{{{}}}", join(parameters.names));
  }

  /// The host does not see the offsets. A step of generation is mostly single tokens, and a prompt.
  Dim longest() const { return is_packed ? maximum(tokens - sequences + 1, 1) : length; }

  Dim ctas_of(int64_t columns) const { return sequences * output_heads * ceil_div(width, columns); }

  KernelConfig config;
  Parameters parameters;
  std::string initialiser;  ///< Of the kernels' Problem.
};

struct LinearAttentionFamily final : KernelFamily {
  bool serves(Value node) const override { return node->is<op::LinearAttention>(); }

  Variants variants(StepBuilder& b, const FusedOp& fused) const override {
    constexpr int kThreads = 128, kLanes = 8;
    // A token waits for the one before, through two reductions across a column's lanes. With this
    // many CTAs on an SM, its arithmetic takes as long.
    constexpr int kTokenNanoseconds = 450, kCtasToFillAnSm = 2;
    const LinearAttentionProblem p(b, *fused.anchor);
    KernelConfig config = p.config.for_kernel("ops/linear_attention");
    config.set_int("THREADS", kThreads).set_int("LANES", kLanes);
    const Dim ctas = p.ctas_of(kThreads / kLanes);
    const Dim in_turn = maximum(
        p.longest(), ceil_div(p.tokens * p.output_heads * ceil_div(p.width, kThreads / kLanes),
                              kCtasToFillAnSm * b.gpu().sms));
    const Entry entry{"linear_attention_recur", fmt::format("  Kernel::run({});\n", p.initialiser),
                      ctas, kThreads};
    return {{.name = "linear_attention",
             .nanoseconds = b.gpu().time_to_move(2 * fused.anchor->node->type.bytes()) +
                            in_turn * kTokenNanoseconds,
             .calls = {b.launch(config, p.parameters, entry)}}};
  }
};

struct ChunkedDeltaRuleFamily final : KernelFamily {
  // As in the kernels, which check the bytes.
  static constexpr int kChunk = 32, kRowPadding = 8, kColumnsOfAWarp = 16;
  static constexpr int kMatricesBytes = 2 * kChunk * (kChunk + kRowPadding + 1) * sizeof(float);

  static int shared_bytes(int64_t depth) {
    return 2 *
           static_cast<int>(kMatricesBytes + sizeof(float) * 2 * kChunk * (depth + kRowPadding));
  }

  bool serves(Value node) const override { return node->is<op::LinearAttention>(); }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    constexpr int64_t kLongestKey = 128;  // A warp's columns of the state take 64 registers then.
    const int64_t depth = LinearAttentionSizes(node).depth;
    if (depth % 16 != 0 || depth > kLongestKey) return "its keys are no multiple of 16 up to 128";
    if (!gpu.features.mma_sync || gpu.features.shared_bytes < shared_bytes(depth))
      return "this GPU has no mma.sync, or too little shared memory";
    if (node->dtype() != DType::F32) return "its type is float64";
    if (node->inputs[op::LinearAttention::Decay]->dim(3) != 1)
      return "each element of a key has its own decay";
    if (gpu.options.batch_invariant) return "its sums depend on where a call's chunks start";
    return std::nullopt;
  }

  Variants variants(StepBuilder& b, const FusedOp& fused) const override {
    constexpr int kMostWarps = 4, kChunkNanoseconds = 1500, kMatricesNanoseconds = 4000;
    const Value node = fused.anchor->node;
    LinearAttentionProblem p(b, *fused.anchor);
    // TF32 has the mantissa of float16.
    const bool is_3xtf32 =
        !b.gpu().options.allows_tf32 && !was_narrow(node->inputs[op::LinearAttention::Values]);
    const int warps =
        static_cast<int>(std::min<int64_t>(kMostWarps, ceil_div(p.width, kColumnsOfAWarp)));
    const Dim matrices = (floor_div(p.tokens, kChunk) + p.sequences) * p.output_heads;
    p.parameters.add("void*", "matrices", b.temporary(matrices * kMatricesBytes));
    p.config.set_bool("IS_3XTF32", is_3xtf32);
    KernelConfig scan = p.config.for_kernel("ops/delta_rule_scan");
    scan.set_int("THREADS", 32 * warps)
        .set_int("SHARED_BYTES", shared_bytes(p.depth))
        .set_int("MATRICES_BYTES", kMatricesBytes);

    const std::string body = fmt::format("  Kernel::run({}, matrices);\n", p.initialiser);
    const Dim ctas = p.ctas_of(warps * kColumnsOfAWarp);
    const Dim in_turn =
        maximum(ceil_div(p.longest(), kChunk),
                ceil_div(matrices * ceil_div(p.width, warps * kColumnsOfAWarp), b.gpu().sms));
    return {
        {.name = "chunked",
         .nanoseconds = b.gpu().time_to_move(2 * node->type.bytes()) + b.gpu().costs.launch +
                        kMatricesNanoseconds + in_turn * kChunkNanoseconds * (is_3xtf32 ? 2 : 1),
         .calls = {
             b.launch(p.config.for_kernel("ops/delta_rule_chunks"), p.parameters,
                      {"delta_rule_matrices", body, matrices, kChunk}),
             b.launch(scan, p.parameters,
                      {"delta_rule_scan_chunks", body, ctas, 32 * warps, shared_bytes(p.depth)})}}};
  }

 private:
  static bool was_narrow(Value x) {
    while (!is_narrow_float(x->dtype()) && (x->is_view() || x->applies(ScalarOp::Cast)))
      x = x->inputs[0];
    return is_narrow_float(x->dtype());
  }
};

}  // namespace

const KernelFamily& linear_attention_family() { return instance_of<LinearAttentionFamily>(); }
const KernelFamily& chunked_delta_rule_family() { return instance_of<ChunkedDeltaRuleFamily>(); }

}  // namespace kiln::cuda
