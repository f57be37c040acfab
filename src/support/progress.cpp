#include "support/progress.h"

#include <utility>

namespace kiln {
namespace {

thread_local const ProgressListener::Callback* current = nullptr;

}  // namespace

ProgressListener::ProgressListener(Callback callback)
    : callback_(std::move(callback)), outer_(std::exchange(current, &callback_)) {}

ProgressListener::~ProgressListener() { current = outer_; }

void report_progress(std::string_view stage, int64_t done, int64_t total) {
  if (current && *current) (*current)(stage, done, total);
}

}  // namespace kiln
