#pragma once

#include "targets/cuda/codegen/attention/score_mod.h"
#include "targets/cuda/codegen/family.h"

/// What the attention families share.
namespace kiln::cuda {

struct AttentionSizes {
  explicit AttentionSizes(Value attention);

  int64_t largest_head() const { return std::max(key_size, value_size); }
  /// The elements in 16 bytes, which is what cp.async and TMA move at a time.
  int chunk() const { return 16 / size_of(dtype); }
  bool has_whole_chunks() const { return key_size % chunk() == 0 && value_size % chunk() == 0; }

  DType dtype;
  Dim batch, queries, heads, kv_heads, keys;
  int64_t key_size, value_size;  ///< Of a head, if they are fixed.
};

/// The answers that every attention kernel gives.
struct AttentionFamily : KernelFamily {
  bool serves(Value node) const override { return node->is<op::Attention>(); }
  Refusal why_not(Value node, const Gpu& gpu) const override;
  bool can_read(Value node, int operand, const StridedView& view) const override;

  /// As why_not(), for a kernel that takes only 16-bit heads of up to 128 elements, in whole
  /// chunks.
  Refusal why_not_small_heads(Value node, const Gpu& gpu) const;
};

/// Its terms for blocks of that many keys. Nothing, unless they vary by query.
std::optional<FragmentTerms> unroll_terms(const FusedOp& attention, int block_n);

bool needs_3xtf32(DType dtype, const Gpu& gpu);

/// The types and sizes of either kind of attention, and what kernels/attention/logits.cuh needs.
KernelConfig logits_config(Value node, const ScoreModCode& score_mod, const Gpu& gpu);

/// An attention as kernels/attention/problem.cuh takes it.
class AttentionProblem : public AttentionSizes {
 public:
  AttentionProblem(StepBuilder& b, const FusedOp& op,
                   const std::optional<FragmentTerms>& fragment = {});

  bool puts_heads_first() const { return anchor_.destination != anchor_.node; }
  /// Adds Q, K and V as pointers, and spells them with their strides. Adds the result as `out`.
  std::string connect_matrices(Parameters& own) const;

  /// What every kernel takes: a launch, and the time to read K and V once.
  Dim least_time() const;
  /// Scales the time of a block of scores, which is given for heads of 64 elements in 16 bits.
  Dim scaled(const Dim& time) const;
  /// Adds what every variant needs: guards on the number of keys, and any launch that bounds the
  /// scores.
  Variant complete(Variant variant) const;

  ScoreModCode score_mod;
  KernelConfig config;
  Parameters parameters;
  std::string arguments;  ///< The last two of Kernel::run(): the problem and the score_mod.

 private:
  std::string connect_matrix(Parameters& own, int operand) const;
  void configure(Value block_mask);

  StepBuilder& b_;
  const Anchor& anchor_;
  bool is_unrolled_;
  Dim bounded_heads_;  // How many heads get a bound on their scores: all or none.
  std::string problem_;
};

}  // namespace kiln::cuda
