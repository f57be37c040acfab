#include "plan/lanes.h"

#include "support/algorithm.h"

namespace kiln::plan {
namespace {

/// No step overtakes more than this many, as no memory can be reused that it might yet want.
constexpr int kWindow = 48;

bool calls_library(const Variant& variant) {
  return std::ranges::any_of(variant.calls, [](const Call& call) {
    return std::get_if<MatMulCall>(&call) || std::get_if<ConvolutionCall>(&call);
  });
}

}  // namespace

void Lanes::Front::include(const Front& other) {
  for (int lane = 0; lane < kCount; ++lane) last[lane] = std::max(last[lane], other.last[lane]);
}

bool Lanes::Front::covers(const Front& other) const {
  return std::ranges::equal(last, other.last, std::greater_equal());
}

Lanes::Lanes(const Plan& plan, const std::vector<const Variant*>& variants)
    : through_(variants.size()),
      settled_(variants.size()),
      waits_(variants.size()),
      depths_(variants.size()) {
  std::vector<Front> written(plan.buffers.size());
  Front long_ago, library;  // A library has one workspace.
  for (int i = 0; i < std::ssize(variants); ++i) {
    if (i >= kWindow) long_ago.include(through_[i - kWindow]);
    if (!variants[i]) continue;
    Front before = long_ago;
    for (const int buffer : plan.steps[i].reads) before.include(written[buffer]);
    if (calls_library(*variants[i])) before.include(library);
    add(i, before);
    if (calls_library(*variants[i])) library = through_[i];
    for (const int buffer : plan.steps[i].writes) written[buffer].include(through_[i]);
  }
  Front settled = ends_;
  for (auto i = std::ssize(variants) - 1; i >= 0; --i) {
    Front before;
    for (const int step : waits_[i]) before.include(through_[step]);
    for (int lane = 0; variants[i] && lane < kCount; ++lane)
      settled.last[lane] = std::min(settled.last[lane], before.last[lane]);
    settled_[i] = settled;
  }
}

// One whose end is awaited anyway, or else the one that has been idle for longest.
int Lanes::choose_lane(const Front& before) const {
  return std::ranges::max(sequence(0, kCount), {}, [&](int lane) {
    const int end = ends_.last[lane];
    return before.last[lane] == end ? std::pair(1, end) : std::pair(0, -end);
  });
}

void Lanes::add(int step, Front before) {
  const int lane = choose_lane(before);
  if (ends_.last[lane] >= 0) before.include(through_[ends_.last[lane]]);
  for (const int earlier : before.last) {
    const auto comes_after = [&](int other) {
      return other > earlier && contains(through_[other].last, earlier);
    };
    if (earlier < 0 || std::ranges::any_of(before.last, comes_after)) continue;
    waits_[step].push_back(earlier);
    depths_[step] = std::max(depths_[step], depths_[earlier]);
  }
  longest_chain_ = std::max(longest_chain_, ++depths_[step]), ++steps_;
  ends_.last[lane] = before.last[lane] = step;
  through_[step] = before;
}

}  // namespace kiln::plan
