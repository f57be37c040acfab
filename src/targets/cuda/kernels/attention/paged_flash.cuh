// FlashAttention-2 over a paged KV cache, for any mix of prompts and decoding steps. The tiles, the
// products and the online softmax are those of attention/flash_mma.cuh.
//
// A CTA takes one run of tokens and one GQA group. A row of its tile is a token with one head of
// that group, so each key is read once for them all. Blocks of keys start at multiples of BLOCK_N
// in their sequence, and one that a row cannot see leaves that row as it is. So without split-KV, a
// token gets the same bits in any run.
//
// The Config has what flash_mma.cuh and pages.cuh list, and:
//   TILES    How many CTAs share the rows of the longest run.
#pragma once

#include <attention/flash_mma.cuh>
#include <attention/pages.cuh>

namespace paged_flash {

template <class C>
struct Kernel {
  using Flash = flash_mma::Kernel<C>;
  using Element = typename C::Element;
  using Logits = attention::Logits<C>;
  using Pages = attention::Pages<C>;
  using Strided = attention::Strided<C>;

  static constexpr int THREADS = Flash::THREADS, BLOCK_M = Flash::BLOCK_M, BLOCK_N = C::BLOCK_N;
  static_assert(C::STRIPS == 1);

  // The rows of a CTA. Those beyond `count` repeat the last.
  struct Rows {
    int first_token, first_head;  // Of the run and the group.
    int first, count;             // Among the run's rows.

    DEVICE u32 in_run(int row) const { return first + op::min(row, count - 1); }
    DEVICE int token(int row) const { return first_token + in_run(row) / C::GROUP; }
    DEVICE int head(int row) const { return first_head + in_run(row) % C::GROUP; }
  };

  DEVICE static void load_queries(const Strided& q, const Rows& rows) {
    constexpr u32 WIDTH = C::IS_ALIGNED ? Flash::CHUNK : 1;
    constexpr u32 PER_ROW = Flash::KEY_STEPS * Flash::STEP / WIDTH;
    NO_UNROLL for (u32 i = thread_index(); i < BLOCK_M * PER_ROW; i += THREADS) {
      const int row = i / PER_ROW;
      const int column = i % PER_ROW * WIDTH;
      const bool exists = column < C::KEY_SIZE;
      const Element* from = q.base + rows.token(row) * q.batch + rows.head(row) * q.head;
      if constexpr (C::IS_ALIGNED) {
        cp_async(&Flash::q_tile().at[row][column], from + (exists ? column : 0), exists);
      } else {
        Flash::q_tile().at[row][column] = load(from, column, exists);
      }
    }
  }

  // One of a thread's two rows.
  struct Query {
    int token, head, end;
  };

  // `first_key` is that of the thread's first score.
  DEVICE static void make_exponents(float (&s)[Flash::SCORES], const Query (&queries)[2],
                                    int first_key, const typename C::ScoreMod& mod) {
    EACH(i, Flash::SCORES) {
      const Query& query = queries[attention::row_of(i)];
      const int key = first_key + i / 4 * 8 + i % 2;
      if constexpr (C::HAS_TERMS) {
        const auto terms = mod.terms(query.token, query.head, 0, op::min(key, query.end - 1));
        s[i] = Logits::exponent(s[i], Logits::converted(terms), true);
      } else {
        s[i] = Logits::plain_exponent(s[i]);
      }
      s[i] = key < query.end ? s[i] : -infinity();
    }
  }

  // `out`, `splits` and GUARDS_INFINITIES are as in flash_mma.cuh.
  template <bool GUARDS_INFINITIES = false>
  DEVICE static void run(const Strided& q, const Strided& k, const Strided& v, void* out,
                         int splits, const Pages& pages, const typename C::ScoreMod& mod) {
    constexpr u32 GROUPS = C::ALL_HEADS / C::GROUP;
    // The last runs are the ends of prompts, which have the most to do, so they start first.
    const u32 block = block_count() - 1 - block_index();
    const u32 split = block % splits;
    const u32 slice = block / splits % Flash::SLICES;
    const u32 tile = block / splits / Flash::SLICES;
    const int group = tile / C::TILES % GROUPS;
    const int own_run = tile / C::TILES / GROUPS;
    const int first_row = tile % C::TILES * BLOCK_M;
    const int first_column = slice * C::VALUE_SLICE;

    await_previous_kernel();
    const Rows rows = {pages.runs.at(own_run, 0), group * C::GROUP, first_row,
                       op::min(pages.runs.at(own_run, 1) * C::GROUP - first_row, BLOCK_M)};
    if (rows.count <= 0) return;
    const int last_token = rows.token(BLOCK_M);
    int lowest = pages.first_key(last_token);
    for (int token = rows.token(0); C::SKIPS_FIRST_KEYS && token < last_token; ++token)
      lowest = op::min(lowest, pages.first_key(token));
    const int highest = pages.end.at(last_token);
    const u32 first_block = u32(lowest) / BLOCK_N;
    const u32 blocks = u32(highest + BLOCK_N - 1) / BLOCK_N - first_block;
    const int first = (first_block + blocks * split / splits) * BLOCK_N;
    const int end = op::min<int>((first_block + blocks * (split + 1) / splits) * BLOCK_N, highest);

    typename Flash::template Warp<GUARDS_INFINITIES> warp = {int(thread_index() / 32 * 16),
                                                             int(thread_index() % 32)};
    auto& strip = warp.strips[0];
    const bool has_rows = warp.first_row < rows.count;
    Query queries[2];
    EACH(r, 2) {
      const int row = warp.first_row + 8 * r + warp.lane / 4;
      queries[r] = {rows.token(row), rows.head(row), pages.end.at(rows.token(row))};
    }
    const auto load_keys = [&](int page, int key) {
      Flash::load_tile(Flash::k_tile(), pages.entry(k, page, group, key), k.row, end - key,
                       C::KEY_SIZE);
    };
    int page = 0;
    if (first < end) {
      page = pages.page_of(own_run, first);
      load_queries(q, rows);
      load_keys(page, first);
    }
    NO_UNROLL for (int key = first; key < end; key += BLOCK_N) {
      const int next = key + BLOCK_N;
      const int next_page = next < end ? pages.page_of(own_run, next) : 0;
      cp_async_wait_all();
      block_barrier();
      Flash::load_tile(Flash::v_tile(), pages.entry(v, page, group, key) + first_column, v.row,
                       end - key, C::VALUE_SIZE - first_column);
      if (has_rows) {
        warp.multiply_keys();
        make_exponents(strip.s, queries, key + warp.lane % 4 * 2, mod);
        strip.online_softmax();
      }
      cp_async_wait_all();
      block_barrier();
      if (next < end) load_keys(next_page, next);
      if (has_rows) warp.multiply_values(Element{});
      page = next_page;
    }
    if constexpr (C::IS_3XTF32 && !GUARDS_INFINITIES) {
      float sum = 0;
      EACH(i, Flash::OUTPUTS) sum += strip.o[i];
      if (any_in_block(op::is_nan(sum))) return run<true>(q, k, v, out, splits, pages, mod);
    }
    EACH(r, 2) {
      const i64 row = i64(queries[r].token) * C::ALL_HEADS + queries[r].head;
      strip.write(r, out, row * splits + split, warp.first_row + 8 * r + warp.lane / 4 < rows.count,
                  first_column + warp.lane % 4 * 2);
    }
  }

  DEVICE static void combine(const void* partials, Element* out, int splits) {
    Flash::combine(partials, out, splits);
  }
};

}  // namespace paged_flash
