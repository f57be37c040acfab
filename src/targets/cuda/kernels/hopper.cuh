// The parts of sm_90a that handwritten kernels are built from: barriers, TMA and wgmma.
#pragma once

#include <prelude.cuh>

constexpr u32 ALL_LANES = ~0U;

// True in one lane of the warp, always the same one.
DEVICE bool elect() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// The shuffle proves the value uniform, so that what follows from it stays in uniform registers.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0); }

// TMA and wgmma reach shared memory through another proxy, and see ordinary stores only after this.
DEVICE void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A warpgroup can only take registers that another of its block has given up.
template <int COUNT>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// ---- Barriers ----------------------------------------------------------------------------------

// The same place in the shared memory of another block of the cluster.
DEVICE u32 address_in(u32 block, const void* own) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(own)), "r"(block));
  return address;
}

// After these two, other blocks and TMA may use the barriers that a thread has set up.
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  publish_stores();
}
DEVICE void cluster_barrier() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

DEVICE void warpgroup_barrier(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");
}

struct Barrier {
  u64 state;

  DEVICE void init(u32 warps) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(warps));
  }
  // Once for the whole warp.
  DEVICE void arrive() {
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            shared_address(this))
        : "memory");
  }
  // These three count once for each thread that calls them.
  DEVICE void arrive_alone() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  DEVICE void arrive_in(u32 block) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(block, this))
                 : "memory");
  }
  DEVICE void expect(u32 bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // Waits for the phase of this parity to end, and traps rather than hang.
  DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred p; .reg .u32 tries;\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra.uni DONE;\n"
        "  mov.u32 tries, 0;\n"
        "AGAIN:\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra.uni DONE;\n"
        "  add.u32 tries, tries, 1; setp.lt.u32 p, tries, 1 << 26; @p bra.uni AGAIN;\n"
        "  trap;\n"
        "DONE: }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Barriers for a queue whose item n lives in slot n % SLOTS.
// A warp arrives once, or else BY_LANE.
template <int SLOTS, bool BY_LANE = false>
struct Ring {
  static constexpr u32 ARRIVALS = BY_LANE ? 32 : 1;
  Barrier full[SLOTS], empty[SLOTS];

  DEVICE void init(u32 producer_warps, u32 consumer_warps) {
    EACH(i, SLOTS)
      full[i].init(producer_warps * ARRIVALS), empty[i].init(consumer_warps * ARRIVALS);
  }
  // A new barrier passes a wait on parity 1, so the first lap finds every slot free.
  DEVICE void acquire(u32 n) { empty[n % SLOTS].wait(~(n / SLOTS) & 1); }
  DEVICE void submit(u32 n) { arrive(full[n % SLOTS]); }
  DEVICE void wait(u32 n) { full[n % SLOTS].wait(n / SLOTS & 1); }
  DEVICE void release(u32 n) { arrive(empty[n % SLOTS]); }
  DEVICE static void arrive(Barrier& barrier) {
    BY_LANE ? barrier.arrive_alone() : barrier.arrive();
  }
};

// Stores two floats in a block of the cluster, and counts their bytes on its barrier.
DEVICE void send_pair(u32 block, float* to, float x, float y, Barrier& full) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
          address_in(block, to)),
      "f"(x), "f"(y), "r"(address_in(block, &full))
      : "memory");
}

// ---- TMA ---------------------------------------------------------------------------------------

struct alignas(64) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

// In elements, from the contiguous axis outward.
struct Place {
  int column, row, inner = 0, outer = 0;
};

// One thread asks for a box, on behalf of the first BLOCKS of its cluster. What lies outside the
// tensor arrives as zeros, and counts as bytes.
template <int BLOCKS = 1>
DEVICE void fetch_box(void* to, Barrier& full, const TensorMap& map, Place at) {
#define COPY "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS                                                                                 \
  "r"(shared_address(to)), "l"(&map), "r"(at.column), "r"(at.row), "r"(at.inner), "r"(at.outer), \
      "r"(shared_address(&full))
  if constexpr (BLOCKS == 1) {
    asm volatile(COPY " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::OPERANDS : "memory");
  } else {
    asm volatile(COPY ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::OPERANDS,
                 "h"(u16((1 << BLOCKS) - 1))
                 : "memory");
  }
#undef OPERANDS
#undef COPY
}

// The same for a map of windows. Each row is the pixel (x, y) of a window, from the one at `first`.
DEVICE void fetch_pixels(void* to, Barrier& full, const TensorMap& map, Place first, u16 x, u16 y) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(shared_address(to)),
      "l"(&map), "r"(first.column), "r"(first.row), "r"(first.inner), "r"(first.outer),
      "r"(shared_address(&full)), "h"(x), "h"(y)
      : "memory");
}

DEVICE void fetch_to_l1(const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); }

// The first weights of the matmul that comes next. Both members are multiples of 16.
struct Ahead {
  const char* start;
  u32 bytes;

  // One thread of each block asks for its share of them to be brought to L2.
  DEVICE void fetch() const {
    constexpr u32 PIECE = 8192;
    NO_UNROLL for (u32 at = blockIdx.x * PIECE; at < bytes; at += gridDim.x * PIECE) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start + at),
                   "r"(op::min(bytes - at, PIECE)));
    }
  }
};

// A matrix as the 128-byte swizzle lays it out: panels of 128 bytes to a row, in which 16-byte
// chunk c of row r sits at c ^ (r % 8). The pattern follows address bits 7 to 9.
template <int ROWS, int PANELS>
struct alignas(1024) Swizzled {
  uint4 panel[PANELS][ROWS][8];
};

// Fetches boxes of a panel's width and up to 64 rows.
template <class Element, int ROWS, int PANELS>
DEVICE void fetch(Swizzled<ROWS, PANELS>& to, Barrier& full, const TensorMap& map, int column,
                  int row, int inner = 0, int outer = 0) {
  if (!elect()) return;
  full.expect(sizeof(to));
  EACH(p, PANELS) {
    EACH(box, (ROWS + 63) / 64) {
      fetch_box(to.panel[p][64 * box], full, map,
                {column + p * int(128 / sizeof(Element)), row + 64 * box, inner, outer});
    }
  }
}

// Sends what this warp has written, a panel to a box. What lies outside the tensor is dropped.
template <int ROWS, int PANELS>
DEVICE void send(const Swizzled<ROWS, PANELS>& from, const TensorMap& map, int row, int inner,
                 int outer) {
  publish_stores();
  __syncwarp();
  if (elect()) {
    EACH(p, PANELS) {
      asm volatile(
          "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::
              "l"(&map),
          "r"(64 * p), "r"(row), "r"(inner), "r"(outer), "r"(shared_address(from.panel[p]))
          : "memory");
    }
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
  __syncwarp();  // Or ptxas takes the caller's loop for divergent, and shuns uniform registers.
}

// Waits until what this warp has sent may be overwritten.
DEVICE void await_sent() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

// Writes 16 x 16 packed accumulators. A lane names row lane % 16, from column lane / 16 * 8.
DEVICE void write_matrices(void* to, const u32 (&a)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)),
      "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
      : "memory");
}

// Writes columns 16 * step onward of a warp's 16 rows.
template <int PANELS>
DEVICE void write_fragment(Swizzled<16, PANELS>& to, int step, const u32 (&a)[4]) {
  const int lane = threadIdx.x % 32;
  write_matrices(&to.panel[step / 4][lane % 16][((2 * step + lane / 16) ^ lane) % 8], a);
}

// Reads columns 16 * step onward of 16 rows, as an operand for mma_from_registers().
template <int ROWS, int PANELS>
DEVICE void read_fragment(u32 (&a)[4], const Swizzled<ROWS, PANELS>& from, int first_row,
                          int step) {
  const int lane = threadIdx.x % 32;
  const uint4* chunk =
      &from.panel[step / 4][first_row + lane % 16][((2 * step + lane / 16) ^ lane) % 8];
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
               : "r"(shared_address(chunk))
               : "memory");
}

// ---- wgmma -------------------------------------------------------------------------------------

// In 16-byte units: the start at bit 0, the distance between panels at bit 16, and that between
// groups of 8 rows at bit 32. Bit 62 selects the swizzle.
DEVICE u64 descriptor(const void* base, u32 offset, u32 panel_bytes) {
  // In a cluster, the high bits of an address number its block.
  const u32 low = shared_address(base) % (1 << 18) / 16 + offset / 16 + (panel_bytes / 16 << 16);
  return u64(1) << 62 | u64(1024 / 16) << 32 | low;
}

// The 32 bytes of each row from 32 * step on, for a product that sums along rows.
template <int ROWS, int PANELS>
DEVICE u64 columns_of(const Swizzled<ROWS, PANELS>& m, int first_row, int step) {
  return descriptor(m.panel[0][first_row], step / 4 * ROWS * 128 + step % 4 * 32, 0);
}

// Rows 16 * step onward, for a product that sums down columns.
template <int ROWS, int PANELS>
DEVICE u64 rows_of(const Swizzled<ROWS, PANELS>& m, int step) {
  return descriptor(&m, step * 16 * 128, ROWS * 128);
}

// clang-format off
#define D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define D32(i) D4(i), D4(i + 4), D4(i + 8), D4(i + 12), D4(i + 16), D4(i + 20), D4(i + 24), D4(i + 28)
#define LIST32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
               "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LIST64 LIST32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                      "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define OF_ELEMENT(shape, operands, ...)                                                               \
  if constexpr (is_same<Element, half>)                                                           \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands : __VA_ARGS__);   \
  else                                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands : __VA_ARGS__)

// d = a b^T, or d += a b^T, from shared memory. In warp w of the warpgroup, d[i] is in row
// 16 * w + lane / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
template <class Element, int ADD, int N>
DEVICE void mma(float (&d)[N], u64 a, u64 b) {
  if constexpr (N == 32) {
    OF_ELEMENT("m64n64k16", "{" LIST32 "}, %32, %33, %34, 1, 1, 0, 0;", D32(0) : "l"(a), "l"(b), "n"(ADD));
  } else {
    OF_ELEMENT("m64n128k16", "{" LIST64 "}, %64, %65, %66, 1, 1, 0, 0;", D32(0), D32(32) : "l"(a), "l"(b), "n"(ADD));
  }
}

// The same with `a` in registers, laid out as packed accumulators are. Unless ALONG_ROWS, b is not
// transposed. Floats are cut to TF32.
template <class Element, int ADD, bool ALONG_ROWS, int N>
DEVICE void mma_from_registers(float (&d)[N], const u32* a, u64 b) {
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(ADD), "n"(int(!ALONG_ROWS))
  if constexpr (is_same<Element, float>) {
    static_assert(N == 64 && ALONG_ROWS);
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k8.f32.tf32.tf32 "
                 "{" LIST64 "}, {%64,%65,%66,%67}, %68, %69, 1, 1;" : D32(0), D32(32) : OPERANDS);
  } else if constexpr (N == 32) {
    OF_ELEMENT("m64n64k16", "{" LIST32 "}, {%32,%33,%34,%35}, %36, %37, 1, 1, %38;", D32(0) : OPERANDS);
  } else {
    OF_ELEMENT("m64n128k16", "{" LIST64 "}, {%64,%65,%66,%67}, %68, %69, 1, 1, %70;", D32(0), D32(32) : OPERANDS);
  }
}
// clang-format on

// Orders ordinary writes of accumulators and fragments before the wgmma that follow.
DEVICE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING = 0>
DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Fences and waits name no registers, so the compiler would move arithmetic across them.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(i32& x) { asm volatile("" : "+r"(x)::"memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }
template <class T, int N>
DEVICE void pin(T (&x)[N]) {
  EACH(i, N) pin(x[i]);
}
