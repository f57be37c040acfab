#pragma once

#include "program/program.h"

namespace kiln {

struct TimingOptions {
  /// By default 100, or as many as fit in a few seconds.
  std::optional<int> iterations;
  bool includes_copies = false;
};

/// The milliseconds of separate runs, each from its start until its outputs are ready.
class Timings {
 public:
  explicit Timings(std::vector<double> samples);

  int count() const { return static_cast<int>(sorted_.size()); }
  double mean() const;
  /// The mean of the middle half, which a few slow runs do not move.
  double typical() const;
  /// For a share from 0 to 1.
  double percentile(double share) const;

 private:
  std::vector<double> sorted_;
};

/// The run must have been executed once already.
Timings time_runs(const Program::Staged& staged, const TimingOptions& options);

/// The median milliseconds to a run, of runs queued back to back, where the device has a clock.
std::optional<double> time_replays(Run& run);

/// Adds up the steps that share a name, and puts the longest first.
std::vector<StepTime> group_by_name(const std::vector<StepTime>& steps);

}  // namespace kiln
