#include "targets/cpu/memory.h"

#include <linux/mman.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

namespace kiln::cpu {

std::shared_ptr<char> allocate_pages(const Budget& budget, int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  const auto charge = std::make_shared<Budget::Charge>(budget.charge(bytes));
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail("out of memory: the program needs {} bytes more", bytes);
  // A GEMM streams its weights 4% faster from huge pages. Asked for once the memory is filled, they
  // would come at a few megabytes a second.
  madvise(start, bytes, MADV_HUGEPAGE);
  return {static_cast<char*>(start), [charge, bytes](char* data) { munmap(data, bytes); }};
}

void claim_pages(char* start, int64_t bytes) {
  const size_t lead = reinterpret_cast<uintptr_t>(start) % getpagesize();
  madvise(start - lead, lead + bytes, MADV_POPULATE_WRITE);
}

void Scratch::grow(int64_t bytes) {
  constexpr int64_t kLine = 64;
  const int64_t size = round_up(bytes + 1, kLine);
  void* data = std::aligned_alloc(kLine, size);
  if (!data) fail("out of memory: a thread needs {} bytes", size);
  data_.reset(data, std::free);
  size_ = size;
}

}  // namespace kiln::cpu
