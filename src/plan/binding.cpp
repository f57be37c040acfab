#include "plan/binding.h"

#include <map>

#include "support/algorithm.h"
#include "support/arithmetic.h"

namespace kiln::plan {
namespace {

/// Hands out the lowest gap that fits.
class Arena {
 public:
  int64_t take(int64_t bytes) {
    int64_t start = 0;
    for (const auto& [begin, end] : taken_) {
      if (begin - start >= bytes) break;
      start = end;
    }
    taken_[start] = checked_add(start, round_up(bytes, kAlignment));
    size_ = std::max(size_, taken_[start]);
    return start;
  }

  void release(int64_t start) { taken_.erase(start); }
  int64_t size() const { return size_; }

 private:
  std::map<int64_t, int64_t> taken_;
  int64_t size_ = 0;
};

void place_temporaries(const Plan& plan, Binding& binding) {
  const auto touched_by = [](const Step& step) {
    return joined(joined(step.reads, step.writes), step.scratch);
  };
  std::vector<const Step*> last_step(plan.buffers.size());
  for (const Step& step : plan.steps) {
    for (const int buffer : touched_by(step)) last_step[buffer] = &step;
  }
  Arena arena;
  std::vector<bool> holds_space(plan.buffers.size());
  for (const Step& step : plan.steps) {
    const auto ends_here = [&](int buffer) {
      return plan.reuses_buffers && holds_space[buffer] && last_step[buffer] == &step;
    };
    for (const int buffer : joined(step.writes, step.scratch)) {
      if (plan.buffers[buffer].kind != Buffer::Temporary || binding.bytes[buffer] == 0) continue;
      const std::vector<int>& candidates = plan.buffers[buffer].overwrites;
      const auto old = std::ranges::find_if(candidates, ends_here);
      const bool inherits = old != candidates.end();
      binding.offsets[buffer] =
          inherits ? binding.offsets[*old] : arena.take(binding.bytes[buffer]);
      if (inherits) holds_space[*old] = false;
      holds_space[buffer] = true;
    }
    for (const int buffer : touched_by(step)) {
      if (!ends_here(buffer)) continue;
      arena.release(binding.offsets[buffer]);
      holds_space[buffer] = false;
    }
  }
  binding.arena_bytes = arena.size();
}

}  // namespace

Binding bind(const Plan& plan, SizeValues sizes) {
  Binding binding{.sizes = {sizes.begin(), sizes.end()}, .offsets = Extents(plan.buffers.size())};
  binding.bytes =
      mapped(plan.buffers, [&](const Buffer& buffer) { return buffer.bytes.evaluate(sizes); });
  for (const Step& step : plan.steps) {
    const bool is_idle =
        std::ranges::all_of(step.writes, [&](int buffer) { return binding.bytes[buffer] == 0; });
    const auto cost = [&](const Variant& variant) { return variant.cost.evaluate(sizes); };
    binding.variants.push_back(is_idle ? nullptr
                                       : &*std::ranges::min_element(step.variants, {}, cost));
  }
  place_temporaries(plan, binding);
  return binding;
}

}  // namespace kiln::plan
