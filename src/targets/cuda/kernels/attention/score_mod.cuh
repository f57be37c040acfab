// The interface of a generated score_mod, as in FlexAttention (Dong et al., 2024,
// arXiv:2412.05496): all that the model does to a score between Q K^T and the softmax. Masks and
// position biases are computed by it where they are needed, and never stored. A ScoreMod has:
//
//   TERMS                             How many values it combines with each score. At least 1.
//   VARIES_BY_QUERY                   Whether those depend on more than the batch, head and key.
//   terms(batch, head, query, key)    Computes them. Its members are the tensors that they need.
//   static apply(score, terms)        The logit.
//
// attention/score_fragment.cuh lists what it has for computing many terms at once.
#pragma once

#include <common/memory.cuh>

template <int COUNT>
struct ScoreTerms {
  float at[COUNT];
};

// Which scores a thread holds: those of two queries, and in one block, of keys 2 * lane and
// 2 * lane + 1 out of every 8.
struct ScoreFragment {
  i64 batch, head, queries[2], block, lane;
};

// A vector as it was loaded. No instruction waits for the load until an element is read.
template <class Element, int V>
struct Packed {
  static constexpr int BYTES = V * sizeof(Element), WORDS = (BYTES + 3) / 4;
  Vector<u32, WORDS> words;

  DEVICE void fetch(const Element* from, int offset, bool guard) {
    if constexpr (BYTES < 4) {
      words.elements[0] = load_into_word<BYTES, sizeof(Element)>(from, offset, guard);
    } else {
      words = load(reinterpret_cast<const Vector<u32, WORDS>*>(from + offset), 0, guard);
    }
  }

  DEVICE Element operator[](int e) const {
    return bit_cast<Vector<Element, 4 * WORDS / sizeof(Element)>>(words).elements[e];
  }
};

// A block mask has a code for each block of 64 queries by 64 keys.
constexpr int MASK_BLOCK = 64;
constexpr u32 VISIBLE = 1;  // Some key in it may have a weight.
constexpr u32 BIASED = 2;   // Some term in it is not zero, so the score_mod must be evaluated.
// Some key in it has a mask close to the best of its row. Other blocks can be skipped while the
// scores are small.
constexpr u32 PROMINENT = 4;
