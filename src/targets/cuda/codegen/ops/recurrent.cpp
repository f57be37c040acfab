// An RNN, a GRU or an LSTM, on kernels/ops/recurrent_simt.cuh or kernels/ops/recurrent_mma.cuh.

#include "targets/cuda/codegen/ops/problem_launcher.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

class RecurrentLayer {
 public:
  RecurrentLayer(StepBuilder& b, const Anchor& anchor)
      : b_(b),
        anchor_(anchor),
        cell_(*anchor.node->as<op::Recurrent>()),
        dtype_(anchor.node->dtype()),
        steps_(anchor.node->dim(0) - cell_.states()),
        directions_(anchor.node->dim(1)),
        batch_(anchor.node->dim(2)),
        width_(anchor.node->dim(3)),
        rounds_(steps_ * (cell_.gates == 3 && !cell_.is_variant ? 2 : 1)) {}

  bool can_use_mma() const {
    return is_narrow_float(dtype_) && b_.gpu().features.mma_sync && !cell_.quantises_state;
  }

  /// With one sequence for each warp, which has the least latency.
  Variant for_few_sequences() const {
    constexpr int kFewSequences = 2;
    Variant variant = without_tensor_cores(1);
    variant.guards = {{batch_, kFewSequences, "the batch size"}};
    return variant;
  }

  /// A step of these takes longer by about one more wait for memory.
  Variant for_many_sequences() const {
    Variant variant =
        can_use_mma() ? on_tensor_cores() : without_tensor_cores(size_of(dtype_) == 8 ? 4 : 8);
    variant.nanoseconds += rounds_ * b_.gpu().costs.dram_latency;
    return variant;
  }

 private:
  Dim states() const { return directions_ * batch_ * width_; }

  std::string spell_activate() const {
    std::string cases;
    for (size_t i = 0; i < cell_.activations.size(); ++i) {
      cases += fmt::format("    if (number == {}) return recurrent::activation<{}>(x, {}, {});\n",
                           i, cell_.activations[i], spell_number(dtype_, cell_.alphas[i]),
                           spell_number(dtype_, cell_.betas[i]));
    }
    return fmt::format(
        "DEVICE static Number activate(int number, Number x) {{\n{}    return x;\n  }}", cases);
  }

  ProblemLauncher launcher_for(std::string_view kernel, int warps,
                               const Dim& fragment_bytes) const {
    constexpr int kPlanes = 4;
    ProblemLauncher launcher(b_, kernel, 32 * warps, dtype_);
    launcher.config.set_int("GATES", cell_.gates)
        .set_bool("REVERSES", cell_.reverses)
        .set_bool("IS_VARIANT", cell_.is_variant)
        .set_bool("QUANTISES_STATE", cell_.quantises_state)
        .set_real("CLIP", cell_.clip, dtype_)
        .set_int("DIRECTIONS", directions_)
        .set_int("WIDTH", width_)
        .add_member(spell_activate());
    launcher.add_tensors(anchor_);
    launcher.add_temporary(kPlanes * states() * size_of(widened(dtype_)));
    launcher.add_temporary(fragment_bytes);
    launcher.add_numbers({steps_, batch_, Round{}});
    return launcher;
  }

  Variant without_tensor_cores(int block_m) const {
    constexpr int kWarps = 5;
    ProblemLauncher launcher = launcher_for("ops/recurrent_simt", kWarps, 0);
    launcher.config.set_int("BLOCK_M", block_m);
    const Dim blocks = directions_ * ceil_div(batch_, block_m) * ceil_div(width_, kWarps);
    Variant variant = launcher.variant(
        {{"start_states", ceil_div(states(), 32 * kWarps)}, {"time_step", blocks, rounds_}});
    variant.name += std::to_string(block_m);
    return variant;
  }

  Variant on_tensor_cores() const {
    constexpr int kWarps = 8, kFragmentBytes = 512;
    const Dim fragments = directions_ *
                          (ceil_div(width_, 8) * cell_.gates + 2 * ceil_div(batch_, 8)) *
                          ceil_div(width_, 32);
    const Dim blocks = directions_ * ceil_div(batch_, 4 * kWarps) * ceil_div(width_, 8);
    return launcher_for("ops/recurrent_mma", kWarps, fragments * kFragmentBytes)
        .variant({{"fill_fragments", ceil_div(fragments, kWarps)},
                  {"start_states", ceil_div(states(), 32 * kWarps)},
                  {"time_step", blocks, rounds_}});
  }

  StepBuilder& b_;
  const Anchor& anchor_;
  const op::Recurrent& cell_;
  DType dtype_;
  Dim steps_, directions_, batch_, width_, rounds_;
};

struct RecurrentFamily final : KernelFamily {
  bool serves(Value node) const override { return node->is<op::Recurrent>(); }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    const Value node = op.anchor->node;
    const RecurrentLayer layer(b, *op.anchor);
    b.step.flops = 2 * node->inputs[0]->type.count() * node->dim(3);
    b.step.flop_cost = layer.can_use_mma() ? 1 : 16;
    if (b.gpu().options.batch_invariant) return {layer.for_many_sequences()};
    return {layer.for_few_sequences(), layer.for_many_sequences()};
  }
};

}  // namespace

const KernelFamily& recurrent_family() { return instance_of<RecurrentFamily>(); }

}  // namespace kiln::cuda
