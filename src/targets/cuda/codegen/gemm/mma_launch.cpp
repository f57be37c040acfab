#include "targets/cuda/codegen/gemm/mma_launch.h"

#include "ir/products.h"
#include "support/algorithm.h"
#include "targets/cuda/codegen/epilogue.h"
#include "targets/cuda/codegen/gemm/mma_tilings.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

/// All of a launch that does not depend on its tiling.
class MmaLaunch {
 public:
  MmaLaunch(StepBuilder& b, const FusedOp& op, const GemmCall& call)
      : b_(b), anchor_(*op.anchor), epilogue_(b, op), problem_{call} {
    problem_.parts = epilogue_.parts();
    problem_.block = epilogue_.block();
    problem_.effort = epilogue_.effort();
  }

  Variants for_matmul(const std::optional<Prologue>& prologue) && {
    set_filter(config_, {}, {});
    config_.set_bool("HAS_PROLOGUE", prologue.has_value());
    const std::string a = connect_matrices("a", call().a);
    return variants(a, prologue ? prologue->lambda(b_, parameters_) : "nullptr", {});
  }

  Variants for_convolution() && {
    const Value node = anchor_.node;
    problem_.taps = product(taps_of(node)).offset();
    problem_.groups = node->conv()->groups;
    set_filter(config_, taps_of(node), sliding_of(node));
    config_.set_bool("HAS_PROLOGUE", false).set_int("AXES", node->rank() - 2);
    // The kernel counts chunks of 16 bytes in 32 bits.
    const Guard fits = {anchor_.operands[0].base->type.bytes(), int64_t{INT32_MAX} * 16,
                        "the number of bytes in the images"};
    return variants(connect_image(), "nullptr", {fits});
  }

 private:
  const GemmCall& call() const { return problem_.call; }

  std::string connect_matrices(const std::string& name, const GemmOperand& operand) {
    parameters_.add(pointer_to_const(call().operand_type), name, operand.address);
    const std::string pitch = parameters_.spell(operand.leading_stride);
    return fmt::format("{{{}, {}, {}}}", name, pitch,
                       parameters_.spell(is_batched(call(), operand) ? operand.batch_stride : 0));
  }

  /// The Image of kernels/conv/gathered_windows.cuh.
  std::string connect_image() {
    const Value node = anchor_.node;
    const auto stride = [&](int axis) {
      return floor_div(anchor_.operands[0].strides[axis], 16 / size_of(call().operand_type));
    };
    Shape members = {stride(0)};
    for (int axis = node->rank() - 2; axis > 0; --axis) {
      members = joined(members, {node->inputs[0]->dim(axis), stride(axis), node->dim(axis),
                                 -sliding_of(node).before[axis - 1]});
    }
    parameters_.add("const void*", "image", call().a.address);
    return fmt::format("{{image, {}}}", parameters_.spell_ints(members));
  }

  std::vector<MmaTiling> tilings_to_compile() const {
    const Gpu& gpu = b_.gpu();
    const std::vector<MmaTiling> usable = problem_.usable_tilings(gpu);
    const auto named = std::ranges::find(usable, gpu.options.matmul, &MmaTiling::name);
    if (named != usable.end()) return {*named};
    return gpu.options.tunes ? usable : problem_.shortlist(gpu);
  }

  Variants variants(const std::string& a, const std::string& prologue, const Guards& of_a) {
    constexpr int kMostRows = 1 << 30, kMostTiles = 1 << 28;  // The kernel counts in 32 bits.
    configure();
    const std::string finish = epilogue_.lambda(parameters_, epilogue_.vector_width());
    const std::string weights = connect_matrices("b", call().b);
    const std::string columns = connect_scale_and_bias(b_, anchor_, call(), parameters_);
    const Value residual = epilogue_.residual();
    config_.set_int("RESIDUAL_SIZE", residual ? size_of(residual->dtype()) : 0);
    const std::string prefetched =
        residual ? parameters_.add("const char*", "residual", b_.address_of(residual)) : "";
    const std::string backwards = b_.add_direction(parameters_);
    const std::string body = fmt::format(
        "  Kernel::run({}, {}, {{{}}}, {{{}, int({})}}, {{{}}},\n  {}, {});\n", a, weights, columns,
        parameters_.spell_ints({call().batch, call().m}), backwards, prefetched, prologue, finish);

    const std::vector<MmaTiling> tilings = tilings_to_compile();
    const std::vector<Call> calls =
        b_.launch_each(mapped(tilings, [&](const MmaTiling& x) { return instance_for(x, body); }));
    Variants all;
    for (size_t i = 0; i < tilings.size(); ++i) {
      const Guards guards = {{call().m, kMostRows, "the number of rows"},
                             {problem_.tiles(tilings[i]), kMostTiles, "the number of tiles"}};
      all.push_back({tilings[i].name(),
                     joined(guards, of_a),
                     problem_.time(tilings[i], b_.gpu()),
                     {calls[i]}});
    }
    return all;
  }

  void configure() {
    const op::Conv* conv = anchor_.node->conv();
    config_.set_type("Element", call().operand_type)
        .set_type("Result", call().result_type)
        .set_int("N", call().n)
        .set_int("K", call().k)
        .set_bool("A_IS_K_MAJOR", !call().a.is_column_major)
        .set_bool("B_IS_K_MAJOR", call().b.is_column_major)
        .set_bool("HAS_BIAS", call().bias.has_value())
        .set_bool("IS_CONVOLUTION", conv != nullptr)
        .set_bool("IS_ZERO_PADDED", conv && conv->pads_weights)
        .set_bool("HAS_CP_ASYNC", b_.gpu().features.mma_sync)
        .set_int("GROUPS", problem_.groups)
        .set_int("V", epilogue_.vector_width())
        .set_int("PARTS", problem_.parts);
  }

  Instantiation instance_for(const MmaTiling& tiling, const std::string& body) const {
    const int vectors = tiling.block_m * tiling.block_n / problem_.parts / epilogue_.vector_width();
    KernelConfig config = config_;
    config.set_int("BLOCK_M", tiling.block_m)
        .set_int("BLOCK_N", tiling.block_n)
        .set_int("WARPS_M", tiling.warps_m)
        .set_int("WARPS_N", tiling.warps_n)
        .set_int("K_TILE_BYTES", tiling.k_tile_bytes)
        .set_int("STAGES", tiling.stages)
        .set_int("ITEMS", std::clamp(vectors / tiling.threads(), 1, epilogue_.most_items()));
    return {config, parameters_,
            Entry{.name = fmt::format("{}_mma_{}", b_.step.name, tiling.name()),
                  .body = body,
                  .blocks = problem_.tiles(tiling),
                  .threads = tiling.threads(),
                  .shared_bytes = problem_.layout(tiling).bytes,
                  .blocks_per_sm = tiling.ctas_per_sm}};
  }

  StepBuilder& b_;
  const Anchor& anchor_;
  const Epilogue epilogue_;
  MmaProblem problem_;
  KernelConfig config_{"gemm/mma_gemm"};
  Parameters parameters_;
};

}  // namespace

Refusal why_no_mma_kernel(Value product, const Gpu& gpu) {
  if (Refusal reason = why_no_tensor_cores(product, gpu)) return reason;
  // A library takes no integers, and picks its kernel by the sizes.
  const bool can_leave_it =
      is_float(product->dtype()) && !gpu.forces_ours() && !gpu.options.batch_invariant;
  if (gpu.costs.favours_libraries && can_leave_it &&
      (product->conv() ? gpu.has_cudnn : gpu.has_cublas))
    return "the library is much faster on this device";
  return std::nullopt;
}

Variants mma_matmul_variants(StepBuilder& b, const FusedOp& op, const GemmCall& call,
                             const std::optional<Prologue>& prologue) {
  return MmaLaunch(b, op, call).for_matmul(prologue);
}

Variants mma_convolution_variants(StepBuilder& b, const FusedOp& op) {
  const Anchor& anchor = *op.anchor;
  const Value node = anchor.node;
  const ProductOperands operands = ProductOperands::of(node);
  const GemmCall call{.operand_type = operands.input->dtype(),
                      .result_type = node->dtype(),
                      .batch = 1,
                      .m = product(sublist(node->shape(), 0, node->rank() - 1)),
                      .n = node->dim(-1),
                      .k = operands.weights->dim(-2),
                      .a = {b.read(anchor.operands[0].base, anchor.operands[0].offset)},
                      .b = {b.read(anchor.operands[1].base), true, terms_per_sum(node)},
                      .bias = read_row(b, anchor, operands.bias)};
  count_flops(b, {node});
  return MmaLaunch(b, op, call).for_convolution();
}

}  // namespace kiln::cuda
