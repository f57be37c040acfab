#pragma once

#include "tools/profile.h"

namespace kiln::cli {

/// All that `perf` has measured.
struct PerfReport {
  std::string model, command;
  std::string_view target;
  int64_t batch;
  double startup_seconds, compile_seconds, first_run_seconds;
  int kernels_compiled;
  Timings timings;
  std::optional<double> replay_ms;
  std::vector<StepTime> steps;
  int64_t peak_bytes;
  std::vector<std::string> unfused;
  std::vector<std::string> sources;  ///< Of the generated kernels.

  void print(bool lists_steps) const;
  std::string as_json(bool lists_steps) const;
  std::string as_page() const;
  /// In Chrome's trace format, with the steps end to end.
  std::string as_trace() const;
};

/// perf_page.html
std::string_view perf_page();

}  // namespace kiln::cli
