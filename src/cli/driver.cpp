#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>

#include "cli/loading.h"
#include "model/expansion_limit.h"
#include "support/error.h"
#include "support/log.h"
#include "support/progress.h"

namespace kiln::cli {
namespace {

void log_to_standard_error(std::string_view level_name) {
  static constexpr std::array<std::string_view, 4> kLevels = {"error", "warning", "info", "debug"};
  const auto most = static_cast<LogLevel>(std::ranges::find(kLevels, level_name) - kLevels.begin());
  set_log_sink([most](LogLevel level, std::string_view message) {
    if (level <= most)
      fmt::print(stderr, "{}{}\n", level == LogLevel::Warning ? "warning: " : "", message);
  });
}

ExitStatus report(ExitStatus status, const char* message) {
  std::fprintf(stderr, "graphkiln: %s\n", message);
  return status;
}

}  // namespace

ExitStatus run_driver(const std::vector<std::string>& words, const FetchModel& fetch) {
  try {
    Arguments arguments = parse_arguments(words);
    log_to_standard_error(arguments.log_level);
    arguments.model_name = arguments.model;
    if (fetch && arguments.model.starts_with(kHubScheme))
      arguments.model = fetch(arguments.model, arguments.command == generate);
    const FileGuard guard;
    protect_named_files(arguments);
    const onnx::ExpansionLimit expansion(arguments.request.options().memory_limit);
    const Deadline deadline{arguments.request.options().timeout};
    const Watchdog watchdog(deadline);
    const ExitStatus status = arguments.command ? arguments.command(arguments) : kSuccess;
    if (std::fflush(stdout) != 0) fail("cannot write to standard output");
    return status;
  } catch (const InputError& error) {
    return report(kBadInput, error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    return report(kBadInput, error.what());
  } catch (const std::bad_alloc&) {
    return report(kSystemFailed, "the host is out of memory");
  } catch (const std::exception& error) {
    return report(kSystemFailed, error.what());
  }
}

}  // namespace kiln::cli
