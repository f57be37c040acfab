#pragma once

#include "targets/cuda/codegen/options.h"
#include "targets/cuda/plan/device_info.h"

namespace kiln::cuda {

/// What `--use matmul=` asks for, wherever it is possible.
enum class Forced : uint8_t { Nothing, Library, Ours, Pair, Gemv, Tiling };

/// The device that a graph is planned for, as the options let it be used.
struct Gpu {
  Gpu(const DeviceInfo& device, LoweringOptions lowering);

  bool has(Pass pass) const { return options.passes.has(pass); }
  bool forces_ours() const { return forced != Forced::Nothing && forced != Forced::Library; }
  /// Otherwise the mma.sync GEMM takes its place.
  bool uses_wgmma_gemm() const { return features.wgmma && !forces_mma_tiling_; }
  /// Whether mma.sync takes operands of this type. Float32 is taken as TF32.
  bool has_mma_for(DType dtype) const;
  /// Before sm_80, cuBLASLt and cuDNN fail on bfloat16.
  bool libraries_take(DType dtype) const { return dtype != DType::BF16 || features.mma_sync; }

  /// The nanoseconds of a launch that does no more than move so many bytes.
  Dim time_to_move(const Dim& bytes) const {
    return costs.launch + ceil_div(bytes, costs.dram_bytes);
  }

  LoweringOptions options;
  Features features;
  Costs costs;
  int sms, l2_capacity;
  Installed has_cudnn, has_cublas;
  Forced forced = Forced::Nothing;

 private:
  bool forces_mma_tiling_;
};

}  // namespace kiln::cuda
