#include "targets/cuda/codegen/attention/block_mask.h"

#include <cmath>

#include "passes/hidden_keys.h"
#include "passes/rewriter.h"
#include "support/algorithm.h"
#include "targets/cuda/codegen/attention/score_mod.h"
#include "targets/cuda/codegen/attention/term_axes.h"
#include "targets/cuda/codegen/family.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

/// Steps of a score_mod, with their terms.
struct ScoreSteps {
  ScoreMod mod;
  Values terms;

  bool is_absolute() const { return masks_are_zero_or_below(mod, terms, -HUGE_VAL); }
};

ScoreSteps without_biases(const ScoreSteps& all) {
  ScoreSteps masks;
  auto next_term = all.terms.begin();
  for (const ScoreStep& step : all.mod) {
    const Value term = step.takes_term() ? *next_term++ : nullptr;
    if (step.kind == ScoreStep::Add && !may_hide_keys(term)) continue;
    masks.mod.push_back(step);
    if (term) masks.terms.push_back(term);
  }
  return masks;
}

/// Makes block masks for the attentions of one graph, where they can pay.
class BlockMaskMaker {
 public:
  explicit BlockMaskMaker(const Graph& graph) : variation_(graph), uses_(graph.use_counts()) {}

  /// It has a 1 on each of the first three axes along which its terms do not vary. Null, if it is
  /// not worth making. `old` is in the graph that `b` rebuilds.
  Value make(Rewriter& b, Value old) const {
    const op::Attention& attention = *old->as<op::Attention>();
    const ScoreSteps all = {attention.score_mod, terms_of(old)};
    const ScoreSteps masks = without_biases(all);
    if (masks.terms.empty() || is_fixed(all.terms[0]->dim(kKeyAxis), op::BlockMask::kBlock))
      return nullptr;
    // A bias can make up for a finite mask, but not for -inf.
    const ScoreSteps& steps = masks.is_absolute() ? masks : all;
    const std::vector<bool> varies = variation_.of(old, steps.terms);
    if (varies[kQueryAxis] && has_own_dense_term(steps, masks, varies[kHeadAxis])) return nullptr;

    const Value offsets = offsets_of(old);
    Values terms = mapped(steps.terms, [&](Value term) { return b[term]; });
    for (const int axis : {kBatchAxis, kHeadAxis, kQueryAxis}) {
      if (varies[axis] || (axis == kBatchAxis && offsets)) continue;
      for (Value& term : terms) term = b.slice(term, axis, 0, minimum(term->dim(axis), 1));
    }
    const Shape& shape = terms[0]->shape();
    if (offsets) terms.push_back(b[offsets]);
    const auto blocks = [&](int axis) { return ceil_div(shape[axis], op::BlockMask::kBlock); };
    return b.add(op::BlockMask{steps.mod, steps.is_absolute() ? HUGE_VAL : certain_gap(attention)},
                 terms, {DType::U8, {shape[0], shape[1], blocks(2), blocks(3)}});
  }

 private:
  /// Whether a term that no other layer shares may have a different number for every score.
  /// Classifying those takes longer than the attention, and so than any skipping saves.
  bool has_own_dense_term(const ScoreSteps& steps, const ScoreSteps& masks,
                          bool varies_by_head) const {
    auto next_term = steps.terms.begin();
    for (const ScoreStep& step : steps.mod) {
      const Value term = step.takes_term() ? *next_term++ : nullptr;
      if (step.kind != ScoreStep::Add || uses_[term->id] > 1) continue;
      if (!contains(masks.terms, term)) return true;
      if (varies_by_head && !is_zero_or_below(term, -kSmallestHidingGap)) return true;
    }
    return false;
  }

  TermVariation variation_;
  std::vector<int> uses_;
};

struct BlockMaskFamily final : KernelFamily {
  bool serves(Value node) const override { return node->is<op::BlockMask>(); }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    constexpr int kThreads = 256, kBlocksPerShare = 16;
    const Value node = op.anchor->node;
    const op::BlockMask& mask = *node->as<op::BlockMask>();
    const bool is_relative = std::isfinite(mask.certain_gap);
    const Shape& shape = node->inputs[0]->shape();
    const ScoreModCode score_mod(b, mask.score_mod, *op.terms, shape[2]);
    KernelConfig config("attention/block_mask");
    config.set_int("THREADS", kThreads)
        .set_real("SMALLEST_HIDING_GAP", kSmallestHidingGap)
        .set_bool("IS_RELATIVE", is_relative)
        .add_member(score_mod.definition);

    const Dim shares = is_relative ? 1 : ceil_div(node->dim(3), kBlocksPerShare);
    Parameters parameters = score_mod.captures;
    parameters.add("u8*", "codes", b.write(node));
    const std::string offsets = parameters.add_optional(
        "const i64*", "offsets",
        offsets_of(node) ? std::optional(b.read(op.anchor->operands[0].base)) : std::nullopt);
    const std::string body =
        fmt::format("  Kernel::run(codes, {}, {}, {}, {});\n", offsets,
                    parameters.spell_ints({shape[1], shape[2], shape[3], shares}),
                    spell_number(DType::F32, mask.certain_gap), score_mod.instance);
    const Entry entry{"make_block_mask", body, product(sublist(node->shape(), 0, 3)) * shares,
                      kThreads};
    return {{"block_mask",
             {},
             b.gpu().time_to_move(node->inputs[0]->type.bytes()),
             {b.launch(config, parameters, entry)}}};
  }
};

}  // namespace

std::optional<Graph> add_block_masks(const Graph& graph, const Gpu& gpu) {
  const auto has_terms = [](Value node) {
    return node->is<op::Attention>() && !terms_of(node).empty();
  };
  if (std::ranges::none_of(graph.nodes(), has_terms)) return std::nullopt;
  const BlockMaskMaker maker(graph);
  return Rewriter::rebuild(
      graph, gpu.options.passes.builder_options(), [&](Rewriter& b, Value old) {
        const Value node = b.copy(old);
        const Value mask = has_terms(old) ? maker.make(b, old) : nullptr;
        return mask ? b.add(node->op, joined(node->inputs, {mask}), node->type) : node;
      });
}

const KernelFamily& block_mask_family() { return instance_of<BlockMaskFamily>(); }

}  // namespace kiln::cuda
