#include "targets/cuda/libraries/nvrtc.h"

#include <array>
#include <atomic>
#include <mutex>
#include <optional>

#include "support/algorithm.h"
#include "support/disk_cache.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/log.h"
#include "support/machine.h"
#include "support/parallel.h"
#include "support/progress.h"
#include "support/text.h"
#include "targets/cuda/libraries/search.h"

namespace kiln::cuda {
namespace {

/// NVRTC calls this between its phases, on any thread, and must get the same answer once it is 1.
struct Interruption {
  std::mutex mutex;
  std::exception_ptr cause;

  static int is_due(void* payload, void* /*reserved*/) {
    Interruption& self = *static_cast<Interruption*>(payload);
    const std::scoped_lock lock(self.mutex);
    try {
      if (!self.cause) check_deadline_if_due();
    } catch (...) {
      self.cause = std::current_exception();
    }
    return self.cause ? 1 : 0;
  }
};

struct Nvrtc {
  using Program = struct OpaqueProgram*;
  using Names = const char* const*;

  SharedLibrary library;
  LIBRARY_FUNCTION(nvrtcVersion, int(int*, int*));
  LIBRARY_FUNCTION(nvrtcGetErrorString, const char*(int));
  LIBRARY_FUNCTION(nvrtcCreateProgram, int(Program*, const char*, const char*, int, Names, Names));
  LIBRARY_FUNCTION(nvrtcDestroyProgram, int(Program*));
  LIBRARY_FUNCTION(nvrtcSetFlowCallback, int(Program, int (*)(void*, void*), void*));
  LIBRARY_FUNCTION(nvrtcCompileProgram, int(Program, int, Names));
  LIBRARY_FUNCTION(nvrtcGetProgramLogSize, int(Program, size_t*));
  LIBRARY_FUNCTION(nvrtcGetProgramLog, int(Program, char*));
  LIBRARY_FUNCTION(nvrtcGetPTXSize, int(Program, size_t*));
  LIBRARY_FUNCTION(nvrtcGetPTX, int(Program, char*));
  LIBRARY_FUNCTION(nvrtcGetCUBINSize, int(Program, size_t*));
  LIBRARY_FUNCTION(nvrtcGetCUBIN, int(Program, char*));
  int major = 0, minor = 0;

  explicit Nvrtc(SharedLibrary opened) : library(std::move(opened)) {
    check(nvrtcVersion(&major, &minor));
    // NVRTC opens this by name alone, which fails outside the loader's path unless it is loaded.
    SharedLibrary(fmt::format("libnvrtc-builtins.so.{}.{}", major, minor),
                  {Path(library.path()).parent_path(), ""});
  }

  void check(int status) const {
    if (status != 0) fail("NVRTC failed: {}", nvrtcGetErrorString(status));
  }

  std::string fetch(Program program, int (*get_size)(Program, size_t*),
                    int (*get)(Program, char*)) const {
    size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    check(get(program, bytes.data()));
    return bytes;
  }

  Cubin compile(const std::string& source, const std::vector<std::string>& options) const {
    const auto texts = mapped(kernel_headers(), [](const Header& header) { return header.text; });
    const auto names = mapped(kernel_headers(), [](const Header& header) { return header.name; });
    const auto flags = mapped(options, [](const std::string& option) { return option.c_str(); });
    Program program = nullptr;
    check(nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()),
                             texts.data(), names.data()));
    const std::unique_ptr<Program, int (*)(Program*)> owner(&program, nvrtcDestroyProgram);
    Interruption interruption;
    check(nvrtcSetFlowCallback(program, Interruption::is_due, &interruption));
    const int status = nvrtcCompileProgram(program, static_cast<int>(flags.size()), flags.data());
    if (interruption.cause) std::rethrow_exception(interruption.cause);
    std::string report = fetch(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog);
    std::erase(report, '\0');
    if (status != 0)
      fail("NVRTC could not compile a kernel ({}):\n{}\n{}", nvrtcGetErrorString(status), report,
           source);
    if (options[0].find("compute_") != std::string::npos)
      return {fetch(program, nvrtcGetPTXSize, nvrtcGetPTX), report};
    const std::string plainly = "--ptxas-options=-O0";
    if (contains(options, plainly)) {
      report += "warning: not optimised, as it shifts 64 bits by 31\n";
    } else if (shifts_64_bits_by_31(fetch(program, nvrtcGetPTXSize, nvrtcGetPTX))) {
      return compile(source, joined(options, {plainly}));
    }
    return {fetch(program, nvrtcGetCUBINSize, nvrtcGetCUBIN), report};
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc instance(open_toolkit_library("libnvrtc.so.13", "nvrtc"));
  return instance;
}

/// NVRTC's front end holds a global lock, for a tenth to a fifth of a compilation. So one instance
/// of the library keeps only a few threads busy. Each further one takes 110 MB, so it is loaded
/// only once so many modules have been started.
constexpr int kMostInstances = 3, kThreadsPerInstance = 5, kModulesPerInstance = 8;

const Nvrtc& nvrtc_instance(int number) {
  static std::array<std::once_flag, kMostInstances> loaded;
  static std::array<std::optional<Nvrtc>, kMostInstances> instances;
  if (number == 0) return nvrtc();
  std::call_once(loaded[number], [&] {
    try {
      instances[number].emplace(nvrtc().library.another_instance());
    } catch (const SystemError& error) {
      log(LogLevel::Info, "kernels will compile more slowly: {}", error.what());
    }
  });
  return instances[number] ? *instances[number] : nvrtc();
}

}  // namespace

bool shifts_64_bits_by_31(std::string_view ptx) {
  for (size_t at = ptx.find("shl.b64"); at != ptx.npos; at = ptx.find("shl.b64", at + 1)) {
    if (ptx.substr(at, ptx.find(';', at) - at).ends_with(" 31")) return true;
  }
  return false;
}

int nvrtc_version() { return 1000 * nvrtc().major + 10 * nvrtc().minor; }
const std::string& nvrtc_path() { return nvrtc().library.path(); }

std::vector<Cubin> compile_modules(const std::vector<std::string>& sources,
                                   const std::string& architecture, BlobStore* store) {
  const std::vector<std::string> options = {"--gpu-architecture=" + architecture,
                                            "--std=c++17",
                                            "--ptxas-options=-v",
                                            "--no-cache",
                                            "--minimal",
                                            "--diag-suppress=177,550"};
  std::string setting = fmt::format("{} {}\n", nvrtc_version(), join(options, " "));
  for (const Header& header : kernel_headers()) setting += header.text;

  const DiskCache cache("kernels");
  std::vector<Cubin> cubins(sources.size());
  // The longest go first, so that none is left to keep one core busy after the rest have ended.
  std::vector<int> order = sequence(0, static_cast<int>(sources.size()));
  std::ranges::sort(order, std::greater(), [&](int i) { return sources[i].size(); });
  std::atomic<int> taken = 0, started = 0, done = 0;
  const int instances = std::clamp(usable_cores() / kThreadsPerInstance, 1, kMostInstances);
  parallel_for(std::ssize(sources), 1, [&](int64_t, int64_t) {
    const int i = order[taken++];
    report_progress("Compiling kernels", done, std::ssize(sources));
    const std::string key = setting + sources[i], name = content_hash(key);
    if (const auto image = store ? store->find(name) : std::nullopt) {
      cubins[i] = {std::string(image->view), "", true};
    } else if (const auto entry = cache.find(key)) {
      const size_t end_of_log = entry->find('\0');
      cubins[i] = {entry->substr(end_of_log + 1), entry->substr(0, end_of_log), true};
    } else {
      const int turn = started++;
      const int in_use = std::min(turn / kModulesPerInstance + 1, instances);
      cubins[i] = nvrtc_instance(turn % in_use).compile(sources[i], options);
      log(LogLevel::Debug, "compiled for {}:\n{}{}", architecture, sources[i], cubins[i].log);
      cache.store(key, cubins[i].log + '\0' + cubins[i].image);
    }
    if (store) store->add(name, Bytes::of(cubins[i].image));
    ++done;
  });
  if (!std::ranges::all_of(cubins, &Cubin::was_cached)) cache.shrink_to_limit();
  return cubins;
}

}  // namespace kiln::cuda
