#include "targets/cpu/memory.h"

#include <linux/mman.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "support/machine.h"

namespace kiln::cpu {

Budget::Budget(std::optional<int64_t> limit)
    : limit_(std::min(limit.value_or(INT64_MAX), usable_bytes())) {}

std::shared_ptr<char> Budget::allocate(int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  if (bytes > limit_ - live_)
    fail("out of memory: the program needs {} bytes, and its limit is {}",
         checked_add(live_, bytes), limit_);
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail("out of memory: the program needs {} bytes", live_ + bytes);
  const int64_t live = live_ += bytes;
  for (int64_t peak = peak_; live > peak && !peak_.compare_exchange_weak(peak, live);) {
  }
  return {static_cast<char*>(start),
          [this, bytes](char* data) { munmap(data, bytes), live_ -= bytes; }};
}

void claim_pages(char* start, int64_t bytes) {
  const size_t lead = reinterpret_cast<uintptr_t>(start) % getpagesize();
  madvise(start - lead, lead + bytes, MADV_POPULATE_WRITE);
}

void prefer_large_pages(char* start, int64_t bytes) { madvise(start, bytes, MADV_HUGEPAGE); }

void Scratch::grow(int64_t bytes) {
  constexpr int64_t kLine = 64;
  const int64_t size = round_up(bytes + 1, kLine);
  void* data = std::aligned_alloc(kLine, size);
  if (!data) fail("out of memory: a thread needs {} bytes", size);
  data_.reset(data, std::free), size_ = size;
}

}  // namespace kiln::cpu
