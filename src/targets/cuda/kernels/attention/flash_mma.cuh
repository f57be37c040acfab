// FlashAttention-2 (Dao, 2023, arXiv:2307.08691) on mma.sync. The scores are never
// stored. Float32 is multiplied as 3xTF32.
//
// A CTA takes BLOCK_M queries of one head and a slice of V's columns. Each warp owns strips of 16
// queries. For each block of keys that the block mask shows to be visible:
//
//   wait for K, barrier     cp.async V          S = Q K^T, then the online softmax makes P
//   wait for V, barrier     cp.async next K     O += P V
//
// With split-KV, several CTAs share the keys of the same queries. Each leaves its softmax's state
// in memory, and combine() merges those in a second launch.
//
// The Config has what attention/problem.cuh lists, and:
//   WARPS, STRIPS     A warp has STRIPS strips.
//   BLOCK_N           The keys in a block.
//   VALUE_SLICE       The columns of V that a CTA takes.
//   IS_ALIGNED        Whether rows are whole, aligned chunks of 16 bytes, as cp.async needs.
//   IS_SHORT          Whether the first V is loaded with Q and the first K. A sequence of one block
//                     then waits for memory only once.
//   SPLITS_KV
//   HEADS_FIRST       Whether the result is [B, H, S, D] and not [B, S, H, D].
#pragma once

#include <attention/flash_mma_layout.h>

#include <arch/mma_sync.cuh>
#include <arch/tf32.cuh>
#include <attention/score_fragment.cuh>

namespace flash_mma {

using attention::LOWEST, attention::Queries, attention::row_of;

// D += A B, on one instruction's fragments. In 3xTF32, the residuals that truncation to TF32 loses
// are multiplied first. Those passes turn an infinite operand into NaN, although the last pass
// alone would give the right infinity. So with GUARDS_INFINITIES they leave it out.
template <class C, bool GUARDS_INFINITIES>
DEVICE void multiply(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  using Element = typename C::Element;
  if constexpr (C::IS_3XTF32) {
    const auto finite_part = [](u32 word) {
      return !GUARDS_INFINITIES || op::abs(bit_cast<float>(word)) < infinity() ? word : 0;
    };
    const auto residual = [](u32 word) { return bit_cast<u32>(tf32_residual(word)); };
    u32 x[4];
    EACH(i, 4) x[i] = finite_part(a[i]);
    const u32 y0 = finite_part(b0);
    const u32 y1 = finite_part(b1);
    mma_sync<Element>(d, {residual(x[0]), residual(x[1]), residual(x[2]), residual(x[3])}, y0, y1);
    mma_sync<Element>(d, x, residual(y0), residual(y1));
  }
  const auto rounded = [](u32 word) {
    return is_narrow<Element> || C::IS_3XTF32 ? word : round_to_tf32(word);
  };
  mma_sync<Element>(d, {rounded(a[0]), rounded(a[1]), rounded(a[2]), rounded(a[3])}, rounded(b0),
                    rounded(b1));
}

template <class C>
struct Kernel {
  using Element = typename C::Element;
  using Logits = attention::Logits<C>;
  using Partial = attention::Partial<C>;
  using Problem = attention::Problem<C>;
  using Strided = attention::Strided<C>;
  using FragmentScoreMod = attention::FragmentScoreMod<C>;
  using Layout = shared_layout::FlashMma;

  static constexpr int THREADS = 32 * C::WARPS, STRIPS = C::STRIPS;
  static constexpr int BLOCK_M = 16 * STRIPS * C::WARPS, BLOCK_N = C::BLOCK_N;
  static_assert(MASK_BLOCK % BLOCK_N == 0, "a block of keys has one code");
  static_assert(STRIPS == 1 || !C::ScoreMod::VARIES_BY_QUERY, "a warp's strips share their terms");
  // The elements in 16 bytes, and in one instruction's K.
  static constexpr int CHUNK = 16 / sizeof(Element), STEP = Layout::STEP_BYTES / sizeof(Element);
  static constexpr int KEY_STEPS = (C::KEY_SIZE + STEP - 1) / STEP;
  static constexpr int VALUE_STEPS = (C::VALUE_SLICE + STEP - 1) / STEP;
  static constexpr int SLICES = (C::VALUE_SIZE + C::VALUE_SLICE - 1) / C::VALUE_SLICE;
  static constexpr int SCORES = BLOCK_N / 2, OUTPUTS = VALUE_STEPS * STEP / 2;  // Of a thread.

  static constexpr Layout LAYOUT = {BLOCK_M, BLOCK_N, C::KEY_SIZE * sizeof(Element),
                                    C::VALUE_SLICE * sizeof(Element)};
  template <int ROWS, int PITCH>
  struct alignas(16) Tile {
    Element at[ROWS][PITCH / sizeof(Element)];
  };
  DEVICE static auto& q_tile() {
    return *dynamic_shared<Tile<BLOCK_M, LAYOUT.key_pitch>>(LAYOUT.q);
  }
  DEVICE static auto& k_tile() {
    return *dynamic_shared<Tile<BLOCK_N, LAYOUT.key_pitch>>(LAYOUT.k);
  }
  DEVICE static auto& v_tile() {
    return *dynamic_shared<Tile<BLOCK_N, LAYOUT.value_pitch>>(LAYOUT.v);
  }

  // What lies beyond `rows` or `columns` arrives as zeros.
  template <int ROWS, int PITCH>
  DEVICE static void load_tile(Tile<ROWS, PITCH>& to, const Element* from, i64 stride, int rows,
                               int columns) {
    constexpr u32 WIDTH = C::IS_ALIGNED ? CHUNK : 1;
    constexpr u32 PER_ROW = (PITCH - Layout::PADDING) / sizeof(Element) / WIDTH;
    UNROLL_COPIES for (u32 i = thread_index(); i < ROWS * PER_ROW; i += THREADS) {
      const int row = i / PER_ROW;
      const int column = i % PER_ROW * WIDTH;
      const bool exists = row < rows && column < columns;
      if constexpr (C::IS_ALIGNED) {
        cp_async(&to.at[row][column], from + (exists ? row * stride + column : 0), exists);
      } else {
        to.at[row][column] = load(from, row * stride + column, exists);
      }
    }
  }

  // Sixteen of a warp's queries, of which a thread has two.
  struct Strip {
    float s[SCORES], o[OUTPUTS] = {};
    float max[2] = {LOWEST, LOWEST}, sum[2] = {};

    // Most blocks under a bias hold no mask, and only keys past the end are as low as one.
    DEVICE void round_masks() {
      bool has_mask = false;
      EACH(i, SCORES) has_mask |= Logits::is_rounded(s[i]) && s[i] != -infinity();
      if (!has_mask) return;
      EACH(i, SCORES) s[i] = Logits::round_mask(s[i]);
    }

    // The online softmax (Milakov and Gimelshein, 2018, arXiv:1805.02867). For each block of logits
    // S, a row updates its running maximum m, its denominator l and its unnormalised output O:
    //
    //   m' = max(m, rowmax S)      P = exp(S - m')
    //   l = l exp(m - m') + rowsum P      O = O exp(m - m') + P V
    //
    // Here m and l are `max` and `sum`. The division by l waits until the end.
    DEVICE void online_softmax() {
      float rescale[2];
      EACH(r, 2) {
        const float new_max = fmaxf(max[r], attention::row_maximum(s, r));
        rescale[r] = Logits::weight_of(max[r] - new_max);
        max[r] = new_max;
        sum[r] *= rescale[r];
      }
      EACH(i, OUTPUTS) o[i] *= rescale[row_of(i)];
      EACH(i, SCORES) {
        s[i] = Logits::weight_of(s[i] - max[row_of(i)]);
        sum[row_of(i)] += s[i];
      }
    }

    // Writes this thread's part of its row r, which is row `row` of the result if it `exists`.
    DEVICE void write(int r, void* out, i64 row, bool exists, int first_column) const {
      constexpr int WIDTH = C::VALUE_SIZE;
      const float total = attention::quad_sum(sum[r]);
      if (!exists) return;
      if constexpr (C::SPLITS_KV) {
        Partial& partial = static_cast<Partial*>(out)[row];
        if (first_column == 0) {
          partial.max = max[r];
          partial.total = total;
        }
      }
      EACH(n, OUTPUTS / 4) {
        const int column = first_column + 8 * n;
        float pair[2] = {o[4 * n + 2 * r], o[4 * n + 2 * r + 1]};
        if (!C::SPLITS_KV) {
          EACH(i, 2) pair[i] = Logits::normalised(pair[i], total);
        }
        if constexpr (C::SPLITS_KV) {
          EACH(i, 2) {
            store(static_cast<Partial*>(out)[row].sums, column + i, pair[i], column + i < WIDTH);
          }
        } else if constexpr (WIDTH % 2 == 0) {
          store(static_cast<Element*>(out), row * WIDTH + column, pair, column < WIDTH);
        } else {
          EACH(i, 2) {
            store(static_cast<Element*>(out), row * WIDTH + column + i, pair[i],
                  column + i < WIDTH);
          }
        }
      }
    }
  };

  // Shared memory's bandwidth is the limit here, so each fragment of K and V serves all the strips.
  template <bool GUARDS_INFINITIES>
  struct Warp {
    const int first_row, lane;  // The row is in the tile.
    Strip strips[STRIPS];

    DEVICE void multiply_keys() {
      EACH(m, STRIPS) {
        EACH(i, SCORES) strips[m].s[i] = 0;
      }
      EACH(step, KEY_STEPS) {
        u32 a[STRIPS][4], b[4];
        EACH(m, STRIPS) {
          ldmatrix(a[m],
                   &q_tile().at[first_row + 16 * m + lane % 16][step * STEP + lane / 16 * CHUNK]);
        }
        EACH(n, BLOCK_N / 16) {
          ldmatrix(
              b,
              &k_tile().at[16 * n + lane / 16 * 8 + lane % 8][step * STEP + lane / 8 % 2 * CHUNK]);
          EACH(m, STRIPS) {
            EACH(i, 2) {
              multiply<C, GUARDS_INFINITIES>(strips[m].s + 8 * n + 4 * i, a[m], b[2 * i],
                                             b[2 * i + 1]);
            }
          }
        }
      }
    }

    // In 16 bits, P's accumulators are laid out as an A operand already.
    template <class Narrow>
    DEVICE void multiply_values(Narrow) {
      EACH(step, BLOCK_N / 16) {
        u32 a[STRIPS][4], b[4];
        EACH(m, STRIPS) {
          EACH(i, 4) {
            a[m][i] =
                Narrow::pack(strips[m].s[8 * step + 2 * i], strips[m].s[8 * step + 2 * i + 1]);
          }
        }
        EACH(n, OUTPUTS / 8) {
          ldmatrix_transposed(b, &v_tile().at[16 * step + lane % 16][16 * n + lane / 16 * 8]);
          EACH(m, STRIPS) {
            EACH(i, 2) {
              multiply<C, GUARDS_INFINITIES>(strips[m].o + 8 * n + 4 * i, a[m], b[2 * i],
                                             b[2 * i + 1]);
            }
          }
        }
      }
    }

    // In TF32, lane t holds keys 2t and 2t + 1 where the instruction wants t and t + 4. The order
    // of a sum's terms does not matter, so long as V is read in the same one. The tensor cores
    // truncate their sums too, which would add up over many keys, so in 3xTF32 each block starts
    // from zero.
    DEVICE void multiply_values(float) {
      constexpr int GROUP = OUTPUTS % 16 == 0 ? 4 : 1;
      EACH(group, OUTPUTS / 4 / GROUP) {
        float fresh[STRIPS][4 * GROUP] = {};
        EACH(step, BLOCK_N / 8) {
          u32 a[STRIPS][4], b[2];
          EACH(m, STRIPS) {
            EACH(i, 4) a[m][i] = bit_cast<u32>(strips[m].s[4 * step + i % 2 * 2 + i / 2]);
          }
          EACH(n, GROUP) {
            const int key = 8 * step + lane % 4 * 2;
            const int column = 8 * (GROUP * group + n) + lane / 4;
            EACH(i, 2) b[i] = bit_cast<u32>(float(v_tile().at[key + i][column]));
            EACH(m, STRIPS) {
              float* sums = C::IS_3XTF32 ? fresh[m] : strips[m].o + 4 * GROUP * group;
              multiply<C, GUARDS_INFINITIES>(sums + 4 * n, a[m], b[0], b[1]);
            }
          }
        }
        if (C::IS_3XTF32) {
          EACH(m, STRIPS) {
            EACH(i, 4 * GROUP) strips[m].o[4 * GROUP * group + i] += fresh[m][i];
          }
        }
      }
    }
  };

  // The first block from `key` on that some row of the tile can see, or else `end`.
  DEVICE static int next_visible(const Problem& problem, const Queries& at, int key, int end) {
    for (; key < end; key = (key | (MASK_BLOCK - 1)) + 1) {
      EACH(i, (BLOCK_M + MASK_BLOCK - 1) / MASK_BLOCK) {
        if (problem.code(at, at.row + MASK_BLOCK * i, key) & VISIBLE) return key;
      }
    }
    return end;
  }

  // `out` takes the result or, with split-KV, `splits` Partials for each row. In 3xTF32, a CTA that
  // meets a NaN starts again with GUARDS_INFINITIES, as an infinite operand may be its cause.
  template <bool GUARDS_INFINITIES = false>
  DEVICE static void run(const Strided& q, const Strided& k, const Strided& v, void* out,
                         int splits, const Problem& problem, const typename C::ScoreMod& mod) {
    const u32 tiles_m = u32(problem.queries + BLOCK_M - 1) / BLOCK_M;
    const u32 split = block_index() % splits;
    const u32 slice = block_index() / splits % SLICES;
    const u32 tile = block_index() / splits / SLICES;
    const u32 head = tile / tiles_m;
    // Under a causal mask the last queries have the most to do, so they start first.
    Queries at = {int(head / problem.heads), int(head % problem.heads),
                  int((tiles_m - 1 - tile % tiles_m) * BLOCK_M)};
    const int group = u32(at.head) / problem.heads_per_group;
    const int first_column = slice * C::VALUE_SLICE;
    const u32 blocks = problem.mask_columns();

    Warp<GUARDS_INFINITIES> warp = {int(thread_index() / 32 * 16 * STRIPS),
                                    int(thread_index() % 32)};
    await_previous_kernel();
    at = problem.in_sequence(problem.with_bound(at));
    // The grid is for the longest sequence that there can be.
    if (C::IS_PACKED && at.row >= at.length) return;
    const int queries = problem.queries_of(at);
    const int end = op::min<int>(blocks * (split + 1) / splits * MASK_BLOCK, problem.keys_of(at));
    const Element* keys = k.matrix(at, group);
    const Element* values = v.matrix(at, group) + first_column;
    const int first = next_visible(problem, at, blocks * split / splits * MASK_BLOCK, end);
    const auto load_values = [&](int key) {
      load_tile(v_tile(), values + key * v.row, v.row, end - key, C::VALUE_SIZE - first_column);
    };
    if (first < end) {
      load_tile(q_tile(), q.matrix(at, at.head) + at.row * q.row, q.row, queries - at.row,
                C::KEY_SIZE);
      load_tile(k_tile(), keys + first * k.row, k.row, end - first, C::KEY_SIZE);
      if (C::IS_SHORT) load_values(first);
    }
    const int row = at.row + warp.first_row;
    FragmentScoreMod score_mod = {mod, problem, u32(warp.lane % 4)};
    score_mod.start_tile(at, row + warp.lane / 4);
    NO_UNROLL for (int key = first; key < end;) {
      const int next = next_visible(problem, at, key + BLOCK_N, end);
      const u32 code = row < queries ? problem.code(at, row, key) : 0;
      typename FragmentScoreMod::BlockLoads loads = {};
      if (code & VISIBLE && code & BIASED) score_mod.prefetch(loads, key);
      cp_async_wait_all();
      block_barrier();
      if (!C::IS_SHORT || key != first) load_values(key);
      if (code & VISIBLE) {
        warp.multiply_keys();
        if (code & BIASED) {
          EACH(m, STRIPS) {
            score_mod.apply(warp.strips[m].s, loads, key);
            warp.strips[m].round_masks();
          }
        } else {
          EACH(m, STRIPS) {
            EACH(i, SCORES) warp.strips[m].s[i] = Logits::plain_exponent(warp.strips[m].s[i]);
          }
        }
        EACH(m, STRIPS) warp.strips[m].online_softmax();
      }
      cp_async_wait_all();
      block_barrier();
      if (next < end) load_tile(k_tile(), keys + next * k.row, k.row, end - next, C::KEY_SIZE);
      if (code & VISIBLE) warp.multiply_values(Element{});
      key = next;
    }
    if constexpr (C::IS_3XTF32 && !GUARDS_INFINITIES) {
      float sum = 0;
      EACH(m, STRIPS) {
        EACH(i, OUTPUTS) sum += warp.strips[m].o[i];
      }
      if (any_in_block(op::is_nan(sum))) return run<true>(q, k, v, out, splits, problem, mod);
    }
    EACH(i, 2 * STRIPS) {
      const int query = at.row + warp.first_row + 8 * i + warp.lane / 4;
      warp.strips[i / 2].write(i % 2, out,
                               problem.row_of_result(C::HEADS_FIRST, at, query) * splits + split,
                               query < queries, first_column + warp.lane % 4 * 2);
    }
  }

  // The reduction of split-KV, with a CTA for each row of the result.
  DEVICE static void combine(const void* partials, Element* out, int splits) {
    const Partial* own = static_cast<const Partial*>(partials) + i64(block_index()) * splits;
    await_previous_kernel();
    float max = LOWEST;
    for (int split = 0; split < splits; ++split) max = fmaxf(max, own[split].max);
    for (int column = thread_index(); column < C::VALUE_SIZE; column += THREADS) {
      float total = 0, sum = 0;
      for (int split = 0; split < splits; ++split) {
        const float weight = Logits::weight_of(own[split].max - max);
        total += weight * own[split].total;
        sum += weight * own[split].sums[column];
      }
      store(out, i64(block_index()) * C::VALUE_SIZE + column, Logits::normalised(sum, total), true);
    }
  }
};

}  // namespace flash_mma
