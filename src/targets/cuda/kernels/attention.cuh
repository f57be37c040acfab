// Attention on sm_90a, without ever storing the scores.
//
// Persistent blocks walk tiles of query rows. One warp streams Q, K and V through rings in shared
// memory, and another the bias of each key. Each consumer warpgroup owns 64 rows of the tile and,
// for each block of keys, computes S = Q K^T, P = softmax(S) and O += P V.
//
// The file that includes this one defines:
//   Element                    half or bfloat
//   KEY_SIZE, VALUE_SIZE       of a head, at most 128
//   CONSUMERS, KEY_BLOCK       warpgroups, and keys to a step
//   SCALE, ZERO_HIDDEN_ROWS    as in the operator; the scale is positive
//   BIAS_VARIES_BY_QUERY
//   Bias                       callable with (batch, head, query, key)

#include <hopper.cuh>

#define ATTENTION_ENTRY extern "C" __global__ void __launch_bounds__(THREADS, 1)

constexpr int THREADS = 128 * (CONSUMERS + 1), TILE_ROWS = 64 * CONSUMERS;
constexpr int KEY_PANELS = (KEY_SIZE + 63) / 64, VALUE_PANELS = (VALUE_SIZE + 63) / 64;
constexpr int STAGES = KEY_PANELS + VALUE_PANELS == 2 ? 4 : 2, Q_STAGES = 2;
// These share out what the block gets at launch: 168, 128 or 96 to a thread.
constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? 224 : CONSUMERS == 3 ? 160 : 112;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 56 : 32;
constexpr float LOG2E = 1.44269504F, LOWEST = -3.40282347e38F;

// Item n of the key ring is what step n needs: K and bias of block n, and V of block n - 1.
struct Shared {
  Swizzled<TILE_ROWS, KEY_PANELS> q[Q_STAGES];
  Swizzled<KEY_BLOCK, KEY_PANELS> k[STAGES];
  Swizzled<KEY_BLOCK, VALUE_PANELS> v[STAGES];
  Swizzled<16, VALUE_PANELS>
      out[4 * CONSUMERS];  // One to a warp, so that a store needs no barrier.
  float2 bias[STAGES][KEY_BLOCK / 2];
  int is_biased[STAGES];
  Ring<Q_STAGES> q_ring;
  Ring<STAGES> key_ring;
};
static_assert(sizeof(Shared) <= 227 * 1024);
extern __shared__ Shared shared_memory[];
#define SHARED shared_memory[0]

struct Work {
  int batch, head, row;
};

struct Problem {
  int batch, heads, heads_per_group, queries, keys;

  DEVICE u32 row_tiles() const { return u32(queries + TILE_ROWS - 1) / TILE_ROWS; }
  DEVICE u32 tiles() const { return batch * heads * row_tiles(); }
  // Neighbouring tiles share a head, so its K and V come from L2.
  DEVICE Work tile(u32 t) const {
    const u32 head = t / row_tiles();
    return {int(head / heads), int(head % heads), int(t % row_tiles() * TILE_ROWS)};
  }
};

// The bias in the units of exp2. A finite one stays finite: a row that has only those is not
// hidden.
DEVICE float bias_at(const Bias& bias, const Problem& problem, const Work& work, int query,
                     int key) {
  const float natural =
      bias(work.batch, work.head, min(query, problem.queries - 1), min(key, problem.keys - 1));
  const float binary = natural * LOG2E;
  return key >= problem.keys ? -infinity() : binary < LOWEST && natural >= LOWEST ? LOWEST : binary;
}

// ---- Producers ---------------------------------------------------------------------------------

DEVICE void produce_matrices(const TensorMap& q, const TensorMap& k, const TensorMap& v,
                             const Problem& problem) {
  auto& ring = SHARED.key_ring;
  u32 m = 0, n = 0;  // Positions in the two rings.
  for (u32 t = blockIdx.x; t < problem.tiles(); t += gridDim.x, ++m) {
    const auto [batch, head, row] = problem.tile(t);
    const int group = u32(head) / problem.heads_per_group;
    SHARED.q_ring.acquire(m);
    fetch(SHARED.q[m % Q_STAGES], SHARED.q_ring.full[m % Q_STAGES], q, row, head, batch);
    SHARED.q_ring.submit(m);
    NO_UNROLL for (int key = 0; key < problem.keys; key += KEY_BLOCK) {
      fetch(SHARED.k[n % STAGES], ring.full[n % STAGES], k, key, group, batch);
      ring.submit(n);
      ring.acquire(++n);
      fetch(SHARED.v[n % STAGES], ring.full[n % STAGES], v, key, group, batch);
    }
  }
  ring.submit(n);
}

// Most blocks of a padding mask are all zeros, and cost the consumers nothing.
DEVICE void produce_key_bias(const Bias& bias, const Problem& problem) {
  auto& ring = SHARED.key_ring;
  const int lane = threadIdx.x % 32;
  u32 n = 0;
  for (u32 t = blockIdx.x; t < problem.tiles(); t += gridDim.x) {
    const Work work = problem.tile(t);
    NO_UNROLL for (int key = 0; key < problem.keys; key += KEY_BLOCK) {
      bool is_biased = false;
      EACH (i, KEY_BLOCK / 64) {
        const int pair = 32 * i + lane;
        const float even = bias_at(bias, problem, work, 0, key + 2 * pair);
        const float odd = bias_at(bias, problem, work, 0, key + 2 * pair + 1);
        SHARED.bias[n % STAGES][pair] = {even, odd};
        is_biased |= even != 0 || odd != 0;
      }
      is_biased = __any_sync(ALL_LANES, is_biased);
      if (lane == 0) SHARED.is_biased[n % STAGES] = is_biased;
      __syncwarp();
      ring.submit(n);
      ring.acquire(++n);
    }
  }
  ring.submit(n);
}

// ---- Consumers ---------------------------------------------------------------------------------

constexpr int SCORES = KEY_BLOCK / 2, OUTPUTS = 32 * VALUE_PANELS;  // To a thread.
using Scores = float[SCORES];

// A thread holds parts of two rows; the four lanes of a quad hold the whole of both.
DEVICE int row_of(int i) { return i / 2 % 2; }

struct Consumer {
  const TensorMap& out;
  const Problem& problem;
  const Bias& bias;
  const int warp, lane;
  Work work;
  u32 m = 0, n = 0;  // Positions in the two rings.
  float unit = 1;    // What the scores have yet to be multiplied by.
  float o[OUTPUTS] = {};
  u32 p[SCORES / 2] = {};
  float top[2] = {}, sum[2] = {};  // The exponent's reference, and this thread's share of sum(P).

  // Warpgroups issue their products in turn, so that one's softmax hides behind the others'. Named
  // barrier 1 + g joins warpgroup g, which waits, to the one before it, which only arrives.
  DEVICE void take_turn() { asm volatile("bar.sync %0, 256;" ::"r"(1 + warp / 4) : "memory"); }
  DEVICE void pass_turn() {
    const int next = warp / 4 == CONSUMERS - 1 ? 0 : warp / 4 + 1;
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + next) : "memory");
  }

  DEVICE void issue_qk(Scores& s) {
    const auto& q = SHARED.q[m % Q_STAGES];
    const auto& k = SHARED.k[n % STAGES];
    mma<Element, 0>(s, columns_of(q, warp / 4 * 64, 0), columns_of(k, 0, 0));
    UNROLL for (int i = 1; 16 * i < KEY_SIZE; ++i) {
      mma<Element, 1>(s, columns_of(q, warp / 4 * 64, i), columns_of(k, 0, i));
    }
  }

  DEVICE void issue_pv() {
    EACH (i, KEY_BLOCK / 16)
      mma_from_registers<Element>(o, p + 4 * i, rows_of(SHARED.v[n % STAGES], i));
  }

  // Consumes one item of the key ring: S = Q K^T for its block, O += P V for the block before.
  template <bool QK, bool PV>
  DEVICE void multiply(Scores& s) {
    SHARED.key_ring.wait(n);
    take_turn();
    if (PV) pin(o), pin(p);
    mma_fence();
    if (QK) issue_qk(s);
    if (PV) issue_pv();
    mma_commit();
    pass_turn();
    const bool is_biased =
        QK && !BIAS_VARIES_BY_QUERY && __any_sync(ALL_LANES, SHARED.is_biased[n % STAGES]);
    mma_wait();
    if (QK) pin(s);
    if (PV) pin(o);
    if (QK) unit = is_biased || BIAS_VARIES_BY_QUERY ? 1 : SCALE * LOG2E;
    if (is_biased) add_key_bias(s);
    SHARED.key_ring.release(n++);
  }

  DEVICE void add_key_bias(Scores& s) {
    EACH (i, SCORES / 4) {
      const float2 pair = SHARED.bias[n % STAGES][4 * i + lane % 4];
      EACH (j, 4) s[4 * i + j] = fmaf(s[4 * i + j], SCALE * LOG2E, j % 2 ? pair.y : pair.x);
    }
    __syncwarp();
  }

  DEVICE void add_score_bias(Scores& s, int first_key) {
    if (!BIAS_VARIES_BY_QUERY) return;
    const int query = work.row + 16 * warp + lane / 4, key = first_key + lane % 4 * 2;
    EACH (i, SCORES) {
      s[i] = fmaf(s[i], SCALE * LOG2E,
                  bias_at(bias, problem, work, query + 8 * row_of(i), key + i / 4 * 8 + i % 2));
    }
  }

  // Sets P = 2^(s * unit - top), and `part` to this thread's share of its two row sums.
  DEVICE void exponentiate(const Scores& s, float (&part)[2]) {
    EACH (i, SCORES / 2) {
      const int r = row_of(2 * i);
      const float a = exp2_fast(fmaf(s[2 * i], unit, -top[r]));
      const float b = exp2_fast(fmaf(s[2 * i + 1], unit, -top[r]));
      part[r] = i < 2 ? a + b : part[r] + a + b;
      p[i] = Element::pack(a, b);
    }
    pin(p);
  }

  // Raises `top` to the row maximum, and shrinks what was accumulated under the old one.
  template <bool FIRST>
  DEVICE void raise_top(const Scores& s) {
    EACH (r, 2) {
      float even = s[2 * r], odd = s[2 * r + 1];
      UNROLL for (int i = 4 + 2 * r; i < SCORES; i += 4) even = fmaxf(even, s[i]),
                                                         odd = fmaxf(odd, s[i + 1]);
      float high = fmaxf(even, odd) * unit;
      high = fmaxf(high, __shfl_xor_sync(ALL_LANES, high, 1));
      high = fmaxf(high, __shfl_xor_sync(ALL_LANES, high, 2));
      high = fmaxf(high, FIRST ? LOWEST : top[r]);  // Finite, as -inf minus -inf is NaN.
      if (!FIRST) {
        const float shrink = exp2_fast(top[r] - high);
        sum[r] *= shrink;
        UNROLL for (int i = 2 * r; i < OUTPUTS; i += 4) o[i] *= shrink, o[i + 1] *= shrink;
      }
      top[r] = high;
    }
  }

  DEVICE void first_softmax(Scores& s) {
    add_score_bias(s, 0);
    raise_top<true>(s), exponentiate(s, sum);
  }

  // Softmax is the same under any reference that keeps P in float16's range. `top` is a score that
  // the row really had, so its largest P is at least 1, and only overflow calls for a new maximum.
  DEVICE void next_softmax(Scores& s, int key) {
    add_score_bias(s, key);
    float part[2];
    exponentiate(s, part);
    if (!__all_sync(ALL_LANES, part[0] + part[1] <= 32768.F))
      raise_top<false>(s), exponentiate(s, part);
    sum[0] += part[0], sum[1] += part[1];
  }

  // Normalises this warp's 16 rows, sends them out and clears O.
  DEVICE void store() {
    float factor[2];
    EACH (r, 2) {
      float total = sum[r] + __shfl_xor_sync(ALL_LANES, sum[r], 1);
      total += __shfl_xor_sync(ALL_LANES, total, 2);
      factor[r] = ZERO_HIDDEN_ROWS && total == 0 ? 0 : reciprocal_fast(total);
    }
    await_sent();
    EACH (step, (VALUE_SIZE + 15) / 16) {
      u32 fragment[4];
      EACH (i, 4) {
        const float* pair = o + 8 * step + 2 * i;
        fragment[i] = Element::pack(pair[0] * factor[i % 2], pair[1] * factor[i % 2]);
      }
      write_fragment(SHARED.out[warp], step, fragment);
    }
    send(SHARED.out[warp], out, work.row + 16 * warp, work.head, work.batch);
    EACH (i, OUTPUTS) o[i] = 0;
  }

  DEVICE void run() {
    if (warp / 4 == CONSUMERS - 1) pass_turn();
    Scores s;
    SHARED.q_ring.wait(m);
    multiply<true, false>(s);
    for (u32 t = blockIdx.x;;) {
      work = problem.tile(t);
      first_softmax(s);
      NO_UNROLL for (int key = KEY_BLOCK; key < problem.keys; key += KEY_BLOCK) {
        multiply<true, true>(s), next_softmax(s, key);
      }
      SHARED.q_ring.release(m++);
      t += gridDim.x;
      if (t >= problem.tiles()) break;
      // The tile's last P V goes out with the next tile's first Q K^T, so nothing drains.
      SHARED.q_ring.wait(m);
      multiply<true, true>(s);
      store();
    }
    multiply<false, true>(s);
    store();
    await_sent();  // Shared memory must outlive the copy.
  }
};

// The maps have the axes (element, row, head, batch). There is at most one block to a tile.
DEVICE void attend(const TensorMap& q, const TensorMap& k, const TensorMap& v, const TensorMap& out,
                   const Problem& problem, const Bias& bias) {
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    SHARED.q_ring.init(1, 4 * CONSUMERS);
    SHARED.key_ring.init(BIAS_VARIES_BY_QUERY ? 1 : 2, 4 * CONSUMERS);
  }
  publish_stores();
  __syncthreads();
  await_previous_kernel();
  if (warp >= 4 * CONSUMERS) {
    give_up_registers<PRODUCER_REGISTERS>();
    if (warp == 4 * CONSUMERS) produce_matrices(q, k, v, problem);
    if (warp == 4 * CONSUMERS + 1 && !BIAS_VARIES_BY_QUERY) produce_key_bias(bias, problem);
  } else {
    take_registers<CONSUMER_REGISTERS>();
    Consumer{out, problem, bias, warp, int(threadIdx.x % 32)}.run();
  }
}
