#pragma once

#include "import/node_context.h"

/// The other forms of GroupQueryAttention's KV cache. Entries are [B, heads, positions, D].
namespace kiln {

/// Between entries and what a cache stores of them: themselves, int8, FP8, or two 4-bit values to a
/// byte.
class CacheQuantiser {
 public:
  /// `mode` names the attribute that says how, and the input `scale` has the scales.
  CacheQuantiser(NodeContext& n, std::string_view mode, int scale);

  /// In the type of `past`, which may be null.
  Value encode(Value entries, Value past) const;
  Value decode(Value stored, DType dtype) const;

 private:
  Formula scales_for(Value entries) const;

  NodeContext& n_;
  bool has_nibbles_;
  Value scales_ = nullptr;  ///< Null if the cache is not quantised.
};

/// A cache of a fixed capacity that holds the latest entries of each sequence from its first row
/// on. When it is full, it drops all that have left the window at once. "All" entries are the rows
/// of the past, followed by the new ones.
class WindowedCache {
 public:
  /// `before` and `after` count each sequence's tokens around this step, as [B, 1, 1, 1].
  WindowedCache(NodeContext& n, const Dim& capacity, const Dim& new_entries, const Formula& before,
                const Formula& after);

  /// Of all entries, as [B, 1, 1, entries]. A row that holds nothing lies after every query.
  Value positions() const;
  /// The columns of a bias that belong to those positions.
  Value columns_of(Value bias) const;
  /// With zeros for the rows that hold nothing, as even a hidden NaN would spoil a sum.
  Value without_stale(Value all) const;
  /// The cache after this step.
  Value present(Value all) const;

 private:
  /// The position of the first row, once a sequence has so many tokens.
  Formula first_position(const Formula& tokens) const;
  /// Whether each of all entries holds a token, along `axis`.
  Formula holds_token(int axis) const;
  Formula rows_along(int axis, const Dim& count) const;

  NodeContext& n_;
  Dim capacity_, entries_, dropped_at_once_;
  Formula before_, after_;
};

}  // namespace kiln
