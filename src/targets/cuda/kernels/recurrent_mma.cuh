// A step of a 16-bit recurrent layer to a launch, on the tensor cores. A block takes 8 units for 32
// sequences, and its warps share the sum over the states.
//
// Weights and states are kept as fragments of 8 rows and 32 columns, in which each lane's 16 bytes
// follow the last lane's. So a warp reads whole lines, whatever the width.

#include <ampere.cuh>
#include <recurrent.cuh>

constexpr int WARPS = THREADS / 32, TILE = THREADS / 8;
constexpr int ACROSS = (WIDTH + 7) / 8, DEEP = (WIDTH + 31) / 32, PAIRS = (GATES + 1) / 2;
constexpr int SHARE = (DEEP + WARPS - 1) / WARPS, HELD = SHARE < 4 ? SHARE : 4;

using Fragment = Words<Element, 8>[32];
constexpr i64 WEIGHT_FRAGMENTS = i64(DIRECTIONS) * ACROSS * GATES * DEEP;

DEVICE Fragment* weight_fragments(const Problem& p) { return static_cast<Fragment*>(p.fragments); }

// Those of 8 sequences. Launches take two copies in turn.
DEVICE Fragment* state_fragments(const Problem& p, i64 round, int direction, i64 item) {
  const i64 row = ((item / 8 * DIRECTIONS) + direction) * 2 + round % 2;
  return weight_fragments(p) + WEIGHT_FRAGMENTS + row * DEEP;
}

// A warp fills a fragment. Zeros pad them all, and no step writes over those.
DEVICE void fill_fragments(const Problem& p) {
  const i64 number = i64(block_index()) * WARPS + thread_index() / 32;
  const int lane = thread_index() % 32, column = number % DEEP * 32 + lane % 4 * 8;
  const Element* row = nullptr;
  if (const i64 rest = number / DEEP; number < WEIGHT_FRAGMENTS) {
    const i64 unit = rest / GATES % ACROSS * 8 + lane / 4, direction = rest / GATES / ACROSS;
    if (unit < WIDTH) row = p.weights + ((direction * GATES + rest % GATES) * WIDTH + unit) * WIDTH;
  } else {
    const i64 copy = rest - WEIGHT_FRAGMENTS / DEEP, first = copy / 2 / DIRECTIONS * 8;
    if (first >= p.batch) return await_previous_kernel();
    if (first + lane / 4 < p.batch)
      row = p.first_states + (copy / 2 % DIRECTIONS * p.batch + first + lane / 4) * WIDTH;
  }
  await_previous_kernel();
  Vector<Element, 8> own;
  EACH(e, 8) own.elements[e] = load(row, column + e, row && column + e < WIDTH);
  weight_fragments(p)[number][lane] = bit_cast<Words<Element, 8>>(own);
}

// Adds this warp's share. An instruction's 16 rows are 8 units of two gates.
DEVICE void multiply(float (&sums)[TILE / 8][PAIRS][4], const Problem& p, int direction,
                     i64 first) {
  const Fragment* weights =
      weight_fragments(p) + block_index() % (DIRECTIONS * ACROSS) * i64(GATES * DEEP);
  const int lane = thread_index() % 32;
  NO_UNROLL for (int done = 0; done < SHARE; done += HELD) {
    const auto depth = [&](int k) { return (done + k) * WARPS + int(thread_index() / 32); };
    Words<Element, 8> held[HELD][2 * PAIRS], states[HELD][TILE / 8];
    // These need not wait, as they were filled before start_states() ran.
    EACH(k, HELD)
      EACH(g, 2 * PAIRS)
        held[k][g] = load(weights[g * DEEP + depth(k)], lane, g < GATES && depth(k) < DEEP);
    if (done == 0) await_previous_kernel();
    EACH(k, HELD)
      EACH(i, TILE / 8) {
        const Fragment* rows = state_fragments(p, p.round, direction, first + 8 * i);
        states[k][i] = load(rows[depth(k)], lane, first + 8 * i < p.batch && depth(k) < DEEP);
      }
    EACH(k, HELD)
      EACH(i, TILE / 8)
        EACH(pair, PAIRS)
          EACH(part, 2) {
            const u32 *upper = held[k][2 * pair].elements + 2 * part,
                      *lower = held[k][2 * pair + 1].elements + 2 * part;
            const u32* state = states[k][i].elements + 2 * part;
            mma_sync<Element>(sums[i][pair], {upper[0], lower[0], upper[1], lower[1]}, state[0],
                              state[1]);
          }
  }
}

DEVICE void take_step(const Problem& p) {
  BLOCK_SHARED float shares[WARPS][GATES][THREADS];
  const int direction = block_index() / ACROSS % DIRECTIONS, lane = thread_index() % 32;
  const i64 first = i64(block_index() / ACROSS / DIRECTIONS) * TILE;
  float sums[TILE / 8][PAIRS][4] = {};
  multiply(sums, p, direction, first);
  EACH(i, TILE / 8)
    EACH(g, GATES)
      EACH(e, 2) {
        const int item = 8 * i + lane % 4 * 2 + e;
        shares[thread_index() / 32][g][8 * item + lane / 4] = sums[i][g / 2][g % 2 * 2 + e];
      }
  block_barrier();

  const int unit = block_index() % ACROSS * 8 + thread_index() % 8;
  const i64 item = first + thread_index() / 8;
  if (unit >= WIDTH || item >= p.batch) return;
  float totals[4] = {};
  EACH(warp, WARPS)
    EACH(g, GATES) totals[g] += shares[warp][g][thread_index()];
  Fragment& next = state_fragments(p, p.round + 1, direction, item)[unit / 32];
  store(reinterpret_cast<Element*>(next), item % 8 * 32 + unit % 32,
        Unit{p, direction, unit, item}.advance(totals), true);
}
