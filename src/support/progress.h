#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace kiln {

/// Hears how the long work of this thread goes, for as long as it lives. It stops that work by
/// throwing. A total of zero means that none is known.
class ProgressListener {
 public:
  using Callback = std::function<void(std::string_view stage, int64_t done, int64_t total)>;

  explicit ProgressListener(Callback callback);
  ~ProgressListener();
  ProgressListener(const ProgressListener&) = delete;
  ProgressListener& operator=(const ProgressListener&) = delete;

 private:
  Callback callback_;
  const Callback* outer_;
};

void report_progress(std::string_view stage, int64_t done = 0, int64_t total = 0);

}  // namespace kiln
