#include "support/machine.h"

#include <sched.h>
#include <sys/sysinfo.h>

#include <fstream>

#include "support/arithmetic.h"
#include "support/text.h"

namespace kiln {
namespace {

/// The word "max", a missing file and -1 all give nothing.
std::optional<int64_t> read_number(const Path& path, int position = 0) {
  std::ifstream file(path);
  std::string word;
  for (int i = 0; i <= position; ++i) file >> word;
  const auto number = file ? parse_integer(word) : std::nullopt;
  return number > 0 ? number : std::nullopt;
}

/// The bytes in a line such as "MemAvailable: 1024 kB".
std::optional<int64_t> read_kilobytes(const Path& path, std::string_view label) {
  std::ifstream file(path);
  int64_t kilobytes = 0;
  for (std::string word; file >> word;) {
    if (word == label && file >> kilobytes) return kilobytes << 10;
  }
  return std::nullopt;
}

void tighten(GroupLimits& limits, const Path& group) {
  const auto share = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period) limits.cores = std::min(limits.cores, ceil_div(*quota, *period));
  };
  share(read_number(group / "cpu.max"), read_number(group / "cpu.max", 1));
  share(read_number(group / "cpu.cfs_quota_us"), read_number(group / "cpu.cfs_period_us"));
  for (const char* name : {"memory.max", "memory.limit_in_bytes"})
    limits.bytes = std::min(limits.bytes, read_number(group / name).value_or(INT64_MAX));
}

const GroupLimits& own_limits() {
  static const GroupLimits limits = read_group_limits("/");
  return limits;
}

}  // namespace

GroupLimits read_group_limits(const Path& root) {
  GroupLimits limits;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string number, controllers, name; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, name);) {
    // Every ancestor's limits hold too, and a container may see only the first.
    Path group = root / "sys/fs/cgroup" / controllers;
    tighten(limits, group);
    for (const Path& part : Path(name).relative_path()) tighten(limits, group /= part);
  }
  return limits;
}

int usable_cores() {
  cpu_set_t cores;
  const int allowed =
      sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : get_nprocs();
  return static_cast<int>(std::min<int64_t>(allowed, own_limits().cores));
}

int64_t usable_bytes() {
  struct sysinfo machine = {};
  if (sysinfo(&machine) != 0) return own_limits().bytes;
  return std::min<int64_t>(own_limits().bytes,
                           (machine.totalram + machine.totalswap) * machine.mem_unit);
}

int64_t available_bytes() {
  const int64_t of_machine = read_kilobytes("/proc/meminfo", "MemAvailable:").value_or(INT64_MAX),
                own = read_kilobytes("/proc/self/status", "RssAnon:").value_or(0);
  return std::max<int64_t>(std::min(of_machine, usable_bytes() - own), 0);
}

}  // namespace kiln
