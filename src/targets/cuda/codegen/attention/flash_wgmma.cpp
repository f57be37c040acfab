// Attention in 16 bits, on kernels/attention/flash_wgmma.cuh.

#include "support/algorithm.h"
#include "targets/cuda/codegen/attention/packed.h"
#include "targets/cuda/codegen/attention/problem.h"
#include "targets/cuda/codegen/epilogue.h"

namespace kiln::cuda {
namespace {

struct FlashWgmma final : AttentionFamily {
  struct FlashTiling {
    int consumers, block_n;
    /// In nanoseconds, for a tile of queries and 128 keys. Fewer warpgroups hide less of the
    /// softmax. The ratios are measured on an H100, and the scale follows roughly from its peak
    /// rate.
    int time;

    int block_m() const { return 64 * consumers; }
  };

  static constexpr int kTimeOfTwoConsumers = 1208;

  static bool has_wide_heads(const AttentionSizes& sizes) { return sizes.largest_head() > 128; }

  /// The terms for blocks of 128 keys if the registers can hold what they prefetch, and else of 64.
  static std::optional<FragmentTerms> unroll_widest(const FusedOp& op) {
    const AttentionSizes sizes(op.anchor->node);
    const int spare_registers = sizes.value_size > 64 ? 12 : 44;
    if (!is_fixed(sizes.keys, 64) && !has_wide_heads(sizes)) {
      auto wide = unroll_terms(op, 128);
      if (!wide || wide->wanted_registers <= spare_registers) return wide;
    }
    return unroll_terms(op, 64);
  }

  /// The widest results leave none for prefetched terms. The general kernel then does them in
  /// slices.
  static bool lacks_registers(const AttentionSizes& sizes, const FragmentTerms& fragment) {
    constexpr int kWidestValues = 192, kSpareRegisters = 8;
    return sizes.value_size > kWidestValues && fragment.wanted_registers > kSpareRegisters;
  }

  /// A score_mod for each score needs registers that more consumers do not leave.
  static std::vector<FlashTiling> tilings_for(const AttentionSizes& sizes,
                                              const std::optional<FragmentTerms>& fragment,
                                              const Gpu& gpu) {
    if (has_wide_heads(sizes)) return {{2, 64, kTimeOfTwoConsumers}};
    const FlashTiling smallest = {2, fragment ? fragment->block_n : 128, kTimeOfTwoConsumers};
    static_assert(kPackedTileRows == 2 * 64);
    if (fragment || sizes.largest_head() > 64 || sizes.is_packed) return {smallest};
    // Blocks of another number of keys would sum in another order.
    if (gpu.options.batch_invariant) return {smallest, {3, 128, 1552}};
    return {smallest, {3, 128, 1552}, {4, 64, 2048}};
  }

  /// Terms that are loaded for each score go through L1, which has what shared memory leaves. So
  /// the launch then asks only for the kernel's tiles, and a little for its barriers and labels.
  static int shared_bytes_for(const AttentionSizes& sizes, const FlashTiling& tiling,
                              bool loads_terms, const Gpu& gpu) {
    constexpr int kPanelRowBytes = 128, kOtherBytes = 2048;
    if (!loads_terms || has_wide_heads(sizes)) return gpu.features.shared_bytes;
    const int key_panels = sizes.key_size > 64 ? 2 : 1;
    const int value_panels = sizes.value_size > 64 ? 2 : 1;
    const int stages = key_panels + value_panels == 2 ? 4 : 2;
    const int rows = tiling.block_m() * (2 * key_panels + value_panels) +
                     tiling.block_n * stages * (key_panels + value_panels);
    return rows * kPanelRowBytes + kOtherBytes;
  }

  /// `shape` has the axes (batch, head, row, element).
  static TensorMap map_of(const Address& address, DType dtype, const Shape& shape,
                          const Shape& strides, int box_rows) {
    const auto bytes = [&](int axis) {
      return shape[axis] == 1 ? 16 : strides[axis] * size_of(dtype);
    };
    return {address,
            dtype,
            {shape[3], shape[2], shape[1], shape[0]},
            {bytes(2), bytes(1), bytes(0)},
            {64, box_rows}};
  }

  /// For packed rows [tokens, heads, size]. See Problem::packed_box() for its axes.
  static TensorMap packed_map_of(StepBuilder& b, Address address, Value rows, const Shape& strides,
                                 int box_rows) {
    constexpr int kWindow = 64;
    const Dim margin = kWindow * strides[0] * size_of(rows->dtype());
    address.offset += -margin;
    // No byte before the buffer is touched, but the map's base should lie in mapped memory too.
    b.require_margin(margin);
    return map_of(address, rows->dtype(), {rows->dim(0) + 1, rows->dim(1), kWindow, rows->dim(2)},
                  strides_by_heads(strides), box_rows);
  }

  /// Spells where the result goes: through a tensor map, or to the epilogue.
  static std::string connect_result(StepBuilder& b, const FusedOp& op,
                                    const AttentionProblem& problem, Parameters& parameters) {
    if (!op.epilogues.empty()) return Epilogue(b, op).lambda(parameters, 8);
    const Value destination = op.anchor->destination;
    const Shape strides = strides_of(destination->shape());
    if (problem.is_packed)
      return parameters.add("out",
                            packed_map_of(b, b.write(destination), destination, strides, 16));
    return parameters.add(
        "out", map_of(b.write(destination), problem.dtype,
                      {problem.batch, problem.heads, problem.queries, problem.value_size},
                      problem.puts_heads_first() ? strides : select(strides, {0, 2, 1, 3}), 16));
  }

  Refusal why_not(Value node, const Gpu& gpu) const override {
    if (!gpu.features.wgmma) return "the device has no wgmma";
    return why_not_16_bit_heads(node, gpu, 256);
  }

  /// It runs between two tiles, with few registers to spare, so it must be short and load nothing.
  bool takes_epilogue(const Anchor& anchor, const FusedEpilogue& epilogue, bool is_only_reader,
                      const Gpu&) const override {
    constexpr size_t kMostInstructions = 8;
    const kernel::Kernel& kernel = *epilogue.kernel;
    return is_only_reader && epilogue.map && epilogue.map->reads_only_its_own() &&
           !anchor.node->is_packed_attention() && !has_wide_heads(AttentionSizes(anchor.node)) &&
           anchor.destination == anchor.node && is_fixed(anchor.node->dim(2), 1 << 16) &&
           kernel.inputs.size() == 1 && kernel.faults.empty() &&
           kernel.instructions.size() <= kMostInstructions && !has_costly_function(kernel);
  }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    const Gpu& gpu = b.gpu();
    const auto fragment = unroll_widest(op);
    if (fragment && lacks_registers(AttentionSizes(op.anchor->node), *fragment)) return {};
    const AttentionProblem problem(b, op, fragment);
    Parameters parameters = problem.parameters;
    for (const int i : {0, 1, 2}) {
      const StridedView& view = op.anchor->operands[i];
      const Value operand = op.anchor->node->inputs[i];
      const Address address = b.read(view.base, view.offset);
      parameters.add({"qkv"[i]},
                     problem.is_packed
                         ? packed_map_of(b, address, operand, view.strides, 64)
                         : map_of(address, problem.dtype, operand->shape(), view.strides, 64));
    }
    const std::string body =
        fmt::format("  Kernel::run(q, k, v, {}, {});\n", connect_result(b, op, problem, parameters),
                    problem.arguments);
    return mapped(tilings_for(problem, fragment, gpu), [&](const FlashTiling& tiling) {
      const int shared_bytes =
          shared_bytes_for(problem, tiling, fragment && !fragment->loads.empty(), gpu);
      KernelConfig config = problem.config.for_kernel("attention/flash_wgmma");
      config.set_int("CONSUMERS", tiling.consumers)
          .set_int("BLOCK_N", tiling.block_n)
          .set_int("SHARED_BYTES", shared_bytes);
      const Dim tiles = problem.batch * problem.heads * ceil_div(problem.queries, tiling.block_m());
      const Entry entry{"flash_wgmma_kernel", body, minimum(tiles, gpu.sms),
                        128 * (tiling.consumers + 1), shared_bytes};
      const Dim time = ceil_div(tiles, gpu.sms) * ceil_div(problem.keys, 128) * tiling.time;
      return problem.complete({fmt::format("{}x{}", tiling.block_m(), tiling.block_n),
                               {},
                               problem.least_time() + problem.scaled(time),
                               {b.launch(config, parameters, entry)}});
    });
  }
};

}  // namespace

const KernelFamily& flash_wgmma_family() { return instance_of<FlashWgmma>(); }

}  // namespace kiln::cuda
