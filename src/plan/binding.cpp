#include "plan/binding.h"

#include <map>

#include "plan/branches.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"

namespace kiln::plan {
namespace {

/// Steps side by side need more memory, and gain nothing where each one fills the device.
constexpr int64_t kLargestBranchingArena = 64 << 20;

/// Hands out the lowest gap that fits.
class Arena {
 public:
  int64_t take(int64_t bytes) {
    const auto gap =
        std::ranges::find_if(gaps_, [&](const auto& x) { return x.second - x.first >= bytes; });
    if (gap == gaps_.end()) reject("the values of a run take more bytes than 64 bits count");
    const auto [start, limit] = *gap;
    const int64_t end = ends_[start] = checked_add(start, round_up(bytes, kAlignment));
    gaps_.erase(gap);
    if (end < limit) gaps_[end] = limit;
    size_ = std::max(size_, end);
    return start;
  }

  void release(int64_t start) {
    int64_t end = ends_.extract(start).mapped();
    if (const auto next = gaps_.extract(end)) end = next.mapped();
    const auto after = gaps_.lower_bound(start);
    if (after != gaps_.begin() && std::prev(after)->second == start)
      start = std::prev(after)->first;
    gaps_[start] = end;
  }

  int64_t size() const { return size_; }

 private:
  std::map<int64_t, int64_t> ends_, gaps_ = {{0, INT64_MAX}};  // Each by its start.
  int64_t size_ = 0;
};

/// Without `branches`, each step ends before the next one starts.
void place_temporaries(const Plan& plan, const Branches* branches, Binding& binding) {
  const auto made_by = [&](int i) {
    const std::vector<int> made = joined(plan.steps[i].writes, plan.steps[i].scratch);
    return binding.steps[i] ? joined(made, binding.steps[i]->scratch) : made;
  };
  const auto touched_by = [&](int i) { return joined(plan.steps[i].reads, made_by(i)); };
  std::vector<int> last_step(plan.buffers.size()), spent;
  std::vector<Branches::Front> users(plan.buffers.size());
  for (int i = 0; i < std::ssize(plan.steps); ++i) {
    for (const int buffer : touched_by(i)) {
      last_step[buffer] = i;
      if (branches) users[buffer].include(branches->through(i));
    }
  }
  Arena arena;
  if (const int64_t margin = plan.arena_margin.evaluate(binding.sizes); margin > 0)
    arena.take(margin);
  std::vector<bool> holds_space(plan.buffers.size());
  for (int i = 0; i < std::ssize(plan.steps); ++i) {
    std::erase_if(spent, [&](int buffer) {
      const bool is_free = !branches || branches->settled_at(i).covers(users[buffer]);
      if (is_free) arena.release(binding.offsets[buffer]);
      return is_free;
    });
    const auto ends_here = [&](int buffer) {
      return plan.reuses_buffers && holds_space[buffer] && last_step[buffer] == i;
    };
    const auto can_inherit = [&](int buffer) {
      return ends_here(buffer) && (!branches || branches->through(i).covers(users[buffer]));
    };
    for (const int buffer : made_by(i)) {
      if (plan.buffers[buffer].kind != Buffer::Temporary || binding.bytes[buffer] == 0 ||
          holds_space[buffer])
        continue;
      const std::vector<int>& candidates = plan.buffers[buffer].overwrites;
      const auto old = std::ranges::find_if(candidates, can_inherit);
      const bool inherits = old != candidates.end();
      binding.offsets[buffer] =
          inherits ? binding.offsets[*old] : arena.take(binding.bytes[buffer]);
      if (inherits) holds_space[*old] = false;
      holds_space[buffer] = true;
    }
    for (const int buffer : touched_by(i)) {
      if (!ends_here(buffer)) continue;
      spent.push_back(buffer);
      holds_space[buffer] = false;
    }
  }
  binding.arena_bytes = arena.size();
}

}  // namespace

Binding bind(const Plan& plan, SizeValues sizes, const std::function<Needs(int)>& needs_of) {
  Binding binding{.sizes = {sizes.begin(), sizes.end()}, .offsets = Extents(plan.buffers.size())};
  binding.bytes =
      mapped(plan.buffers, [&](const Buffer& buffer) { return buffer.bytes.evaluate(sizes); });
  const auto is_empty = [&](int buffer) { return binding.bytes[buffer] == 0; };
  binding.steps.resize(plan.steps.size());
  for (int i = 0; i < std::ssize(plan.steps); ++i) {
    if (!std::ranges::all_of(plan.steps[i].writes, is_empty))
      binding.steps[i] = needs_of ? needs_of(i) : Needs();
  }
  const auto branches =
      plan.may_branch ? std::optional(Branches(plan, binding.steps)) : std::nullopt;
  if (branches && branches->is_worthwhile()) {
    place_temporaries(plan, &*branches, binding);
    if (binding.arena_bytes <= kLargestBranchingArena) {
      binding.waits = branches->waits();
      return binding;
    }
  }
  // A smaller size may branch, and should find room in the arena of this one.
  const int64_t least = std::min(binding.arena_bytes, kLargestBranchingArena);
  place_temporaries(plan, nullptr, binding);
  binding.arena_bytes = std::max(binding.arena_bytes, least);
  return binding;
}

}  // namespace kiln::plan
