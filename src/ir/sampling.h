#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

/// The meaning of op::Sample. kernels/ops/sample.cuh has the same structs.
///
/// A row's logits are edited into scores. The tokens are ranked by score, with NaN first and equals
/// in their order. Top-k, top-p and min-p each keep a leading part of that ranking, and a token is
/// drawn by inverting the cumulative distribution of what is left. Weights are integers, so their
/// sums do not depend on the order of addition.
namespace kiln {

/// A change to one token's logit. No two edits of a row name the same token.
struct LogitEdit {
  int32_t token = 0;
  /// It is added, except that minus infinity bans the token whatever its logit, and plus infinity
  /// makes its score zero, as transformers does with a forced token.
  float bias = 0;
  int32_t is_penalised = 0;  ///< Whether the repetition penalty follows the bias.
};

struct SampledRow {
  float temperature = 0;  ///< Zero takes the likeliest token.
  int32_t top_k = INT32_MAX;
  float top_p = 1;
  float widest_gap = HUGE_VALF;  ///< Min-p, as the most that a score may lie below the best.
  float uniform = 0;             ///< The random number, between 0 and 1.
  float penalty = 1;
  /// Where among the earlier tokens lies one more to penalise, which the host has not seen yet.
  /// Negative if there is none.
  int32_t unseen = -1;
  int32_t first_edit = 0, edits = 0;  ///< The first one's place among the words, and their number.
  int32_t bans_unedited = 0;
};

/// The weight of the likeliest token. That of a token kVanishingGap temperatures below it is zero.
constexpr float kFullWeight = 0x1p40F, kVanishingGap = 28;

/// Turns logits into scores. `unseen` is a token, or negative.
void edit_logits(std::span<float> logits, const SampledRow& row, std::span<const LogitEdit> edits,
                 int32_t unseen = -1);

/// The first `count` tokens of the ranking.
std::vector<int32_t> likeliest_tokens(std::span<const float> scores, int64_t count);

/// The tokens that top-k, top-p and min-p keep, in their ranking. The temperature must be positive.
std::vector<int32_t> kept_tokens(std::span<const float> scores, const SampledRow& row);

int32_t choose_token(std::span<const float> scores, const SampledRow& row);

/// All of that for row `number` of an op::Sample, whose other operands follow.
int32_t sample_row(std::span<float> logits, int64_t number, const int32_t* words,
                   const int32_t* earlier_tokens);

}  // namespace kiln
