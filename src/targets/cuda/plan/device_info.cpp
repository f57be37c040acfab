#include "targets/cuda/plan/device_info.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "support/error.h"
#include "support/text.h"

namespace kiln::cuda {
namespace {

constexpr int kH100Sms = 132;
constexpr Costs kH100Costs = {.launch = 1800,
                              .dram_latency = 700,
                              .dram_bytes = 3000,
                              .l2_bytes = 11'000,
                              .library_launch = 7000,
                              .library_operand_bytes = 800'000};

struct Architecture {
  int capability;
  Features features;
  int typical_sms;
};

// clang-format off
constexpr auto kArchitectures = std::to_array<Architecture>({
    //     mma.sync  FP8    wgmma  tcgen05  TMA    clusters  PDL    shared     flops   SMs
    {75,  {false,    false, false, false,   false, false,    false, 64 << 10,  0},    40},
    {80,  {true,     false, false, false,   false, false,    false, 163 << 10, 2048}, 108},
    {86,  {true,     false, false, false,   false, false,    false, 99 << 10,  0},    72},
    {89,  {true,     true,  false, false,   false, false,    false, 99 << 10,  0},    58},
    {90,  {true,     true,  true,  false,   true,  true,     true,  227 << 10, 4096}, 132},
    {100, {true,     true,  false, true,    true,  true,     true,  227 << 10, 0},    148},
    {120, {true,     true,  false, false,   true,  true,     true,  99 << 10,  0},    170},
});
// clang-format on

const Architecture& architecture_of(int capability) {
  const auto* next =
      std::ranges::upper_bound(kArchitectures, capability, {}, &Architecture::capability);
  return next == kArchitectures.begin() ? *next : *(next - 1);
}

/// Whether a card has all that our kernels may use of an architecture.
bool can_stand_in(const Features& card, const Features& wanted) {
  const auto used = {&Features::mma_sync, &Features::fp8,      &Features::wgmma,
                     &Features::tma,      &Features::clusters, &Features::dependent_launch};
  return card.shared_bytes >= wanted.shared_bytes &&
         std::ranges::all_of(used, [&](auto has) { return card.*has || !(wanted.*has); });
}

}  // namespace

Features DeviceInfo::features() const {
  const Architecture& known = architecture_of(capability);
  Features result = known.features;
  result.wgmma &= known.capability == capability;
  result.spills_sooner = capability >= 100;
  return result;
}

// Estimates are only compared with each other, and the kernels' own constants are an H100's. So
// another card is taken for so many of an H100's SMs, and all else is scaled to suit that.
Costs DeviceInfo::costs() const {
  constexpr double kMmaSyncFlops = 3400;  // Of one such SM.
  constexpr double kTcgen05Gain = 3.5, kDecisiveGain = 1.5, kUsableBandwidth = 0.9;
  Costs costs = kH100Costs;
  if (features().wgmma) return costs;
  const auto whole = [](double x) { return static_cast<int>(std::clamp(x, 1.0, 1e9)); };
  double library_gain = features().tcgen05 ? kTcgen05Gain : 1;
  costs.dram_bytes = costs.dram_bytes * sms / kH100Sms;
  costs.l2_bytes = costs.l2_bytes * sms / kH100Sms;
  if (calibration) {
    const double slowness = kMmaSyncFlops * sms / calibration->mma_gemm;
    library_gain = static_cast<double>(calibration->library) / calibration->mma_gemm;
    if (bytes_per_second > 0)
      costs.dram_bytes = whole(kUsableBandwidth * 1e-9 * bytes_per_second * slowness);
  }
  costs.library_operand_bytes = whole(kMmaSyncFlops * sms * library_gain);
  costs.favours_libraries = library_gain > kDecisiveGain;
  return costs;
}

std::string DeviceInfo::architecture() const {
  // Only the architecture-specific target has wgmma.
  return "sm_" + std::to_string(capability) + (features().wgmma ? "a" : "");
}

DeviceInfo typical_card(int capability) {
  return {.name = "no GPU",
          .capability = capability,
          .sms = architecture_of(capability).typical_sms,
          .clock_hertz = 1.5e9,
          .has_cudnn = true};
}

std::optional<int> requested_capability(std::optional<int> present) {
  const char* name = std::getenv("GRAPHKILN_GPU_ARCH");
  if (!name || !*name) return std::nullopt;
  bool is_known = false;
  std::vector<std::string> choices;
  for (const auto& [capability, features, typical_sms] : kArchitectures) {
    const std::string plain = "sm_" + std::to_string(capability);
    const bool is_named =
        name == plain || name == DeviceInfo{.capability = capability}.architecture();
    is_known |= is_named;
    if (present && !can_stand_in(DeviceInfo{.capability = *present}.features(), features)) continue;
    if (is_named) return capability;
    choices.push_back(plain);
  }
  reject("GRAPHKILN_GPU_ARCH is '{}', which {}; the choices are {}", name,
         is_known ? fmt::format("this sm_{} GPU cannot run", present.value_or(0))
                  : "is no known architecture",
         join(choices));
}

}  // namespace kiln::cuda
