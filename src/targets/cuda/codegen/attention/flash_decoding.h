#pragma once

#include "targets/cuda/codegen/attention/problem.h"

namespace kiln::cuda {

/// A launch of kernels/attention/flash_decoding.cuh, whether its keys are in pages or not.
struct DecodingLaunch {
  static constexpr int kWarps = 4, kMostSplits = 8, kLargestHead = 128;

  explicit DecodingLaunch(const AttentionSizes& sizes, int split_count = kMostSplits,
                          int warp_count = kWarps, bool needs_more_registers = false);

  KernelConfig configured(const KernelConfig& of_attention, bool puts_heads_first) const;
  Entry entry(const std::string& name, const std::string& body) const;

  int splits, warps;
  int heads = 8;  ///< Of a cluster: the most that divide a GQA group.
  int value_size, blocks_per_sm;
  Dim clusters;
};

}  // namespace kiln::cuda
