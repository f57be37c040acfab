#include "targets/cuda/codegen/anchor_step.h"

#include <utility>

#include "support/algorithm.h"
#include "support/error.h"
#include "targets/cuda/codegen/families.h"
#include "targets/cuda/codegen/generated.h"

namespace kiln::cuda {
namespace {

using Role = KernelFamily::Role;

/// The variants of an op that has no producer.
class AnchorStep {
 public:
  AnchorStep(StepBuilder& b, const FusedOp& op) : b_(b), op_(op), anchor_(*op.anchor) {}

  Variants run() && {
    // A norm walks its rows in one direction, so the anchor after it takes the other.
    if (op_.prologue && op_.prologue->reduces) {
      prologue_apart();
      b_.turn_around();
    }
    const Families families = families_for(anchor_, b_.gpu());
    const auto add_all = [&](Role role) {
      const size_t before = variants_.size();
      for (const KernelFamily* family : families) {
        if (family->role(anchor_.node, b_.gpu()) == role) add(*family);
      }
      return variants_.size() > before;
    };
    add_all(Role::Specialist);
    ensure(add_all(Role::General) || add_all(Role::Fallback), "an anchor has no kernel");
    return std::move(variants_);
  }

 private:
  void add(const KernelFamily& family) {
    const bool is_only_reader = op_.epilogues.size() == 1 && !op_.stores_anchor;
    const bool fuses_epilogues = std::ranges::all_of(op_.epilogues, [&](const FusedEpilogue& x) {
      return family.takes_epilogue(anchor_, x, is_only_reader, b_.gpu());
    });
    const bool fuses_prologue =
        !op_.prologue || family.takes_prologue(anchor_, *op_.prologue, b_.gpu());
    const auto add_with = [&](bool has_epilogues) {
      FusedOp taken = op_;
      if (!fuses_prologue) taken.prologue = nullptr;
      if (!has_epilogues) {
        taken.epilogues.clear();
        taken.stores_anchor = true;
      }
      for (Variant& variant : family.variants(b_, taken)) {
        if (!has_epilogues) variant = followed_by(std::move(variant), epilogues_apart());
        if (fuses_prologue) {
          variants_.push_back(std::move(variant));
          continue;
        }
        for (const Variant& prologue : prologue_apart())
          variants_.push_back(followed_by(prologue, variant));
      }
    };
    add_with(fuses_epilogues);
    if (fuses_epilogues && !op_.epilogues.empty() && !b_.gpu().options.batch_invariant &&
        family.may_gain_without_epilogues(b_, op_))
      add_with(false);
  }

  const Variants& prologue_apart() {
    if (prologue_apart_.empty()) prologue_apart_ = variants_of(b_, b_.connect(*op_.prologue));
    return prologue_apart_;
  }

  const Variant& epilogues_apart() {
    if (!epilogues_apart_) {
      const auto parts =
          mapped(op_.epilogues, [&](const FusedEpilogue& x) { return b_.connect(*x.kernel); });
      epilogues_apart_ =
          Variant{.name = "apart",
                  .nanoseconds = b_.gpu().time_to_move(2 * anchor_.node->type.bytes()),
                  .calls = {launch_together(b_, parts)}};
    }
    return *epilogues_apart_;
  }

  StepBuilder& b_;
  const FusedOp& op_;
  const Anchor& anchor_;
  Variants variants_;
  Variants prologue_apart_;
  std::optional<Variant> epilogues_apart_;
};

/// Each way to run the producer, followed by each way to run the rest.
Variants one_after_the_other(StepBuilder& b, FusedOp op) {
  const auto producer = std::exchange(op.producer, nullptr);
  const Value next_weights = std::exchange(b.next_weights, weights_of(*op.anchor));
  const Variants firsts = AnchorStep(b, *producer).run();
  b.next_weights = next_weights;
  const Variants seconds = AnchorStep(b, op).run();
  Variants both;
  for (const Variant& first : firsts) {
    for (const Variant& second : seconds) both.push_back(followed_by(first, second));
  }
  return both;
}

Variants pair_variants(StepBuilder& b, const FusedOp& op) {
  const KernelFamily& family = *family_for_pair(*op.producer, op, b.gpu());
  const Variants apart = family.always_pairs(b.gpu()) ? Variants() : one_after_the_other(b, op);
  return joined(apart, family.pair_variants(b, op));
}

/// Tells the builder which of the op's values no other step sees.
void hide_inner_values(StepBuilder& b, const FusedOp& op) {
  if (op.prologue) b.hide(op.prologue->stores[0].output);
  if (op.producer) {
    b.hide(op.producer->anchor->node);
    b.hide(op.producer->only_result());
  }
  op.stores_anchor ? b.forget_read(op.anchor->node) : b.hide(op.anchor->node);
}

/// A lone epilogue may work in place on a residual. It must not on an operand, which other CTAs may
/// still read when one stores its results.
void allow_overwriting(StepBuilder& b, const FusedOp& op) {
  if (op.epilogues.size() != 1 || op.stores_anchor) return;
  const auto bases_of = [](const FusedOp& x) {
    return mapped(x.anchor->operands, std::mem_fn(&StridedView::base));
  };
  Values operands = bases_of(op);
  if (op.prologue) operands = joined(operands, op.prologue->inputs);
  if (op.producer) operands = joined(operands, bases_of(*op.producer));
  const kernel::Kernel& epilogue = *op.epilogues[0].kernel;
  if (std::ranges::find_first_of(operands, epilogue.inputs) == operands.end())
    b.allow_overwriting(epilogue);
}

}  // namespace

Variants anchor_variants(StepBuilder& b, const FusedOp& op) {
  Variants variants = op.producer ? pair_variants(b, op) : AnchorStep(b, op).run();
  hide_inner_values(b, op);
  allow_overwriting(b, op);
  return variants;
}

}  // namespace kiln::cuda
