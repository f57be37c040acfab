// What the attention kernels share: how a product of a query and a key becomes an exponent of 2.
//
// The file that includes a kernel defines:
//   Element, KEY_SIZE, VALUE_SIZE                    of a head
//   SCALE, SOFTCAP, CAPS_BIAS, ZERO_HIDDEN_ROWS      as in the operator; the scale is positive
//   Bias                                             callable with (batch, head, query, key)
//   HAS_BIAS, BIAS_VARIES_BY_QUERY, HAS_SURVEY
#pragma once

#include <prelude.cuh>

constexpr float LOG2E = 1.44269504F, LOWEST = -3.40282347e38F, MASKING = -9999 * LOG2E;

// Rows from `row` on, of one head.
struct Work {
  int batch, head, row;
};

struct Strided {
  const Element* base;
  i64 batch, head, row;
};

// What a part of the keys leaves for a row.
struct Partial {
  float top, total, sums[VALUE_SIZE];
};

// A survey has a code for each square of the bias, 64 on a side.
constexpr u32 VISIBLE = 1, BIASED = 2;

struct Problem {
  int batch, heads, heads_per_group, queries, keys, backwards;
  const u8* survey;
  int survey_batch, survey_heads, survey_rows;  // Each is 1 where the bias does not vary.

  // For the square that holds this row and key. Keys past the end count as biased.
  DEVICE u32 code(const Work& work, int row, int key) const {
    if (key >= keys) return BIASED;
    const u32 ragged = (key | 63) >= keys ? BIASED : 0;
    if (!HAS_SURVEY) return VISIBLE | (HAS_BIAS ? BIASED : ragged);
    const u32 plane =
        op::min(work.batch, survey_batch - 1) * survey_heads + op::min(work.head, survey_heads - 1);
    const u32 line = plane * survey_rows + op::min<u32>(u32(row) / 64, survey_rows - 1);
    return survey[u64(line) * (u32(keys + 63) / 64) + u32(key) / 64] | ragged;
  }

  DEVICE i64 row_of_result(bool heads_first, const Work& work, int query) const {
    if (heads_first) return (i64(work.batch) * heads + work.head) * queries + query;
    return (i64(work.batch) * queries + query) * heads + work.head;
  }
};

// A finite bias stays finite, so that a row that has only such is not hidden.
DEVICE float bias_at(const Bias& bias, const Problem& problem, const Work& work, int query,
                     int key) {
  const float natural = bias(work.batch, work.head, op::min<u32>(query, problem.queries - 1),
                             op::min<u32>(key, problem.keys - 1));
  const float binary = natural * LOG2E;
  return key >= problem.keys ? -infinity() : binary < LOWEST && natural >= LOWEST ? LOWEST : binary;
}

DEVICE float cap(float x) {
  constexpr float LIMIT = SOFTCAP * LOG2E, INVERSE = SOFTCAP == 0 ? 0 : 1 / SOFTCAP;
  if (!is_narrow<Element>) return LIMIT * op::tanh(x * (INVERSE / LOG2E));
  return LIMIT - 2 * LIMIT * reciprocal_fast(1 + exp2_fast(x * (2 * INVERSE)));
}

DEVICE float exponent(float product, float bias) {
  if (SOFTCAP == 0) return product * (SCALE * LOG2E) + bias;
  if (CAPS_BIAS) return cap(product * (SCALE * LOG2E) + bias) + (bias <= MASKING ? bias : 0);
  return cap(product * (SCALE * LOG2E)) + bias;
}

// In both kernels, a thread's score i is in its row i / 2 % 2 and its column i / 4 * 8 + i % 2. Its
// rows are 8 apart, and the four lanes of a quad hold the whole of both.
DEVICE int row_of(int i) { return i / 2 % 2; }

template <int N>
DEVICE void add_bias(float (&s)[N], const Bias& bias, const Problem& problem, const Work& work,
                     int query, int key) {
  EACH(i, N)
    s[i] = exponent(s[i],
                    bias_at(bias, problem, work, query + 8 * row_of(i), key + i / 4 * 8 + i % 2));
}

DEVICE float quad_sum(float x) {
  x += shuffled(x, 1);
  return x + shuffled(x, 2);
}

template <int N>
DEVICE float row_maximum(const float (&s)[N], int r) {
  float even = s[2 * r], odd = s[2 * r + 1];
  UNROLL for (int i = 4 + 2 * r; i < N; i += 4) even = fmaxf(even, s[i]),
                                                odd = fmaxf(odd, s[i + 1]);
  const float own = fmaxf(even, odd), pair = fmaxf(own, shuffled(own, 1));
  return fmaxf(pair, shuffled(pair, 2));
}

// What turns a row's weighted sums into its result.
DEVICE float normaliser(float total) {
  return ZERO_HIDDEN_ROWS && total == 0 ? 0 : reciprocal_fast(total);
}
