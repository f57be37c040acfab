#pragma once

#include "ir/graph.h"

/// When attention may skip a key. Every target follows this one rule.
///
/// A key's mask is what the score_mod makes of a score of zero, and its gap is how far that lies
/// below the best mask in its row. A key is skipped only where its scores cannot make up its gap.
namespace kiln {

constexpr double kSmallestHidingGap = op::BlockMask::kSmallestHidingGap;

/// That gap hides its key as long as no scaled score exceeds this in magnitude.
double small_score(const op::Attention& attention);

/// A gap beyond this hides its key whatever the scores: a mask of -inf, or of the lowest number.
double certain_gap(const op::Attention& attention);

/// Whether the graph shows that a term is zero everywhere, and so does nothing.
bool is_all_zeros(Value term);

/// Whether a term is a mask, or holds one: whether a huge number, a logarithm or an input of the
/// model goes into its value. Any other is a bias, and is not searched for hidden keys.
bool may_hide_keys(Value term);

/// The magnitude of the smallest huge constant that goes into a term's value. Without one, a
/// logarithm or an input of floats counts as infinite. Nothing, if the term has none of these.
std::optional<double> smallest_penalty(Value term);

/// Whether the graph shows that each element of `term` is either zero or at most `limit`.
bool is_zero_or_below(Value term, double limit);
/// The same for the masks of a score_mod with these terms.
bool masks_are_zero_or_below(const ScoreMod& mod, const Values& terms, double limit);

}  // namespace kiln
