#pragma once

#include <cstdint>

#include "support/files.h"

namespace kiln {

/// What a process's control groups, of either version, allow it. INT64_MAX stands for no limit.
struct GroupLimits {
  int64_t cores = INT64_MAX, bytes = INT64_MAX;
};

/// Reads proc/self/cgroup and sys/fs/cgroup under `root`.
GroupLimits read_group_limits(const Path& root);

/// By this thread's affinity and the control groups.
int usable_cores();
/// By the machine's memory and swap, and the control groups.
int64_t usable_bytes();
/// What this process could still take without swapping, within the limit of its control groups.
int64_t available_bytes();

}  // namespace kiln
