// Mbarriers, and the producer-consumer pipeline that is built from them, from sm_80 on. Only from
// sm_90 on do they count bytes, or reach across a cluster.
#pragma once

#include <arch/cluster.cuh>

#if __CUDA_ARCH__ >= 900

#define MBARRIER_WAIT "mbarrier.try_wait.parity.shared::cta.b64"

// True in one lane of the warp, always the same one.
DEVICE bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// TMA and wgmma reach shared memory through the async proxy. This orders a thread's ordinary loads
// and stores before what they do next.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// After this and a barrier, TMA and the cluster's other CTAs may use the mbarriers that this thread
// has initialised.
DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  fence_async_proxy();
}

#else

#define MBARRIER_WAIT "mbarrier.test_wait.parity.shared::cta.b64"

DEVICE bool elect_one() { return thread_index() % 32 == 0; }
DEVICE void fence_async_proxy() {}
DEVICE void fence_mbarrier_init() {}

#endif

// A phase ends when all its arrivals have come, and all the bytes that it expects have landed.
struct Mbarrier {
  u64 state;

  DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals));
  }
  // One arrival for the whole warp.
  DEVICE void arrive_warp() {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            shared_address(this))
        : "memory");
#else
    __syncwarp();
    if (elect_one()) arrive();
#endif
  }
  // These four are one arrival for each thread that calls them.
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_and_expect_bytes(u32 bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  // This one comes when all that the thread has copied with cp.async has landed.
  DEVICE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  DEVICE void arrive_in_cta(u32 rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_cta(rank, this))
                 : "memory");
  }
  DEVICE void expect_bytes(u32 bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // Waits for the phase of this parity to end. After 2^26 tries it traps, rather than hang.
  DEVICE void wait(u32 parity) {
    asm volatile("{ .reg .pred p; .reg .u32 tries;\n" MBARRIER_WAIT
                 " p, [%0], %1; @p bra.uni DONE;\n"
                 "  mov.u32 tries, 0;\n"
                 "AGAIN:\n" MBARRIER_WAIT
                 " p, [%0], %1; @p bra.uni DONE;\n"
                 "  add.u32 tries, tries, 1; setp.lt.u32 p, tries, 1 << 26; @p bra.uni AGAIN;\n"
                 "  trap;\n"
                 "DONE: }" ::"r"(shared_address(this)),
                 "r"(parity)
                 : "memory");
  }
};

#undef MBARRIER_WAIT

// The mbarriers of a multistage pipeline: a ring buffer in which item n lives in stage n % STAGES.
//
//   producer:  acquire(n)   fill the stage   submit(n)
//   consumer:                                wait(n)   read the stage   release(n)
//
// A warp arrives once, or with BY_LANE, once for each of its lanes.
template <int STAGES, bool BY_LANE = false>
struct Ring {
  static constexpr u32 ARRIVALS = BY_LANE ? 32 : 1;
  Mbarrier full[STAGES], empty[STAGES];

  DEVICE void init(u32 producer_warps, u32 consumer_warps) {
    EACH(i, STAGES) {
      full[i].init(producer_warps * ARRIVALS);
      empty[i].init(consumer_warps * ARRIVALS);
    }
  }
  // A new mbarrier passes a wait on parity 1, so the first lap finds every stage free.
  DEVICE void acquire(u32 n) { empty[n % STAGES].wait(~(n / STAGES) & 1); }
  DEVICE void submit(u32 n) { arrive(full[n % STAGES]); }
  DEVICE void wait(u32 n) { full[n % STAGES].wait(n / STAGES & 1); }
  DEVICE void release(u32 n) { arrive(empty[n % STAGES]); }
  DEVICE static void arrive(Mbarrier& barrier) {
    BY_LANE ? barrier.arrive() : barrier.arrive_warp();
  }

  // These two take the place of init() and submit() where the producers use cp.async.
  DEVICE void init_for_cp_async(u32 producer_warps, u32 consumer_warps) {
    init(producer_warps * 32 / ARRIVALS, consumer_warps);
  }
  DEVICE void submit_cp_async(u32 n) { full[n % STAGES].arrive_after_cp_async(); }
};

// Stores two floats in the shared memory of a CTA of the cluster, and counts their bytes on its
// mbarrier. `to` and `full` are named by this CTA's own copies.
DEVICE void store_to_cta(u32 rank, float* to, float x, float y, Mbarrier& full) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
          address_in_cta(rank, to)),
      "f"(x), "f"(y), "r"(address_in_cta(rank, &full))
      : "memory");
}
