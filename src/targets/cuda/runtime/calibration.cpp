#include "targets/cuda/runtime/calibration.h"

#include <cmath>
#include <mutex>
#include <sstream>

#include "ir/text_form.h"
#include "support/disk_cache.h"
#include "support/error.h"
#include "support/log.h"
#include "support/version.h"
#include "targets/cuda/runtime/backend.h"

namespace kiln::cuda {
namespace {

constexpr int64_t kCalibratedM = 4096, kCalibratedN = 2048;  // K is N too.

/// The best of a few runs, as others may be using the card.
int flops_per_nanosecond(const std::shared_ptr<Device>& device, const char* matmul,
                         const Tensor& values) {
  constexpr int kSamples = 6, kRuns = 3;
  const Graph graph = parse_graph(fmt::format(R"(
      %x = input name="x" : float16[{0}, {1}]
      %part = slice %x starts=[0, 0] steps=[1, 1] : float16[{1}, {1}]
      %w = transpose %part order=[1, 0] : float16[{1}, {1}]
      %y = matmul %x, %w : float16[{0}, {1}]
      return %y)",
                                              kCalibratedM, kCalibratedN));
  BlobStore kernels;
  const auto backend = make_backend(device, {.matmul = matmul}, Budget(INT64_MAX), kernels);
  const auto executable = backend->compile(graph);
  const auto session = backend->open({});
  const Tensor x = session->on_device(values), y = session->allocate(DType::F16, values.shape());
  const auto enqueue = [&] {
    for (int run = 0; run < kRuns; ++run) session->run(executable, {}, {x}, {y});
  };
  double milliseconds = HUGE_VAL;
  for (int sample = 0; sample < kSamples; ++sample)
    milliseconds = std::min(milliseconds, session->time(enqueue).value_or(HUGE_VAL) / kRuns);
  session->finish();
  const double rate = 2e-6 * kCalibratedM * kCalibratedN * kCalibratedN / milliseconds;
  return static_cast<int>(std::clamp(rate, 1.0, 1e9));
}

/// An entry is the two rates. Anything else stands for the fixed costs.
std::optional<Calibration> parse_calibration(std::string_view entry) {
  Calibration found;
  std::istringstream(std::string(entry)) >> found.mma_gemm >> found.library;
  return found.mma_gemm > 0 && found.library > 0 ? std::optional(found) : std::nullopt;
}

std::string cached_or_new_entry(const std::shared_ptr<Device>& device) {
  const DiskCache cache("calibration");
  const std::string key =
      fmt::format("{}\n{}\n{}", describe_version(), device->info().name, device->info().sms);
  if (const auto entry = cache.find(key)) return *entry;
  try {
    const auto [mma_gemm, library] = calibrate(device);
    const std::string entry = fmt::format("{} {}", mma_gemm, library);
    cache.store(key, entry);
    return entry;
  } catch (const SystemError& error) {
    log(LogLevel::Warning, "the GPU could not be calibrated: {}", error.what());
    return "";
  }
}

}  // namespace

Calibration calibrate(const std::shared_ptr<Device>& device) {
  // Zeros would draw less power, and so keep the clock higher, than a model's values do.
  std::vector<double> values(kCalibratedM * kCalibratedN);
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = static_cast<double>(i * i % 2039) / 2039 - 0.5;
  const Tensor x = Tensor::of(DType::F16, {kCalibratedM, kCalibratedN}, values);
  return {flops_per_nanosecond(device, "128x128m", x), flops_per_nanosecond(device, "library", x)};
}

std::optional<Calibration> calibration_for(const std::shared_ptr<Device>& device,
                                           BlobStore& store) {
  const DeviceInfo& info = device->info();
  if (info.features().wgmma) return std::nullopt;  // The fixed costs were measured there.
  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  const std::string name = fmt::format("calibration-{}-{}", info.architecture(), info.sms);
  if (const auto saved = store.find(name)) return parse_calibration(saved->view);
  const std::string entry =
      info.can_calibrate && info.has_cublas ? cached_or_new_entry(device) : "";
  store.add(name, Bytes::of(entry.empty() ? "fixed" : entry));
  return parse_calibration(entry);
}

}  // namespace kiln::cuda
