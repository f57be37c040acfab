// A matmul in int8, FP8, 16 bits or TF32, on the tensor cores. It makes two families:
// kernels/gemm/wgmma_gemm.cuh where the device has wgmma, and otherwise kernels/gemm/mma_gemm.cuh.

#include "ir/products.h"
#include "support/algorithm.h"
#include "targets/cuda/codegen/epilogue.h"
#include "targets/cuda/codegen/gemm/mma_launch.h"
#include "targets/cuda/codegen/gemm/mma_tilings.h"
#include "targets/cuda/codegen/gemm/packed_weights.h"
#include "targets/cuda/codegen/gemm/wgmma_launch.h"

namespace kiln::cuda {
namespace {

struct TensorCoreGemm : KernelFamily {
  virtual Refusal why_no_kernel(Value node, const Gpu& gpu) const = 0;
  /// Whether it has a tiling that holds all the accumulators that an epilogue reads together.
  virtual bool has_tiling_for(Value node, const kernel::EpilogueMap& map) const = 0;
  virtual Variants launches(StepBuilder& b, const FusedOp& op, const GemmCall& call,
                            const std::optional<Prologue>& prologue) const = 0;

  bool takes_device_sizes() const override { return true; }
  bool serves(Value node) const override { return node->is_matmul(); }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    const DType dtype = node->inputs[0]->dtype();
    if (Refusal reason = why_no_kernel(node, gpu)) return reason;
    if (!node->is_quantised() && !exact_div(terms_per_sum(node), 16 / size_of(dtype)))
      return "A's rows are no multiple of 16 bytes";
    return why_no_own_gemm(node, gpu);
  }

  /// A quantised matmul has no other family to fall back on, so it is padded to suit this one. The
  /// tensor cores take 8-bit operands only K-major.
  Value lay_out(Builder& b, Value node) const override {
    constexpr int kUnitOfK = 16, kFewestColumns = 8;
    if (!node->is_quantised()) return node;
    const Dim k = kUnitOfK * ceil_div(terms_per_sum(node), kUnitOfK);
    const Dim n = maximum(node->dim(-1), kFewestColumns);
    const auto pad = [&](Value x, int from_end, const Dim& length) {
      return x ? b.pad(x, x->rank() - from_end, length, 0) : nullptr;
    };
    ProductOperands operands = ProductOperands::of(node);
    Axes k_major = sequence(0, operands.weights->rank());
    std::swap(k_major.end()[-1], k_major.end()[-2]);
    operands.input = pad(operands.input, 1, k);
    operands.weights = b.lay_out(pad(pad(operands.weights, 1, n), 2, k), k_major);
    operands.bias = pad(operands.bias, 1, n);
    operands.scale = pad(operands.scale, 1, n);
    Type type = node->type;
    type.shape.back() = n;
    return b.slice(b.add(node->op, operands.list(), type), node->rank() - 1, 0, node->dim(-1));
  }

  bool prefers_k_major_weights() const override { return true; }

  bool can_read(Value node, int operand, const StridedView& view) const override {
    if (operand >= 2) return is_plain_row(node, operand, view);
    const auto matrices = as_tma_matrices(node, operand, view);
    // The tensor cores transpose only what has 16 bits.
    return matrices && (is_narrow_float(node->inputs[0]->dtype()) ||
                        matrices->is_column_major == (operand == 1));
  }

  bool takes_residual(Value) const override { return true; }

  bool takes_epilogue(const Anchor& anchor, const FusedEpilogue& epilogue, bool is_only_reader,
                      const Gpu&) const override {
    const auto& map = epilogue.map;
    return map && (is_only_reader || map->parts == 1) && has_tiling_for(anchor.node, *map);
  }

  bool takes_prologue(const Anchor& anchor, const kernel::Kernel& prologue,
                      const Gpu&) const override {
    return Prologue::of(prologue, anchor).has_value();
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    GemmCall call = connect_gemm(b, *op.anchor);
    const Variant unpacking = unpack_weights(b, *op.anchor, call);
    const auto prologue = op.prologue ? Prologue::of(*op.prologue, *op.anchor) : std::nullopt;
    if (prologue) call.a = prologue->source(b);
    return mapped(launches(b, op, call, prologue),
                  [&](const Variant& variant) { return followed_by(unpacking, variant); });
  }
};

struct WgmmaGemm final : TensorCoreGemm {
  bool is_superseded(Value, const Gpu& gpu) const override { return !gpu.uses_wgmma_gemm(); }

  Refusal why_no_kernel(Value node, const Gpu& gpu) const override {
    return why_no_tensor_cores(node, gpu);
  }

  bool has_tiling_for(Value node, const kernel::EpilogueMap& map) const override {
    const auto holds_blocks = [&](const Tiling& x) { return x.block_n % map.block == 0; };
    return !node->is_quantised() || std::ranges::any_of(all_tilings(), holds_blocks);
  }

  bool may_gain_without_epilogues(StepBuilder& b, const FusedOp& op) const override {
    return Epilogue(b, op).waits_for_loads();
  }

  Variants launches(StepBuilder& b, const FusedOp& op, const GemmCall& call,
                    const std::optional<Prologue>& prologue) const override {
    return wgmma_variants(b, op, {call}, maps_of(call), prologue);
  }
};

struct MmaGemm final : TensorCoreGemm {
  bool is_superseded(Value, const Gpu& gpu) const override { return gpu.uses_wgmma_gemm(); }

  Refusal why_no_kernel(Value node, const Gpu& gpu) const override {
    return why_no_mma_kernel(node, gpu);
  }

  /// Where B's rows are contiguous, its second part must start at a multiple of 16 bytes too.
  bool has_tiling_for(Value node, const kernel::EpilogueMap& map) const override {
    return an_mma_tiling_holds(map.parts, map.block) &&
           (map.parts == 1 || exact_div(node->dim(-1), 8 * map.parts));
  }

  Variants launches(StepBuilder& b, const FusedOp& op, const GemmCall& call,
                    const std::optional<Prologue>& prologue) const override {
    return mma_matmul_variants(b, op, call, prologue);
  }
};

}  // namespace

const KernelFamily& mma_gemm_family() { return instance_of<MmaGemm>(); }
const KernelFamily& wgmma_gemm_family() { return instance_of<WgmmaGemm>(); }

}  // namespace kiln::cuda
