// The graphs of the self-test. Their sizes are no multiples of a tile.

#include <fmt/core.h>

#include "support/algorithm.h"
#include "support/text.h"
#include "tools/self_test.h"

namespace kiln {
namespace {

using Checks = std::vector<KernelCheck>;

/// For a kernel that no other can replace.
constexpr const char* kLeaveTheGpu = "--cpu";

std::string linear_layer(std::string_view type, int rows) {
  return fmt::format(R"(
      %x = input name="x" : {0}[{1}, 264]
      %residual = input name="residual" : {0}[{1}, 136]
      %w = constant value=... : {0}[264, 136]
      %bias = constant value=... : {0}[136]
      %sums = matmul %x, %w, %bias : {0}[{1}, 136]
      %active = gelu %sums : {0}[{1}, 136]
      %y = add %active, %residual : {0}[{1}, 136]
      return %y)",
                     type, rows);
}

/// A matmul by quantised weights, of rows that are quantised too unless their type is float16.
std::string quantised_layer(std::string_view rows_type, std::string_view weights_type, int rows) {
  return fmt::format(R"(
      %x = input name="x" : {0}[{2}, 320]
      %q = constant value=... : {1}[320, 136]
      %s = constant value=[0.0078125] : float16[1, 1]
      %rows = cast %x : float16[{2}, 320]
      %values = cast %q : float16[320, 136]
      %scales = broadcast %s : float16[320, 136]
      %w = mul %values, %scales : float16[320, 136]
      %y = matmul %rows, %w : float16[{2}, 136]
      return %y)",
                     rows_type, weights_type, rows);
}

Checks matmul_checks() {
  const std::string library = "--use matmul=library", no_gemv = "--disable-pass stream_weights",
                    as_floats = "--disable-pass keep_quantised";
  Checks checks = {{"GEMM, bfloat16", linear_layer("bfloat16", 150), library, "ours"},
                   {"GEMM, TF32", linear_layer("float32", 150), library, "ours", Precision::Tf32},
                   {"GEMM, float32", linear_layer("float32", 150), library, "ours"},
                   {"GEMM, float64", linear_layer("float64", 70), library, "ours"},
                   {"GEMM, int8", quantised_layer("uint8", "int8", 150), as_floats},
                   {"GEMM, FP8", quantised_layer("float8_e4m3fn", "float8_e4m3fn", 150), as_floats},
                   {"GEMM, by default", linear_layer("float32", 3), "--use matmul=ours"},
                   {"GEMV", linear_layer("float16", 3), no_gemv, "rows"},
                   {"GEMV, 4-bit weights", quantised_layer("float16", "int4", 1), no_gemv, "rows"},
                   {"GEMV, 8-bit weights", quantised_layer("float16", "int8", 3), no_gemv, "rows"},
                   {"skinny GEMM", linear_layer("float16", 13), no_gemv, "rows"},
                   {"multistage GEMM", quantised_layer("float16", "int4", 27), no_gemv, "rows"}};
  for (const char* tiling : {"128x256s", "64x64/4c", "128x128m", "64x32m"})
    checks.push_back(
        {fmt::format("GEMM, {}", tiling), linear_layer("float16", 150), library, tiling});
  for (const int rows : {2, 70}) {
    checks.push_back(
        {rows == 2 ? "grouped GEMV" : "grouped GEMM",
         fmt::format(R"(
        %x = input name="x" : float16[{0}, 1, 128]
        %w = constant value=... : float16[3, 72, 128]
        %chosen = constant value=[{1}] : int64[{0}, 1]
        %y = grouped_matmul %x, %w, %chosen : float16[{0}, 1, 72]
        return %y)",
                     rows, join(mapped(sequence(0, rows), [](int i) { return i % 3; }))),
         kLeaveTheGpu, rows == 2 ? "rows" : "128x128"});
  }
  return checks;
}

/// A convolution that keeps its image's size, and perhaps a 1 x 1 one after it.
std::string convolution(std::string_view type, int channels, int groups, int taps, bool is_pair) {
  return fmt::format(R"(
      %x = input name="x" : {0}[2, 9, 11, {1}]
      %w = constant value=... : {0}[{4}, {4}, {3}, 32]
      %v = constant value=... : {0}[32, 64]
      %one = conv %x, %w before=[{5}, {5}] strides=[1, 1] dilations=[1, 1] groups={2} pads_weights=false : {0}[2, 9, 11, 32]
      %two = matmul %one, %v : {0}[2, 9, 11, 64]
      return %{6})",
                     type, channels, groups, channels / groups, taps, taps / 2,
                     is_pair ? "two" : "one");
}

Checks convolution_checks() {
  const std::string library = "--use matmul=library", apart = "--disable-pass pair_convolutions";
  return {{"implicit GEMM", convolution("float16", 40, 1, 3, false), library, "ours"},
          {"implicit GEMM, 3 channels", convolution("float16", 3, 1, 5, false), library, "ours"},
          {"implicit GEMM, groups", convolution("float16", 32, 8, 3, false), library, "ours"},
          {"convolution, float32", convolution("float32", 40, 1, 3, false), library, "ours"},
          {"convolution, float32 groups", convolution("float32", 32, 2, 3, false),
           "--disable-pass use_cudnn"},
          {"depthwise", convolution("float16", 32, 32, 3, false), library},
          {"large depthwise", convolution("float16", 32, 32, 7, false), library},
          {"back-to-back GEMM", convolution("float16", 40, 1, 3, true), apart, "paired"},
          {"depthwise pair", convolution("float16", 32, 32, 3, true), apart, "paired"}};
}

constexpr std::string_view kMaskedSoftmax =
    "scale=0.5 softcap=0 score_mod=[add] zero_hidden_rows=false zero_nan_rows=false "
    "rounds_masks=false score_range=65000";

std::string masked_attention(std::string_view type, int batch, int queries, int keys) {
  return fmt::format(R"(
      %q = input name="q" : {0}[{1}, 4, {2}, 32]
      %k = input name="k" : {0}[{1}, 2, {3}, 32]
      %v = input name="v" : {0}[{1}, 2, {3}, 32]
      %mask = input name="mask" : float32[{1}, 1, 1, {3}]
      %bias = broadcast %mask : float32[{1}, 4, {2}, {3}]
      %y = attention %q, %k, %v, %bias {4} : {0}[{1}, {2}, 4, 32]
      return %y)",
                     type, batch, queries, keys, kMaskedSoftmax);
}

/// One sequence, whose pages are out of order.
std::string paged_attention(std::string_view type) {
  return fmt::format(R"(
      %q = input name="q" : {0}[2, 4, 1, 32]
      %k = input name="k" : {0}[3, 2, 64, 32]
      %v = input name="v" : {0}[3, 2, 64, 32]
      %bias = input name="bias" : float32[2, 4, 1, 128]
      %run_of = constant value=[0, 0] : int32[2]
      %first = constant value=[0, 0] : int32[2]
      %end = constant value=[99, 100] : int32[2]
      %runs = constant value=[0, 2] : int32[1, 2]
      %pages = constant value=[2, 0] : int32[1, 2]
      %y = paged_attention %q, %k, %v, %bias, %run_of, %first, %end, %runs, %pages {1} longest_run=2 : {0}[2, 1, 4, 32]
      return %y)",
                     type, kMaskedSoftmax);
}

/// Two sequences without their padding, whose lengths only the device knows, through a GEMM too.
std::string packed_attention() {
  return fmt::format(R"(
      %x = input name="x" : float16[2, 64]
      %table = input name="table" : float16[160, 64]
      %mask = input name="mask" : float32[2, 1, 1, 80]
      %noise = input name="noise" : float32[3]
      %w = constant value=... : float16[64, 64]
      %starts = constant value=[0, 21, 96] : int64[3]
      %never = is_nan %noise : bool[3]
      %zeros = cast %never : int64[3]
      %offsets = add %starts, %zeros : int64[3]
      %ids = segment_ids %offsets : int64[d0(160)]
      %column = reshape %ids : int64[d0(160), 1]
      %sequence = broadcast %column : int64[d0(160), 64]
      %token = iota axis=0 : int64[d0(160), 64]
      %of_sequence = gather %x, %sequence sources=[-1, 1] rule="" is_in_range=true : float16[d0(160), 64]
      %of_token = gather %table, %token sources=[-1, 1] rule="" is_in_range=true : float16[d0(160), 64]
      %rows = mul %of_sequence, %of_token : float16[d0(160), 64]
      %sums = matmul %rows, %w : float16[d0(160), 64]
      %q = reshape %sums : float16[d0(160), 2, 32]
      %bias = broadcast %mask : float32[2, 2, 80, 80]
      %mixed = attention %q, %q, %q, %bias, %offsets {} : float16[d0(160), 2, 32]
      %live = iota axis=0 : int64[96, 2, 32]
      %y = gather %mixed, %live sources=[-1, 1, 2] rule="" is_in_range=true : float16[96, 2, 32]
      return %y)",
                     kMaskedSoftmax);
}

Checks attention_checks() {
  const std::string unfused = "--use attention=library";
  return {{"attention", masked_attention("float16", 1, 150, 150), unfused},
          {"attention, float32", masked_attention("float32", 1, 70, 70), unfused},
          {"attention, short sequences", masked_attention("float16", 40, 9, 9), unfused},
          {"attention, split-KV", masked_attention("float16", 1, 3, 1100), unfused},
          {"attention, decoding", masked_attention("float16", 2, 1, 150), unfused},
          {"packed tokens", packed_attention(), "--disable-pass remove_padding", "ours"},
          {"paged attention", paged_attention("float16"), unfused},
          {"paged attention, float32", paged_attention("float32"), unfused}};
}

Checks other_checks() {
  const auto check = [](const char* name, std::string_view rest) {
    return KernelCheck{name,
                       fmt::format(R"(%x = input name="x" : float32[6, 1200] {} return %y)", rest),
                       kLeaveTheGpu};
  };
  return {check("norm and softmax", R"(
          %n = norm %x axes=[1] epsilon=1e-5 centered=true : float32[6, 1200]
          %y = softmax %n axes=[1] : float32[6, 1200])"),
          check("group norm", R"(
          %image = reshape %x : float32[2, 75, 6, 8]
          %y = norm %image axes=[1, 3] epsilon=1e-5 centered=true : float32[2, 75, 6, 8])"),
          check("pooling", R"(
          %image = reshape %x : float32[2, 15, 15, 16]
          %y = pool %image before=[1, 1] strides=[2, 2] dilations=[1, 1] taps=[3, 3] by=max : float32[2, 8, 8, 16])"),
          check("scan", "%y = scan %x by=sum : float32[6, 1200]"), check("sort", R"(
          %keys = reshape %x : float32[6, 1200, 1]
          %y = sort %keys descending=true : int64[6, 1200])"),
          check("scatter", R"(
          %updates = input name="updates" : float32[3, 1200]
          %rows = constant value=[4, 1, 4] : int64[3]
          %order = constant value=[1, 0, 2] : int64[3]
          %y = scatter %x, %updates, %rows, %order replaces=false by=sum : float32[6, 1200])"),
          check("NMS", R"(
          %corners = input name="corners" : float32[1, 600, 2]
          %far = exp %corners : float32[1, 600, 2]
          %boxes = concat %corners, %far axis=2 : float32[1, 600, 4]
          %count = constant value=[590] : int64[1]
          %limit = constant value=[0.7] : float32[]
          %y = nms %boxes, %count, %limit : bool[1, 600])"),
          check("recurrent layer", R"(
          %gates = input name="gates" : float16[1, 3, 5, 96]
          %r = constant value=... : float16[1, 96, 24]
          %p = constant value=... : float16[1, 72]
          %first = input name="first" : float16[2, 1, 5, 24]
          %lengths = constant value=[3, 3, 1, 2, 3] : int64[5]
          %y = recurrent %gates, %r, %p, %first, %lengths gates=4 reverses=false is_variant=false clip=0 activations=[0, 1, 1] alphas=[0, 0, 0] betas=[0, 0, 0] quantises_state=false : float16[5, 1, 5, 24])"),
          check("linear attention", R"(
          %q = input name="q" : float32[1, 3, 2, 32]
          %decay = input name="decay" : float32[1, 3, 2, 1]
          %beta = input name="beta" : float32[1, 3, 2]
          %state = input name="state" : float32[1, 2, 32, 32]
          %y = linear_attention %q, %q, %q, %decay, %beta, %state corrects=true : float32[70, 32])"),
          check("linear attention, in chunks", R"(
          %q = input name="q" : float32[1, 300, 1, 16]
          %k = softmax %q axes=[3] : float32[1, 300, 1, 16]
          %noise = input name="noise" : float32[1, 300, 1, 1]
          %decay = sigmoid %noise : float32[1, 300, 1, 1]
          %beta = reshape %decay : float32[1, 300, 1]
          %state = input name="state" : float32[1, 1, 16, 16]
          %y = linear_attention %q, %k, %q, %decay, %beta, %state corrects=true : float32[316, 16])"),
          check("long concat", fmt::format("%y = concat {} axis=0 : float32[240, 1200]",
                                           join(std::vector<std::string>(40, "%x")))),
          // Each row's words ask for the likeliest token; see ir/sampling.h.
          check("sampling", R"(
          %logits = reshape %x : float32[1, 7200]
          %words = constant value=[0, 2147483647, 1065353216, 2139095040, 0, 1065353216, -1, 0, 0, 0] : int32[10]
          %earlier = constant value=[1] : int32[1]
          %y = sample %logits, %words, %earlier : int32[1])")};
}

}  // namespace

std::vector<KernelCheck> kernel_checks() {
  return joined(joined(matmul_checks(), convolution_checks()),
                joined(attention_checks(), other_checks()));
}

}  // namespace kiln
