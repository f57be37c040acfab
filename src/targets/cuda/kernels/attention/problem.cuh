// The sizes of an attention, and its block mask, as all the attention kernels take them.
//
// Their Config has:
//   Element, KEY_SIZE, VALUE_SIZE     The sizes are those of one head.
//   ScoreMod                          See attention/score_mod.cuh.
//   HAS_BLOCK_MASK, HAS_BOUNDS        Whether block_mask.cuh and score_bounds.cuh have run.
//   HAS_UNCLASSIFIED_TERMS            Whether the score_mod has terms that no block mask covers.
// and what attention/logits.cuh lists.
#pragma once

#include <attention/score_mod.cuh>

namespace attention {

// The queries of one head, from `row` on.
struct Queries {
  int batch, head, row;
  bool has_small_scores;
};

// Q, K or V, read in place. The strides count elements.
template <class C>
struct Strided {
  const typename C::Element* base;
  i64 batch, head, row;
};

// The state of an online softmax after some of the keys, for one query: the running maximum m, the
// denominator l, and the unnormalised output O.
template <class C>
struct Partial {
  float max, total, sums[C::VALUE_SIZE];
};

template <class C>
struct Problem {
  int batch, heads;
  int heads_per_group;  // In grouped-query attention (GQA), these share one head of K and V.
  int queries, keys, backwards;
  const u8* block_mask;
  int mask_batch, mask_heads, mask_rows;  // Its extents. Each is 1 where the terms do not vary.
  const u8* is_small;  // Whether each head's scores are all small, or null if that is not known.

  DEVICE u32 mask_columns() const { return u32(keys + MASK_BLOCK - 1) / MASK_BLOCK; }

  // The codes of the blocks that hold this row.
  DEVICE const u8* codes_of(const Queries& at, int row) const {
    const u32 plane =
        op::min(at.batch, mask_batch - 1) * mask_heads + op::min(at.head, mask_heads - 1);
    const u32 line = plane * mask_rows + op::min<u32>(u32(row) / MASK_BLOCK, mask_rows - 1);
    return block_mask + u64(line) * mask_columns();
  }

  // The code of the block that holds this row and key. Keys past the end count as biased.
  DEVICE u32 code(const Queries& at, int row, int key) const {
    if (key >= keys) return BIASED;
    const u32 biased = C::HAS_UNCLASSIFIED_TERMS || (key | (MASK_BLOCK - 1)) >= keys ? BIASED : 0;
    if (!C::HAS_BLOCK_MASK) return VISIBLE | biased;
    const u32 stored = codes_of(at, row)[u32(key) / MASK_BLOCK] | biased;
    const bool is_outweighed = C::HAS_BOUNDS && at.has_small_scores && !(stored & PROMINENT);
    return is_outweighed ? stored & ~VISIBLE : stored;
  }

  // The previous kernel must have ended.
  DEVICE Queries with_bound(Queries at) const {
    at.has_small_scores = C::HAS_BOUNDS && is_small && is_small[at.batch * heads + at.head];
    return at;
  }

  // The result is [batch, head, query, column] if `heads_first`, else [batch, query, head, column].
  DEVICE i64 row_of_result(bool heads_first, const Queries& at, int query) const {
    if (heads_first) return (i64(at.batch) * heads + at.head) * queries + query;
    return (i64(at.batch) * queries + query) * heads + at.head;
  }
};

}  // namespace attention
