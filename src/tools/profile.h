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

/// A program with its inputs, and room for its outputs, on the device.
class Rehearsal {
 public:
  /// Runs once, with copies.
  Rehearsal(const Program& program, const NamedData& inputs);

  Timings time_runs(const TimingOptions& options);
  /// The median milliseconds to a run, of runs queued back to back, where the device has a clock.
  std::optional<double> time_replays();
  /// The mean of this many runs.
  std::vector<StepTime> time_steps(int repeats);

 private:
  void enqueue();
  void finish();
  void execute() {
    enqueue();
    finish();
  }

  const Program& program_;
  const NamedData& on_host_;
  std::unique_ptr<Session> session_;
  NamedData on_device_;
  RunSettings options_;
};

// The same three timings for any work.
Timings time_calls(std::optional<int> iterations, const std::function<void()>& run);
std::optional<double> time_queued(Session& session, const std::function<void()>& enqueue);
std::vector<StepTime> profile_steps(Session& session, int repeats,
                                    const std::function<void()>& execute);

/// Adds up the steps that share a name, and puts the longest first.
std::vector<StepTime> group_by_name(const std::vector<StepTime>& steps);

/// The types of the ONNX nodes that a step computes, with those that cost most first. Those that
/// only change a shape are left out, unless it has no others.
std::vector<std::string> operators_of(const StepTime& step);

/// The time of the steps that compute the same types of ONNX nodes.
struct OperatorTime {
  std::vector<std::string> operators;
  double milliseconds = 0;
  int steps = 0;
  const StepTime* slowest = nullptr;
};

/// The longest comes first. The result points into `steps`.
std::vector<OperatorTime> group_by_operators(const std::vector<StepTime>& steps);

}  // namespace kiln
