// How the product of a query and a key becomes an "exponent": the argument of the softmax's
// exponential. That is the logit, usually times log2(e), so that exp2 can take it.
//
// It needs this of a Config, beyond what attention/problem.cuh lists:
//   SCALE, SOFTCAP, MASKED, ROUNDS_MASKS,
//   ZERO_HIDDEN_ROWS, ZERO_NAN_ROWS     As in op::Attention. The scale is positive.
//   IS_ADDITIVE, CLAMPS, GAIN           Of the score_mod, as in ir/score_mod.h.
//   HAS_HUGE_SCORES                     Whether the model's type lets scores go far beyond float16.
//   HAS_HUGE_MASKS                      Whether the score_mod can do so to a logit.
//   IS_3XTF32                           Whether the result must have float32's accuracy.
#pragma once

#include <attention/problem.cuh>
#include <common/reduce.cuh>

namespace attention {

// Where a running maximum starts. It is finite, because -inf minus -inf is NaN.
constexpr float LOWEST = -3.40282347e38F;

// In the accumulators of both mma.sync and wgmma, a thread's score i is in its row i / 2 % 2 and
// its column i / 4 * 8 + i % 2. Its two rows are 8 apart, and a quad of lanes holds the whole of
// both.
DEVICE int row_of(int i) { return i / 2 % 2; }

DEVICE float quad_sum(float x) {
  x += shuffled(x, 1);
  return x + shuffled(x, 2);
}

template <int N>
DEVICE float row_maximum(const float (&s)[N], int r) {
  float even = s[2 * r], odd = s[2 * r + 1];
  UNROLL for (int i = 4 + 2 * r; i < N; i += 4) {
    even = fmaxf(even, s[i]);
    odd = fmaxf(odd, s[i + 1]);
  }
  const float own = fmaxf(even, odd);
  const float pair = fmaxf(own, shuffled(own, 1));
  return fmaxf(pair, shuffled(pair, 2));
}

template <class C>
struct Logits {
  using ScoreMod = typename C::ScoreMod;
  using Terms = ScoreTerms<ScoreMod::TERMS>;

  // Exponents of 2 save a multiplication for each score, but round a large logit a second time.
  static constexpr float UNIT = C::IS_3XTF32 ? 1 : LOG2E;
  // Whether, where all terms are zero, an exponent is just its product times SLOPE. That rounds
  // otherwise than the score_mod does, and other queries decide which of the two a block takes.
  static constexpr bool IS_LINEAR = C::SOFTCAP == 0 && !C::CLAMPS && !C::BATCH_INVARIANT;
  static constexpr float SLOPE = C::SCALE * C::GAIN * UNIT;

  // The lowest floats would overflow, so they are shifted instead, which keeps them finite and in
  // order. Adding zero keeps the compiler from fusing a last product into the softmax's
  // subtraction, which must give exactly zero for a row's maximum.
  DEVICE static float to_exponent(float logit) {
    constexpr float SHIFT = 1e30F;
    if (C::IS_3XTF32) return logit + 0.F;
    if (!C::HAS_HUGE_SCORES && !C::HAS_HUGE_MASKS) return fmaf(logit, LOG2E, 0);
    return fmaxf(logit * LOG2E, logit - SHIFT);
  }

  DEVICE static float weight_of(float exponent) { return exp2_fast(exponent * (LOG2E / UNIT)); }

  // A lone term that is added becomes an exponent beforehand. Each score then needs only one FMA.
  DEVICE static Terms converted(Terms terms) {
    if (C::IS_ADDITIVE) terms.at[0] = to_exponent(terms.at[0]);
    return terms;
  }

  // The converted terms of one score. A lone term that is added also hides a key past the end.
  DEVICE static Terms terms_at(const ScoreMod& mod, const Problem<C>& problem, const Queries& at,
                               int query, int key) {
    Terms terms =
        converted(mod.terms(at.batch, at.head, op::min<u32>(query, problem.queries_of(at) - 1),
                            op::min<u32>(key, problem.keys_of(at) - 1)));
    if (C::IS_ADDITIVE) terms.at[0] = key < problem.keys_of(at) ? terms.at[0] : -infinity();
    return terms;
  }

  // A product after the scale and any soft cap, times `unit`.
  DEVICE static float score_of(float product, float unit) {
    constexpr float INWARD = C::SOFTCAP == 0 ? 0 : C::SCALE / C::SOFTCAP;
    const float limit = C::SOFTCAP * unit;
    if (C::SOFTCAP == 0) return product * (C::SCALE * unit);
    if (!is_narrow<typename C::Element>) return limit * op::tanh(product * INWARD);
    return limit - 2 * limit * reciprocal_fast(1 + exp2_fast(product * (2 * INWARD * LOG2E)));
  }

  // `exists` is false for a key past the end.
  DEVICE static float unrounded_exponent(float product, const Terms& terms, bool exists) {
    // An infinite query makes NaN of the zeros past the end, while a cap keeps the other scores
    // finite.
    if (C::IS_ADDITIVE && C::SOFTCAP != 0 && !exists) return -infinity();
    if (C::IS_ADDITIVE) return score_of(product, UNIT) + terms.at[0];
    // Computed before the choice, which would otherwise be a branch for each score.
    const float logit = ScoreMod::apply(score_of(product, 1), terms);
    return to_exponent(exists ? logit : -infinity());
  }

  // A 16-bit model rounds a logit that holds a mask, which erases the score beneath it.
  DEVICE static bool is_rounded(float exponent) {
    return C::ROUNDS_MASKS && exponent < C::MASKED * UNIT;
  }

  DEVICE static float round_mask(float exponent) {
    if constexpr (C::ROUNDS_MASKS) {
      if (is_rounded(exponent))
        return float(op::cast<typename C::Element>(exponent * (1 / UNIT))) * UNIT + 0.F;
    }
    return exponent;
  }

  DEVICE static float exponent(float product, const Terms& terms, bool exists) {
    return round_mask(unrounded_exponent(product, terms, exists));
  }

  // Where all terms are zero.
  DEVICE static float plain_exponent(float product) {
    return IS_LINEAR ? product * SLOPE + 0.F : unrounded_exponent(product, {}, true);
  }

  // What turns a row's weighted sums into its result.
  DEVICE static float normaliser(float total) {
    return C::ZERO_HIDDEN_ROWS && total == 0 ? 0 : reciprocal_fast(total);
  }

  // Whether the model replaces the weights of a row with this total by zeros, as they are NaN.
  DEVICE static bool is_erased(float total) { return C::ZERO_NAN_ROWS && op::is_nan(total); }

  DEVICE static float normalised(float sum, float total) {
    return is_erased(total) ? 0 : sum * normaliser(total);
  }
};

}  // namespace attention
