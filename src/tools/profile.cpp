#include "tools/profile.h"

#include <algorithm>
#include <numeric>

#include "support/stopwatch.h"

namespace kiln {

Timings::Timings(std::vector<double> samples) : sorted_(std::move(samples)) {
  std::ranges::sort(sorted_);
}

double Timings::mean() const {
  return std::accumulate(sorted_.begin(), sorted_.end(), 0.0) / count();
}

double Timings::typical() const {
  return Timings({sorted_.begin() + count() / 4, sorted_.end() - count() / 4}).mean();
}

double Timings::percentile(double share) const {
  const double position = share * (count() - 1);
  const int below = static_cast<int>(position), above = std::min(below + 1, count() - 1);
  return sorted_[below] + (position - below) * (sorted_[above] - sorted_[below]);
}

Timings time_runs(const Program::Staged& staged, const TimingOptions& options) {
  constexpr double kPatience = 3, kWarmUp = 0.05;
  Run& run = *staged.run;
  // The second run is the one that builds the graph, and clocks take a moment to rise.
  for (const Stopwatch warming; warming.seconds() < kWarmUp;) run.execute();
  std::vector<double> samples;
  for (const Stopwatch total; std::ssize(samples) < options.iterations.value_or(100);) {
    const Stopwatch stopwatch;
    if (options.includes_copies) run.upload(staged.inputs);
    run.execute();
    if (options.includes_copies) run.download();
    samples.push_back(stopwatch.milliseconds());
    if (!options.iterations && total.seconds() > kPatience) break;
  }
  return Timings(samples);
}

std::optional<double> time_replays(Run& run) {
  constexpr int kReplays = 10;
  constexpr double kSeconds = 0.5;
  std::vector<double> samples;
  for (const Stopwatch total; samples.empty() || total.seconds() < kSeconds;) {
    const auto sample = run.time_replays(kReplays);
    if (!sample) return std::nullopt;
    samples.push_back(*sample);
  }
  return Timings(samples).percentile(0.5);
}

std::vector<StepTime> group_by_name(const std::vector<StepTime>& steps) {
  std::vector<StepTime> groups;
  for (const StepTime& step : steps) {
    const auto group = std::ranges::find(groups, step.name, &StepTime::name);
    if (group == groups.end()) {
      groups.push_back(step);
      continue;
    }
    group->launches += step.launches, group->milliseconds += step.milliseconds;
    group->flops += step.flops, group->bytes += step.bytes;
  }
  std::ranges::sort(groups, std::greater(), &StepTime::milliseconds);
  return groups;
}

}  // namespace kiln
