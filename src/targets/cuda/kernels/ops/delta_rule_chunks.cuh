// The chunked form of the gated delta rule (Yang, Kautz and Hatamizadeh, 2024), which is made of
// matmuls. A chunk's tokens meet the state S that comes before it, and each other:
//
//     U = solve (V - from_start K S)                   what each token adds along its key
//     O = from_start Q S + scores U                    the outputs
//     S = from_start[last] S + K^T (to_end U)          the state after the chunk
//
// from_start and to_end scale rows. Nothing in ChunkMatrices depends on S, so this kernel makes
// them for all chunks at once, with a warp for each chunk and output head. delta_rule_scan.cuh then
// takes the state from one chunk to the next.
//
// The Config is that of a linear_attention::Problem with DECAYS = 1, and has IS_3XTF32.
#pragma once

#include <arch/mma_sync.cuh>
#include <arch/tf32.cuh>
#include <ops/linear_attention_problem.cuh>

namespace delta_rule_chunks {

constexpr int CHUNK = 32;
// Rows of shared memory that are this much longer than a multiple of 32 floats give the pairs of an
// mma.sync fragment different banks.
constexpr int ROW_PADDING = 8;

// D[i][j] is the product of the decays after token j, up to token i.
struct alignas(16) ChunkMatrices {
  // The inverse of I + beta (D * K K^T), with that product taken below the diagonal, times beta.
  float solve[CHUNK][CHUNK + ROW_PADDING];
  float scores[CHUNK][CHUNK + ROW_PADDING];  // D * Q K^T, up to the diagonal.
  float from_start[CHUNK], to_end[CHUNK];    // The decays up to a token, and those after it.
};

// Chunks are numbered with gaps, so that a sequence's first number needs no sum over the others.
template <class C>
DEVICE i64 first_chunk_of(const linear_attention::Problem<C>& p, i64 sequence) {
  return p.start_of(sequence) / CHUNK + sequence;
}

// D += A B, for M = 16 and N = K = 8. Here a lane's columns of A are the pair that it has of D, so
// one product's result is the next one's operand as it lies. `b` has the same pair of rows of B.
template <class C>
DEVICE void multiply(float (&d)[4], const float (&a)[4], const float (&b)[2]) {
  const auto word = [](float x) {
    return C::IS_3XTF32 ? bit_cast<u32>(x) : round_to_tf32(bit_cast<u32>(x));
  };
  const u32 x[4] = {word(a[0]), word(a[2]), word(a[1]), word(a[3])},
            y[2] = {word(b[0]), word(b[1])};
  if constexpr (C::IS_3XTF32) {
    const auto residual = [](u32 whole) { return bit_cast<u32>(tf32_residual(whole)); };
    mma_sync<float>(d, {residual(x[0]), residual(x[1]), residual(x[2]), residual(x[3])}, y[0],
                    y[1]);
    mma_sync<float>(d, x, residual(y[0]), residual(y[1]));
  }
  mma_sync<float>(d, x, y[0], y[1]);
}

template <class C>
struct Kernel {
  using Problem = linear_attention::Problem<C>;
  static constexpr int THREADS = CHUNK, DEPTH = C::DEPTH;
  static_assert(DEPTH % 16 == 0 && C::DECAYS == 1);

  struct Shared {
    float key_products[CHUNK][CHUNK + 4], query_products[CHUNK][CHUNK + 4];
    float decay[CHUNK], beta[CHUNK];
  };

  DEVICE static i64 sequence_of(const Problem& p, i64 chunk) {
    i64 low = 0;
    for (i64 high = p.sequences - 1; low < high;) {
      const i64 middle = (low + high + 1) / 2;
      if (first_chunk_of(p, middle) <= chunk) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // K K^T and Q K^T. The order of a sum's terms is free, so each lane takes four neighbours.
  DEVICE static void multiply_by_keys(const Problem& p, i64 first, int count, int output,
                                      Shared& shared) {
    const int row = thread_index() / 4, quad = thread_index() % 4;
    float by_keys[2][4][4] = {}, by_queries[2][4][4] = {};
    EACH(step, DEPTH / 16) {
      float keys[4][4], queries[4][4];
      EACH(i, 4) {
        const int token = 8 * i + row, at = 16 * step + 4 * quad;
        load(keys[i], p.keys, p.head_of(first + token, output, C::KEY_HEADS) * DEPTH + at,
             token < count);
        load(queries[i], p.queries, p.head_of(first + token, output, C::QUERY_HEADS) * DEPTH + at,
             token < count);
      }
      const auto add = [&](float(&sums)[2][4][4], const float(&x)[4][4], int e) {
        EACH(m, 2) {
          EACH(n, 4) {
            multiply<C>(sums[m][n],
                        {x[2 * m][e], x[2 * m][e + 1], x[2 * m + 1][e], x[2 * m + 1][e + 1]},
                        {keys[n][e], keys[n][e + 1]});
          }
        }
      };
      EACH(pair, 2) {
        add(by_keys, keys, 2 * pair);
        add(by_queries, queries, 2 * pair);
      }
    }
    EACH(m, 2) {
      EACH(n, 4) {
        EACH(e, 4) {
          const int i = 16 * m + e / 2 * 8 + row, j = 8 * n + 2 * quad + e % 2;
          shared.key_products[i][j] = by_keys[m][n][e];
          shared.query_products[i][j] = by_queries[m][n][e];
        }
      }
    }
  }

  // From here on, lane j takes column j. Decays are multiplied out, and never divided, as their
  // products soon underflow.
  DEVICE static void apply_decays(Shared& shared, ChunkMatrices& own) {
    const int j = thread_index();
    float from_start = 1, since = 1;
    EACH(i, CHUNK) {
      from_start *= i <= j ? shared.decay[i] : 1;
      since *= i > j ? shared.decay[i] : 1;
      own.scores[i][j] = i >= j ? since * shared.query_products[i][j] : 0;
      shared.key_products[i][j] *= since;
    }
    own.from_start[j] = from_start;
    own.to_end[j] = since;
  }

  // By forward substitution.
  DEVICE static void invert(const Shared& shared, ChunkMatrices& own) {
    const int j = thread_index();
    float column[CHUNK];
    EACH(i, CHUNK) {
      float rest = i == j ? 1 : 0;
      EACH(earlier, CHUNK) {
        if (C::CORRECTS && earlier < i) rest -= shared.key_products[i][earlier] * column[earlier];
      }
      column[i] = shared.beta[i] * rest;
      own.solve[i][j] = column[i];
    }
  }

  DEVICE static void run(const Problem& p, void* matrices) {
    BLOCK_SHARED Shared shared;
    const i64 chunk = block_index() / C::OUTPUT_HEADS;
    const int output = block_index() % C::OUTPUT_HEADS, lane = thread_index();
    await_previous_kernel();
    const i64 sequence = sequence_of(p, chunk);
    const i64 first = p.start_of(sequence) + (chunk - first_chunk_of(p, sequence)) * CHUNK;
    const i64 count = op::min<i64>(CHUNK, p.start_of(sequence + 1) - first);
    if (count <= 0) return;
    // The tokens that fill up a sequence's last chunk neither decay the state nor add to it.
    const i64 head = p.head_of(first + lane, output, C::HEADS);
    shared.decay[lane] = lane < count ? p.decay[head] : 1;
    shared.beta[lane] = load(p.beta, head, lane < count);
    multiply_by_keys(p, first, count, output, shared);
    block_barrier();
    ChunkMatrices& own = static_cast<ChunkMatrices*>(matrices)[block_index()];
    apply_decays(shared, own);
    block_barrier();
    invert(shared, own);
  }
};

}  // namespace delta_rule_chunks
