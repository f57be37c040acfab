#include "targets/cuda/codegen/gpu.h"

#include "support/algorithm.h"
#include "targets/cuda/codegen/gemm/mma_tilings.h"
#include "targets/cuda/codegen/gemm/tilings.h"

namespace kiln::cuda {
namespace {

constexpr auto kNamedChoices =
    std::to_array<std::pair<std::string_view, Forced>>({{"library", Forced::Library},
                                                        {"ours", Forced::Ours},
                                                        {"paired", Forced::Pair},
                                                        {"rows", Forced::Gemv}});

std::vector<std::string> mma_tiling_names() {
  return mapped(all_mma_tilings(), std::mem_fn(&MmaTiling::name));
}

}  // namespace

std::vector<std::string> matmul_choices() {
  return joined(mapped(kNamedChoices, [](const auto& x) { return std::string(x.first); }),
                joined(mapped(all_tilings(), std::mem_fn(&Tiling::name)), mma_tiling_names()));
}

Gpu::Gpu(const DeviceInfo& device, LoweringOptions lowering)
    : options(std::move(lowering)),
      features(device.features()),
      costs(device.costs()),
      sms(device.sms),
      l2_capacity(device.l2_capacity),
      has_cudnn(has(Pass::UseCudnn) ? device.has_cudnn : Installed(false)),
      has_cublas(device.has_cublas),
      forces_mma_tiling_(contains(mma_tiling_names(), options.matmul)) {
  if (!has(Pass::UseWgmma)) features.wgmma = features.tma = features.clusters = false;
  if (!options.matmul.empty()) forced = Forced::Tiling;
  for (const auto& [name, choice] : kNamedChoices) {
    if (name == options.matmul) forced = choice;
  }
  if (forced == Forced::Ours) has_cublas = false;
}

bool Gpu::has_mma_for(DType dtype) const {
  if (dtype == DType::BF16 || dtype == DType::F32) return features.mma_sync;
  return dtype == DType::F8E4M3FN ? features.fp8 : dtype == DType::F16 || is_byte(dtype);
}

}  // namespace kiln::cuda
