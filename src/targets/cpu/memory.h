#pragma once

#include <cstdint>
#include <memory>

#include "support/arithmetic.h"
#include "support/budget.h"

namespace kiln::cpu {

/// Aligned to a page, and counted for as long as it lives.
std::shared_ptr<char> allocate_pages(const Budget& budget, int64_t bytes);

/// Takes the pages that are about to be written all at once, which is faster than a fault for each.
void claim_pages(char* start, int64_t bytes);

/// A thread's working space for one purpose. It only grows, and then forgets its contents.
class Scratch {
 public:
  template <class T>
  T* room_for(int64_t count) {
    const int64_t bytes = checked_multiply(count, sizeof(T));
    if (bytes >= size_) grow(bytes);
    return static_cast<T*>(data_.get());
  }

 private:
  void grow(int64_t bytes);

  std::shared_ptr<void> data_;
  int64_t size_ = 0;
};

}  // namespace kiln::cpu
