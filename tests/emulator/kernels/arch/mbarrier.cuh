// The host's stand-in for arch/mbarrier.cuh.
#pragma once

#include <arch/cluster.cuh>

inline bool elect_one() { return thread_index() % 32 == 0; }
inline void fence_async_proxy() {}
inline void fence_mbarrier_init() {}

// Every lane counts as an arrival.
template <int STAGES, bool BY_LANE = false>
struct Ring {
  u32 producers, consumers, full[STAGES], empty[STAGES];

  void init(u32 producer_warps, u32 consumer_warps) {
    *this = {32 * producer_warps, 32 * consumer_warps};
  }
  void acquire(u32 n) const {
    while (empty[n % STAGES] < n / STAGES * consumers) await_other_warps();
  }
  void submit(u32 n) { ++full[n % STAGES]; }
  void wait(u32 n) const {
    while (full[n % STAGES] < (n / STAGES + 1) * producers) await_other_warps();
  }
  void release(u32 n) { ++empty[n % STAGES]; }

  void init_for_cp_async(u32 producer_warps, u32 consumer_warps) {
    init(producer_warps, consumer_warps);
  }
  void submit_cp_async(u32 n) { submit(n); }
};
