#pragma once

#include "targets/cuda/codegen/gpu.h"
#include "targets/cuda/kernels/gemm/wgmma_gemm_layout.h"
#include "targets/cuda/plan/calls.h"

/// The ways in which the wgmma GEMM can cut its work, and how long each takes.
namespace kiln::cuda {

/// The terms are those of kernels/gemm/wgmma_traits.cuh.
struct Tiling {
  int block_m, block_n, multicast, split_k;
  /// With two, a CTA leaves half of its SM, in which the next kernel can start.
  int ctas_per_sm;
  /// In nanoseconds: for one K tile, and for the kernel to start and to end.
  int k_tile_time, launch_time;
  int epilogue_warps = 3;
  int shared_taps = 1;  ///< This one follows from the problem.

  /// As `--use matmul=` takes it.
  std::string name() const;
  int cluster() const { return multicast * split_k; }
  int threads() const { return 2 * block_m + 32 * (1 + epilogue_warps); }
  bool has_wide_epilogue() const { return epilogue_warps > 3; }
  int staging_stages() const { return has_wide_epilogue() && block_n <= 128 ? 2 : 1; }
};

std::span<const Tiling> all_tilings();

/// A GEMM of fixed N and K, with the needs of what is fused into it.
struct GemmProblem {
  GemmCall call;
  int64_t taps = 1, groups = 1;  ///< Of a convolution, whose K is that of one tap of one group.
  /// The last axis of a convolution's windows, if its taps can share a tile of A.
  struct Line {
    Dim width = 1;
    int64_t likely_width = 1;
    int taps = 1, dilation = 1, most_halo = 0;
  };
  Line line;
  /// In a back-to-back GEMM, the N of the first. The call's N is then the second's.
  int middle = 0;

  int parts = 1;      ///< 2 if the epilogue pairs the two halves of the columns, as SwiGLU does.
  int64_t block = 1;  ///< The epilogue reads within blocks of this many columns.
  int effort = 1;     ///< The epilogue's cost, in plain stores.
  bool can_split_k = true, has_prologue = false;
  bool is_zero_padded = false;  ///< See kernels/conv/zero_padding.cuh.

  /// How a CTA spends its shared memory.
  struct Stages {
    bool b_is_resident;
    int count, bytes;
  };
  Stages pipeline_for(const Tiling& tiling, const Gpu& gpu) const;
  /// Each with as many shared taps as suit it.
  std::vector<Tiling> usable_tilings(const Gpu& gpu) const;
  int halo(const Tiling& tiling) const { return (tiling.shared_taps - 1) * line.dilation; }
  /// Of one matrix of A, with the halos of its lines.
  Dim rows(const Tiling& tiling) const;
  /// The columns of B that one TMA load moves.
  int box_of_b(const Tiling& tiling) const;
  /// Each is the work of one cluster.
  Dim tiles(const Tiling& tiling) const;
  Dim blocks(const Tiling& tiling, const Gpu& gpu) const;
  /// An estimate, in nanoseconds.
  Dim time(const Tiling& tiling, const Gpu& gpu) const;

  /// The few that are enough to be near the best at any M. Each costs a compilation, so it has to
  /// save more in a model with more kinds of layer.
  std::vector<Tiling> shortlist(const Gpu& gpu, int kinds_of_layer) const;
};

}  // namespace kiln::cuda
