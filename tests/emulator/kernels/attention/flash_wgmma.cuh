// The host's stand-in for attention/flash_wgmma.cuh. It checks what is generated for that kernel:
// the tensor maps, the sizes, the score_mod with its prefetches, and the block mask.
#pragma once

#include <arch/tma.cuh>
#include <attention/output_fragment.cuh>
#include <attention/score_fragment.cuh>

namespace flash_wgmma {

template <class C>
struct Kernel {
  using Element = typename C::Element;
  using Fragment = attention::OutputFragment<Element>;
  using Logits = attention::Logits<C>;
  using Problem = attention::Problem<C>;
  using Row = Element[C::VALUE_SIZE];
  static constexpr int THREADS = 128 * (C::CONSUMERS + 1), BLOCK_M = 64 * C::CONSUMERS;

  static Element* row_in(const TensorMap& map, const attention::Queries& at, i64 head, int row) {
    i64 batch = at.batch;
    if (C::IS_PACKED) {
      // The row after a sequence's last must lie outside the map.
      const auto last_box = Problem::packed_box(at, at.length / 64 * 64);
      if (last_box.row + at.length % 64 < map.extents[1]) __builtin_trap();
      const auto box = Problem::packed_box(at, row / 64 * 64);
      batch = box.end;
      row = box.row + row % 64;
    }
    if (row >= map.extents[1] || head >= map.extents[2] || batch >= map.extents[3])
      __builtin_trap();
    return reinterpret_cast<Element*>(map.base + row * map.strides[0] + head * map.strides[1] +
                                      batch * map.strides[2]);
  }

  // Applies the score_mod to one query's block of products, as the four lanes that hold it do.
  static void apply_by_fragments(float (&scores)[C::BLOCK_N], const Problem& problem,
                                 const typename C::ScoreMod& mod, const attention::Queries& at,
                                 int first_key) {
    const int r = at.row / 8 % 2;
    for (u32 lane = 0; lane < 4; ++lane) {
      attention::FragmentScoreMod<C> score_mod = {mod, problem, lane};
      typename C::ScoreMod::BlockLoads loads;
      score_mod.start_tile(at, at.row - 8 * r);
      score_mod.prefetch(loads, first_key);
      float s[C::BLOCK_N / 2];
      EACH(i, C::BLOCK_N / 2) s[i] = scores[score_mod.key_of(0, i)];
      score_mod.apply(s, loads, first_key);
      EACH(i, C::BLOCK_N / 2) {
        if (attention::row_of(i) == r) scores[score_mod.key_of(0, i)] = Logits::round_mask(s[i]);
      }
    }
  }

  static void attend(Row& result, const TensorMap& q, const TensorMap& k, const TensorMap& v,
                     const Problem& problem, const typename C::ScoreMod& mod,
                     const attention::Queries& at) {
    const int group = at.head / problem.heads_per_group;
    const int keys = problem.keys_of(at);
    const auto code_of = [&](int key) {
      return problem.code(at, C::ScoreMod::VARIES_BY_QUERY ? at.row : 0, key);
    };
    float top = attention::LOWEST, total = 0, sums[C::VALUE_SIZE] = {};
    for (int first = 0; first < keys; first += C::BLOCK_N) {
      while (first < keys && !(code_of(first) & VISIBLE)) first += MASK_BLOCK;
      if (first >= keys) break;
      float scores[C::BLOCK_N] = {};
      const int count = op::min(C::BLOCK_N, keys - first);
      EACH(i, count) {
        EACH(d, C::KEY_SIZE) {
          scores[i] += row_in(q, at, at.head, at.row)[d] * row_in(k, at, group, first + i)[d];
        }
      }
      if ((code_of(first) | code_of(first + C::BLOCK_N - MASK_BLOCK)) & BIASED) {
        apply_by_fragments(scores, problem, mod, at, first);
      } else {
        EACH(i, count) scores[i] = Logits::plain_exponent(scores[i]);
      }
      EACH(i, count) {
        if (!(code_of(first + i) & VISIBLE)) continue;
        const float new_top = fmaxf(top, scores[i]);
        const float rescale = exp2_fast(top - new_top);
        const float weight = exp2_fast(scores[i] - new_top);
        EACH(d, C::VALUE_SIZE) {
          sums[d] = sums[d] * rescale + weight * row_in(v, at, group, first + i)[d];
        }
        total = total * rescale + weight;
        top = new_top;
      }
    }
    EACH(d, C::VALUE_SIZE) store(result, d, Logits::normalised(sums[d], total), true);
  }

  // Packed queries are numbered by the tiles of their list.
  static attention::Queries query_at(const Problem& problem, i64 i) {
    const int head = int(i % problem.heads);
    i /= problem.heads;
    if (!C::IS_PACKED) return {int(i / problem.queries), head, int(i % problem.queries)};
    const attention::PackedTile tile = problem.tiles[1 + i / BLOCK_M];
    return {tile.batch, head, int(tile.row + i % BLOCK_M), false, tile.offset, tile.length};
  }

  template <class Out>
  static void run(const TensorMap& q, const TensorMap& k, const TensorMap& v, const Out& out,
                  const Problem& problem, const typename C::ScoreMod& mod) {
    constexpr int VECTORS = C::VALUE_SIZE / Fragment::V;
    await_previous_kernel();
    if (thread_index() != 0) return;
    const i64 rows =
        C::IS_PACKED ? problem.tiles[0].batch * BLOCK_M : i64(problem.batch) * problem.queries;
    for (i64 i = block_index(); i < rows * problem.heads; i += block_count()) {
      const attention::Queries at = problem.with_bound(query_at(problem, i));
      if (at.row >= problem.queries_of(at)) continue;
      alignas(16) Row result;
      attend(result, q, k, v, problem, mod, at);
      if constexpr (is_same<Out, TensorMap>) {
        EACH(d, C::VALUE_SIZE) row_in(out, at, at.head, at.row)[d] = result[d];
      } else {
        EACH(j, VECTORS) {
          out(Fragment{result + j * Fragment::V, i64(at.batch) * problem.queries + at.row,
                       u32(at.head * VECTORS + j)});
        }
      }
    }
  }
};

}  // namespace flash_wgmma
