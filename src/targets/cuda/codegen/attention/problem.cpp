#include "targets/cuda/codegen/attention/problem.h"

#include <cmath>

#include "ir/products.h"
#include "passes/hidden_keys.h"
#include "support/algorithm.h"
#include "support/text.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

/// Whether a block mask was made without the biases.
bool omits_terms(Value attention, Value block_mask) {
  return terms_of(block_mask).size() < terms_of(attention).size();
}

bool is_widened_float16(Value term) {
  if (term->is_view()) return is_widened_float16(term->inputs[0]);
  return term->applies(ScalarOp::Cast) && term->inputs[0]->dtype() == DType::F16;
}

/// Whether the score_mod may give a finite logit so low that its exponent would overflow.
bool has_huge_masks(Value attention) {
  const ScoreMod& mod = attention->attention()->score_mod;
  const Values terms = terms_of(attention);
  auto next_term = terms.begin();
  for (const ScoreStep& step : mod) {
    const Value term = step.takes_term() ? *next_term++ : nullptr;
    const bool is_huge =
        step.kind == ScoreStep::Add
            ? !is_widened_float16(term)
            : std::isfinite(step.number) && std::fabs(step.number) > 2 * score_range_of(DType::F16);
    if (is_huge) return true;
  }
  return gain_of(mod) != 1;
}

}  // namespace

AttentionSizes::AttentionSizes(Value attention)
    : dtype(attention->dtype()),
      is_packed(attention->is_packed_attention()),
      batch(is_packed ? terms_of(attention)[0]->dim(0) : attention->dim(0)),
      queries(is_packed ? terms_of(attention)[0]->dim(2) : attention->dim(1)),
      heads(attention->dim(-2)),
      kv_heads(attention->inputs[1]->dim(1)),
      keys(is_packed ? queries : attention->inputs[1]->dim(2)),
      key_size(attention->inputs[0]->dim(-1).offset()),
      value_size(attention->dim(-1).offset()) {}

Refusal AttentionFamily::why_not(Value node, const Gpu& gpu) const {
  constexpr int kLargestHead = 256;
  if (!gpu.has(Pass::FuseAttention)) return "the pass fuse_attention is off";
  if (node->dtype() == DType::F64) return "there is no kernel for float64";
  if (!gpu.has_mma_for(node->dtype())) return "before sm_80, the kernels take only float16";
  for (const Dim& size : {node->inputs[0]->dim(-1), node->dim(-1)}) {
    if (!size.is_constant()) return "the head size is not fixed; --fix-dim can fix it";
    if (size.offset() < 1 || size.offset() > kLargestHead)
      return fmt::format("the head size is {}, and the kernels take from 1 to {}", size,
                         kLargestHead);
  }
  const op::Attention& attention = *node->attention();
  const auto is_ordinary = [](double x) { return x > 1e-30 && x < 1e30; };
  const double gain = gain_of(attention.score_mod);
  if (!is_ordinary(attention.scale) || !is_ordinary(gain) || !is_ordinary(attention.scale * gain) ||
      (attention.softcap != 0 && !is_ordinary(attention.softcap)))
    return "the scale or the cap is not an ordinary positive number";
  return std::nullopt;
}

Refusal AttentionFamily::why_not_16_bit_heads(Value node, const Gpu& gpu, int largest) const {
  if (Refusal reason = AttentionFamily::why_not(node, gpu)) return reason;
  const AttentionSizes sizes(node);
  if (!is_narrow_float(sizes.dtype)) return "the type has more than 16 bits";
  if (!sizes.has_whole_chunks() || sizes.largest_head() > largest)
    return fmt::format("the head size is above {}, or no multiple of 8", largest);
  return std::nullopt;
}

bool AttentionFamily::can_read(Value node, int operand, const StridedView& view) const {
  if (KernelFamily::can_read(node, operand, view)) return true;
  if (operand > 2) return false;  // Offsets and block masks are dense.
  const AttentionSizes sizes(node);
  const int unit = sizes.has_whole_chunks() ? sizes.chunk() : 1;
  for (int axis = 0; axis < node->rank() - 1; ++axis) {
    const Dim& stride = view.strides[axis];
    if (node->inputs[operand]->dim(axis) == 1) continue;
    if (stride == 0 || !is_nonnegative(stride) || !exact_div(stride, unit)) return false;
  }
  return view.strides.back() == 1 && exact_div(view.offset, unit);
}

std::optional<FragmentTerms> unroll_terms(const FusedOp& attention, int block_n) {
  const Value node = attention.anchor->node;
  if (!varies_by_query(*attention.terms, AttentionSizes(node).queries)) return std::nullopt;
  return FragmentTerms(*attention.terms, terms_of(node)[0]->shape(), block_n);
}

bool needs_3xtf32(DType dtype, const Gpu& gpu) {
  return dtype == DType::F32 && !gpu.options.allows_tf32;
}

AttentionProblem::AttentionProblem(StepBuilder& b, const FusedOp& op,
                                   const std::optional<FragmentTerms>& fragment)
    : AttentionSizes(op.anchor->node),
      score_mod(b, op.anchor->node->as<op::Attention>()->score_mod, *op.terms, queries, fragment),
      parameters(score_mod.captures),
      b_(b),
      anchor_(*op.anchor),
      is_unrolled_(fragment.has_value()) {
  // Bounding the scores reads Q and K once more. From this length on, that takes under a sixth of
  // the attention's time, and so less than skipping what a finite mask hides can save.
  constexpr int kShortestBounded = 1024;
  const Value node = anchor_.node;
  const op::Attention& attention = *node->as<op::Attention>();
  const Value mask = node->inputs.back()->is<op::BlockMask>() ? node->inputs.back() : nullptr;
  const double gap = certain_gap(attention);
  if (mask && !is_packed && !omits_terms(node, mask) && gap > kSmallestHidingGap &&
      !masks_are_zero_or_below(attention.score_mod, terms_of(node), -gap))
    bounded_heads_ = batch * heads * indicate_less(kShortestBounded - 1, minimum(queries, keys));
  configure(mask);

  const std::string backwards = b.add_direction(parameters);
  problem_ = fmt::format(
      "{}, int({})",
      parameters.spell_ints({batch, heads, floor_div(heads, kv_heads), queries, keys}), backwards);
  if (mask) {
    problem_ += ", block_mask, " + parameters.spell_ints(sublist(mask->shape(), 0, 3));
    parameters.add("const u8*", "block_mask", b.read(anchor_.operands.back().base));
    // The block mask's kernel has looked at its terms already.
    if (!omits_terms(node, mask)) b.step.finds_faults = false;
  }
  if (bounded_heads_ != 0) {
    problem_ += ", bounded_heads != 0 ? is_small : nullptr";
    parameters.add("u8*", "is_small", b.temporary(bounded_heads_));
    parameters.add("i64", "bounded_heads", bounded_heads_);
  }
  std::string problem = fmt::format("{{{}}}", problem_);
  if (is_packed) {
    parameters.add("const i64*", "offsets", b.read(anchor_.operands[3].base));
    const auto list = std::ranges::find_if(node->inputs, &Node::is<op::TileList>);
    const std::string tiles = parameters.add_optional(
        "const attention::PackedTile*", "tiles",
        list == node->inputs.end() ? std::nullopt : std::optional(b.read(*list)));
    problem = fmt::format("attention::Problem<Config>{}.packed(offsets, {})", problem, tiles);
  }
  arguments = fmt::format("{}, {}", problem, score_mod.instance);
  b.step.flops = attention_flops(node);
  b.step.flop_cost = is_narrow_float(dtype) ? 1 : needs_3xtf32(dtype, b.gpu()) ? 6 : 2;
}

void AttentionProblem::configure(Value block_mask) {
  config = logits_config(anchor_.node, score_mod, b_.gpu());
  config.set_bool("HAS_BLOCK_MASK", block_mask != nullptr)
      .set_bool("HAS_UNCLASSIFIED_TERMS", block_mask ? omits_terms(anchor_.node, block_mask)
                                                     : !terms_of(anchor_.node).empty())
      .set_bool("HAS_BOUNDS", bounded_heads_ != 0);
}

KernelConfig logits_config(Value node, const ScoreModCode& score_mod, const Gpu& gpu) {
  // Below this, a score that is rounded to float32 is off by much less than one.
  constexpr double kHugeScore = 1e6;
  const op::Attention& attention = *node->attention();
  const ScoreMod& mod = attention.score_mod;
  const AttentionSizes sizes(node);
  return KernelConfig()
      .set_type("Element", sizes.dtype)
      .set_int("KEY_SIZE", sizes.key_size)
      .set_int("VALUE_SIZE", sizes.value_size)
      .set_bool("IS_PACKED", sizes.is_packed)
      .set_bool("BATCH_INVARIANT", gpu.options.batch_invariant)
      .set_real("SCALE", attention.scale)
      .set_real("SOFTCAP", attention.softcap)
      .set_real("MASKED", op::Attention::kMasked)
      .set_bool("ROUNDS_MASKS", attention.rounds_masks)
      .set_bool("ZERO_HIDDEN_ROWS", attention.zero_hidden_rows)
      .set_bool("ZERO_NAN_ROWS", attention.zero_nan_rows)
      .set_bool("IS_ADDITIVE", is_additive(mod))
      .set_bool("CLAMPS", clamps(mod))
      .set_real("GAIN", gain_of(mod))
      .set_bool("HAS_HUGE_SCORES", attention.score_range > kHugeScore)
      .set_bool("HAS_HUGE_MASKS", has_huge_masks(node))
      .set_bool("IS_3XTF32", needs_3xtf32(sizes.dtype, gpu))
      .add_member(score_mod.definition);
}

std::string AttentionProblem::connect_matrix(Parameters& own, int operand) const {
  const StridedView& view = anchor_.operands[operand];
  std::string members =
      own.add(pointer_to_const(dtype), {"qkv"[operand]}, b_.read(view.base, view.offset));
  const Shape strides = strides_by_heads(view.strides);
  for (const int axis : {0, 1, 2}) members += ", " + own.spell(strides[axis]);
  return "{" + members + "}";
}

std::string AttentionProblem::connect_matrices(Parameters& own) const {
  const auto matrices = mapped(sequence(0, 3), [&](int i) { return connect_matrix(own, i); });
  own.add(pointer_to(dtype), "out", b_.write(anchor_.destination));
  return join(matrices);
}

Dim AttentionProblem::least_time() const {
  return b_.gpu().time_to_move(batch * kv_heads * keys * (key_size + value_size) * size_of(dtype));
}

Dim AttentionProblem::scaled(const Dim& time) const {
  const auto passes = static_cast<int>(b_.step.flop_cost);
  return time * passes * ceil_div(Dim(key_size + value_size), 128);
}

// At sizes for which no head is bounded, the launch has no blocks and is left out.
Variant AttentionProblem::complete(Variant variant) const {
  constexpr int kThreads = 512;
  variant.guards.push_back({1, keys, "the least number of keys"});
  if (is_unrolled_) {
    variant.guards.push_back(
        {maximum(queries, keys), FragmentTerms::kLongestSequence, "the length of a sequence"});
  }
  if (bounded_heads_ == 0) return variant;
  const op::Attention& attention = *anchor_.node->as<op::Attention>();
  KernelConfig own_config = config.for_kernel("attention/score_bounds");
  own_config.set_int("THREADS", kThreads)
      .set_int("V", has_whole_chunks() ? chunk() : 1)
      .set_real("SMALL_PRODUCT", small_score(attention) / attention.scale);
  Parameters own = parameters;
  const std::string q = connect_matrix(own, 0);
  const std::string k = connect_matrix(own, 1);
  const Entry entry{
      .name = "score_bounds_kernel",
      .body = fmt::format("  Kernel::run({}, {}, is_small, {{{}}});\n", q, k, problem_),
      .blocks = bounded_heads_,
      .threads = kThreads,
      .blocks_per_sm = 0};
  const Dim time = minimum(bounded_heads_, 1) * b_.gpu().costs.launch;
  return followed_by({.nanoseconds = time, .calls = {b_.launch(own_config, own, entry)}}, variant);
}

}  // namespace kiln::cuda
