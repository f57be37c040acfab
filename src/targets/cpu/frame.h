#pragma once

#include <atomic>

#include "plan/plan.h"
#include "support/parallel.h"

namespace kiln::cpu {

/// One run of a plan.
struct TaskFrame {
  std::span<char* const> buffers;
  SizeValues sizes;
  Team& team;
  std::atomic<bool>& overflowed;

  int64_t operator()(const Dim& dim) const {
    return dim.is_constant() ? dim.offset() : dim.evaluate(sizes);
  }

  template <class T = char>
  T* at(const plan::Address& address) const {
    return reinterpret_cast<T*>(buffers[address.buffer] + (*this)(address.offset));
  }
};

/// What a step does.
using Task = std::function<void(const TaskFrame&)>;

struct Range {
  int64_t first, last;

  int64_t size() const { return last - first; }
  /// One of that many nearly equal parts.
  Range part(int64_t number, int64_t parts) const {
    const auto start = [&](int64_t n) {
      return first + size() / parts * n + std::min(n, size() % parts);
    };
    return {start(number), start(number + 1)};
  }
  bool operator==(const Range&) const = default;
};

/// Calls `body` on ranges of [0, count), each worth a thread's while if an item takes `cost` light
/// operations, and short enough for a run to be ended between two.
template <class Body>
void share_out(Team& team, int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kLeastCost = 1 << 13, kMostCost = 1 << 24, kPartsToAThread = 4;
  const int64_t worthwhile =
      std::max<int64_t>(cost >= kLeastCost ? count : count * cost / kLeastCost, 1);
  const int64_t to_share = team.threads() == 1 ? 1 : kPartsToAThread * team.threads(),
                to_end = count / (kMostCost / std::max<int64_t>(cost, 1) + 1);
  const int64_t parts = std::min({count, worthwhile, std::max(to_share, to_end)});
  team.run(parts, [&](int64_t part) { body(Range{0, count}.part(part, parts)); });
}

}  // namespace kiln::cpu
