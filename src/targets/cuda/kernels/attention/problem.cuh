// The sizes of an attention, and its block mask, as all the attention kernels take them.
//
// Their Config has:
//   Element, KEY_SIZE, VALUE_SIZE     The sizes are those of one head.
//   ScoreMod                          See attention/score_mod.cuh.
//   IS_PACKED                         Whether sequences lie one after another, with no padding.
//   BATCH_INVARIANT                   Whether a query's bits must not depend on the other queries.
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
  int offset, length;  // Of their sequence, if it is packed.
};

// A row of an op::TileList.
struct alignas(16) PackedTile {
  int batch, row, offset, length;
};

// Q, K or V, read in place. The strides count elements. If packed, `batch` is the same as `row`.
template <class C>
struct Strided {
  const typename C::Element* base;
  i64 batch, head, row;

  DEVICE const typename C::Element* matrix(const Queries& at, int own_head) const {
    return base + (C::IS_PACKED ? at.offset : at.batch) * batch + own_head * head;
  }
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
  int queries, keys;    // If packed, the most that a sequence can have.
  int backwards;
  const u8* block_mask;
  int mask_batch, mask_heads, mask_rows;  // Its extents. Each is 1 where the terms do not vary.
  const u8* is_small;  // Whether each head's scores are all small, or null if that is not known.
  const i64* offsets;  // Of packed sequences.
  const PackedTile* tiles;  // Their list, if the kernel takes one.

  DEVICE Problem packed(const i64* own_offsets, const PackedTile* own_tiles) const {
    Problem result = *this;
    result.offsets = own_offsets;
    result.tiles = own_tiles;
    return result;
  }

  DEVICE int queries_of(const Queries& at) const { return C::IS_PACKED ? at.length : queries; }
  DEVICE int keys_of(const Queries& at) const { return C::IS_PACKED ? at.length : keys; }

  // The previous kernel must have ended.
  DEVICE Queries in_sequence(Queries at) const {
    if (!C::IS_PACKED) return at;
    at.offset = int(offsets[at.batch]);
    at.length = int(offsets[at.batch + 1]) - at.offset;
    return at;
  }

  // TMA must not read or write the next sequence's rows, and it clips only at the ends of a map's
  // axes. So a map of packed rows has the axes (element, row, head, end): `row` spans a window of
  // 64 rows, and `end` says before which packed row that window ends. This gives those two for a
  // box that starts at a row of a sequence. Its window ends with the box or with the sequence.
  struct PackedBox {
    int row, end;
  };
  DEVICE static PackedBox packed_box(const Queries& at, int row) {
    constexpr int WINDOW = 64;
    const int rows = op::max(op::min(at.length - row, WINDOW), 0);
    return {WINDOW - rows, at.offset + op::min(row + rows, at.length)};
  }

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
    if (key >= keys_of(at)) return BIASED;
    const bool is_last = (key | (MASK_BLOCK - 1)) >= keys_of(at);
    const u32 biased = C::HAS_UNCLASSIFIED_TERMS || is_last ? BIASED : 0;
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
    if (C::IS_PACKED) return (i64(at.offset) + query) * heads + at.head;
    if (heads_first) return (i64(at.batch) * heads + at.head) * queries + query;
    return (i64(at.batch) * queries + query) * heads + at.head;
  }
};

}  // namespace attention
