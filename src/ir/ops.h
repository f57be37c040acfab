#pragma once

#include <optional>
#include <variant>

#include "ir/scalar_op.h"
#include "ir/score_mod.h"
#include "ir/type.h"

/// The operators. What a result's type already says, such as a reshape's target, is no attribute.
/// `fields` shows each attribute to a visitor, which is how they are printed, parsed and hashed.
/// The text leaves out an optional attribute that has no value.
namespace kiln::op {

struct Input {
  static constexpr std::string_view kName = "input";
  std::string name;
  void fields(auto& visit) { visit("name", name); }
  bool operator==(const Input&) const = default;
};

struct Constant {
  static constexpr std::string_view kName = "constant";
  Tensor value;
  void fields(auto& visit) { visit("value", value); }
  bool operator==(const Constant&) const = default;
};

/// A small integer tensor whose elements depend on input sizes alone.
struct Sizes {
  static constexpr std::string_view kName = "sizes";
  std::vector<Dim> values;
  void fields(auto& visit) { visit("values", values); }
  bool operator==(const Sizes&) const = default;
};

/// Each element is its own coordinate along `axis`.
struct Iota {
  static constexpr std::string_view kName = "iota";
  int axis = 0;
  void fields(auto& visit) { visit("axis", axis); }
  bool operator==(const Iota&) const = default;
};

/// Operands have the result's shape. In text it goes by the function's name.
struct Elementwise {
  static constexpr std::string_view kName = "elementwise";
  ScalarOp function = ScalarOp::Cast;
  bool operator==(const Elementwise&) const = default;
};

/// Leaves a 1 on each of `axes`, which are sorted.
struct Reduce {
  static constexpr std::string_view kName = "reduce";
  Reducer reducer = Reducer::Sum;
  Axes axes;
  void fields(auto& visit) {
    visit("by", reducer);
    visit("axes", axes);
  }
  bool operator==(const Reduce&) const = default;
};

struct Reshape {
  static constexpr std::string_view kName = "reshape";
  bool operator==(const Reshape&) const = default;
};

/// Axis i of the result is axis order[i] of the operand.
struct Transpose {
  static constexpr std::string_view kName = "transpose";
  Axes order;
  void fields(auto& visit) { visit("order", order); }
  bool operator==(const Transpose&) const = default;
};

/// The operand's bytes, seen with the result's layout: the operand has the result's axes in that
/// order. Only targets make it, and only as the weights of a matmul or a convolution.
struct LaidOut {
  static constexpr std::string_view kName = "laid_out";
  bool operator==(const LaidOut&) const = default;
};

/// Stretches axes of size 1, and keeps the rank.
struct Broadcast {
  static constexpr std::string_view kName = "broadcast";
  bool operator==(const Broadcast&) const = default;
};

/// Coordinate i of the result is start + i * step of the operand, on every axis.
struct Slice {
  static constexpr std::string_view kName = "slice";
  /// Slices of slices are one expression only up to this step, so that no offset overflows.
  static constexpr double kLongestJointStep = 1 << 16;
  std::vector<Dim> starts, steps;
  double longest_step() const {
    double longest = 1;
    for (const Dim& step : steps)
      longest = std::max(
          {longest, static_cast<double>(step.offset()), -static_cast<double>(step.offset())});
    return longest;
  }
  void fields(auto& visit) {
    visit("starts", starts);
    visit("steps", steps);
  }
  bool operator==(const Slice&) const = default;
};

struct Concat {
  static constexpr std::string_view kName = "concat";
  /// A generated kernel tests each part for each element, so more parts than this are copied.
  static constexpr size_t kMostFusedParts = 32;
  int axis = 0;
  void fields(auto& visit) { visit("axis", axis); }
  bool operator==(const Concat&) const = default;
};

/// (part, optional earlier Fill) is a Concat's result on its way: `part` lies from `start` on along
/// the last axis, and the rest is as in the earlier one, whose memory it takes. What no Fill has
/// written is unspecified. Only targets make it, and the pass remove_padding.
struct Fill {
  static constexpr std::string_view kName = "fill";
  Dim start;
  void fields(auto& visit) { visit("start", start); }
  bool operator==(const Fill&) const = default;
};

/// (table, indices...). The table's coordinate on axis i is the result's on axis sources[i], or,
/// where that is kIndexed, the element of the next index operand. Those have the result's shape.
/// An index out of range is an error. A negative one counts from the end, unless there is a rule.
struct Gather {
  static constexpr std::string_view kName = "gather";
  static constexpr int kIndexed = -1;
  Axes sources;
  std::string rule;          ///< What a bad index has broken, for the message.
  bool is_in_range = false;  ///< Whether no index can be bad or negative, so that none is checked.
  void fields(auto& visit) {
    visit("sources", sources);
    visit("rule", rule);
    visit("is_in_range", is_in_range);
  }
  bool operator==(const Gather&) const = default;
};

/// The running sum or product along each row of a matrix.
struct Scan {
  static constexpr std::string_view kName = "scan";
  Reducer reducer = Reducer::Sum;
  void fields(auto& visit) { visit("by", reducer); }
  bool operator==(const Scan&) const = default;
};

/// For int64 offsets [B + 1] that rise from 0, the int64 b with offsets[b] <= i < offsets[b + 1],
/// for each i below offsets[B].
///
/// The result's length is a Dim::device_size(), and this gives it its value. Any tensor with that
/// size has it as its first axis, and has room for its bound.
struct SegmentIds {
  static constexpr std::string_view kName = "segment_ids";
  bool operator==(const SegmentIds&) const = default;
};

/// For such offsets, the tiles of at most `rows` rows that cover each segment, as int32 [1 + most,
/// 4]. Row 0 starts with their number. Each further row has a tile's segment, its first row within
/// that, and the segment's offset and length. Only targets make it.
struct TileList {
  static constexpr std::string_view kName = "tile_list";
  static constexpr int kColumns = 4;
  int rows = 1;
  void fields(auto& visit) { visit("rows", rows); }
  bool operator==(const TileList&) const = default;
};

/// For keys [rows, N, W], the positions [rows, N] of each row's keys in their order. A key is W
/// numbers, of which the first counts most. NaN is the greatest, and equals keep their order.
struct Sort {
  static constexpr std::string_view kName = "sort";
  bool descending = false;
  void fields(auto& visit) { visit("descending", descending); }
  bool operator==(const Sort&) const = default;
};

/// (data [P, W], updates [U, W], positions [U], their Sort [U]). Each update in turn meets the row
/// at its position, which is in range.
struct Scatter {
  static constexpr std::string_view kName = "scatter";
  bool replaces = true;
  Reducer reducer = Reducer::Sum;  ///< Unless it replaces.
  void fields(auto& visit) {
    visit("replaces", replaces);
    visit("by", reducer);
  }
  bool operator==(const Scatter&) const = default;
};

/// The in-place update of a KV cache, or of generation's sampled tokens.
///
/// (buffer [slots, width], part [T, width], int64 slots [T]) does buffer[slots[t]] = part[t]. The
/// slots must be in range, and rows that share one must be equal. Only those rows are written: the
/// buffer must be an input, and the result an output that the caller gives the same memory.
struct Update {
  static constexpr std::string_view kName = "update";
  bool operator==(const Update&) const = default;
};

/// Chooses a token from each row of logits, as ir/sampling.h describes.
///
/// (logits [R, V], int32 words [N], int32 earlier tokens [M]) gives int32 [R]. The words begin with
/// a SampledRow for each row, and hold the LogitEdits that those point to.
struct Sample {
  static constexpr std::string_view kName = "sample";
  bool operator==(const Sample&) const = default;
};

/// Non-maximum suppression.
///
/// (boxes [G, N, 4] as two least and two greatest coordinates, counts [G], threshold []). Whether
/// each box is kept: it is among the first `count` of its group, and no earlier box that is kept
/// shares more than `threshold` of their union.
struct Nms {
  static constexpr std::string_view kName = "nms";
  bool operator==(const Nms&) const = default;
};

/// ONNX's RoiAlign, with the channels last. ir/roi_align.h says where its samples lie.
///
/// (images [N, H, W, C], boxes [R, 4] in pixels and in the widened type, each box's image [R])
/// gives [R, bins down, bins across, C]. A box whose image does not exist gives zeros.
struct RoiAlign {
  static constexpr std::string_view kName = "roi_align";
  int ratio = 0;  ///< The samples along each side of a bin. Zero takes about one for each pixel.
  bool is_centred = true, averages = true;
  void fields(auto& visit) {
    visit("ratio", ratio);
    visit("centred", is_centred);
    visit("averages", averages);
  }
  bool operator==(const RoiAlign&) const = default;
};

/// The discrete Fourier transform along axis 1 of [outer, length, inner, 1 or 2], in float32 or
/// float64. The last axis holds a real or a complex number, and the result's a complex one.
struct Fft {
  static constexpr std::string_view kName = "fft";
  static constexpr int64_t kLongest = 1 << 29;
  bool is_inverse = false;  ///< It then divides by the length.
  void fields(auto& visit) { visit("inverse", is_inverse); }
  bool operator==(const Fft&) const = default;
};

/// ONNX's RNN, GRU and LSTM, which have G = 1, 3 and 4 gates, and S = 1, 1 and 2 states.
///
/// (gates' inputs with their biases [D, T, B, G H], weights [D, G H, H], extras [D, 3 H], first
/// states [S, D, B, H], lengths [B]) gives [T + S, D, B, H]: each step's output, and then the last
/// states. The extras are an LSTM's peepholes, or begin with the recurrent bias of a GRU's last
/// gate.
struct Recurrent {
  static constexpr std::string_view kName = "recurrent";
  enum Activation : uint8_t {
    Sigmoid,
    Tanh,
    Relu,
    Affine,
    LeakyRelu,
    ThresholdedRelu,
    ScaledTanh,
    HardSigmoid,
    Elu,
    Softsign,
    Softplus
  };

  int gates = 1;
  bool reverses = false;  ///< Whether the last direction runs backwards.
  /// ONNX's linear_before_reset for a GRU, and its input_forget for an LSTM.
  bool is_variant = false;
  double clip = 0;                    ///< Zero for none.
  std::vector<int> activations;       ///< As many for each direction.
  std::vector<double> alphas, betas;  ///< For each activation.
  /// Whether an LSTM's weights meet its output as DynamicQuantizeLinear rounds it, at each step
  /// over the whole batch. A sequence counts as zeros there, once a step has passed beyond its end.
  bool quantises_state = false;

  int states() const { return gates == 4 ? 2 : 1; }
  void fields(auto& visit) {
    visit("gates", gates);
    visit("reverses", reverses);
    visit("is_variant", is_variant);
    visit("clip", clip);
    visit("activations", activations);
    visit("alphas", alphas);
    visit("betas", betas);
    visit("quantises_state", quantises_state);
  }
  bool operator==(const Recurrent&) const = default;
};

/// Linear attention, whose state S is a matrix [K, V] for each head. Each token in turn does
///
///     S = decay S;  S += k (beta (v - k^T S))^T;  output = q^T S
///
/// which is the gated delta rule. Without `corrects`, it leaves out k^T S.
///
/// (q [B, T, Hq, K], k [B, T, Hk, K], v [B, T, H, V], decay [B, T, H, 1 or K], beta [B, T, H],
/// first state [B, H, K, V]) gives rows of V: the last state, and then the outputs [B, T, Ho],
/// with Ho = max(Hq, H). Where one count of heads is a multiple of another, neighbours share. All
/// are float32 or wider, and only B and T are open. ir/linear_attention.h has a packed form.
struct LinearAttention {
  static constexpr std::string_view kName = "linear_attention";
  enum Operand : uint8_t { Queries, Keys, Values, Decay, Beta, State };
  bool corrects = true;
  void fields(auto& visit) { visit("corrects", corrects); }
  bool operator==(const LinearAttention&) const = default;
};

/// (a [..., M, K], b [..., K, N] or [K, N], optional bias [N]). Products of 16-bit floats may have
/// a float32 result.
///
/// For the cpu target, a float32 `a` may meet a 16-bit `b`. Against bfloat16 it may be rounded to
/// that type. The same goes for a convolution.
struct MatMul {
  static constexpr std::string_view kName = "matmul";
  /// If given, the model lets a target quantise `a` to integers of this many bits, in blocks.
  std::optional<int> input_bits = {};
  void fields(auto& visit) { visit("input_bits", input_bits); }
  bool operator==(const MatMul&) const = default;
};

/// The matmul of a mixture of experts, in which each row meets the weights of the groups it names.
///
/// (rows [M, 1 or S, K], weights [G, N, K], int64 groups [M, S], which are in range) gives
/// [M, S, N]. G, N and K are constants.
struct GroupedMatMul {
  static constexpr std::string_view kName = "grouped_matmul";
  /// If given, the weights are uint32 [G, blocks, rows of a block, N]: for each group, the words of
  /// an Unpack that is not `by_columns`. K is a whole number of blocks.
  std::optional<int> bits = {};
  std::optional<int> zero_point = {};  ///< As for an Unpack.

  /// The rows at the start of a block: its own zero point, if it has one, and its scale.
  int head() const { return zero_point ? 1 : 2; }
  void fields(auto& visit) {
    visit("bits", bits);
    visit("zero_point", zero_point);
  }
  bool operator==(const GroupedMatMul&) const = default;
};

/// A matmul of quantised values: int8 or uint8 by int8, or e4m3fn by e4m3fn. Only targets make it.
///
/// (a, b, optional int32 bias [N]) gives int32. (a, b, float32 bias [N], float32 scale [N]) gives
/// a b * scale + bias, as a float. ProductOperands names these.
struct QuantisedMatMul {
  static constexpr std::string_view kName = "quantised_matmul";
  bool operator==(const QuantisedMatMul&) const = default;
};

/// Dequantises weights [K, N] that are packed in uint32 words, as (value - zero point) * scale. The
/// values are unsigned, and fill each word from its low bits up. A block of a column shares a zero
/// point and a scale. Only targets make it, as the weights of a matmul.
struct Unpack {
  static constexpr std::string_view kName = "unpack";
  int bits = 4, block = 32;
  /// If so, the words are [N, words]. A column has the values of whole blocks, and then for each a
  /// float32 scale with the zero point in its lowest byte. In 4 bits, a word's even values come
  /// first.
  ///
  /// If not, they are [blocks, 2 + words, N]: a float32 zero point, a float32 scale, and the
  /// values.
  bool by_columns = false;
  /// Only without `by_columns`: the zero point of all blocks, which then hold none of their own.
  std::optional<int> zero_point = {};
  void fields(auto& visit) {
    visit("bits", bits);
    visit("block", block);
    visit("by_columns", by_columns);
    visit("zero_point", zero_point);
  }
  bool operator==(const Unpack&) const = default;
};

/// How windows lie on each middle axis of an image [N, sizes..., C]. Tap t of position p reads
/// p * stride + t * dilation - before, and counts for nothing outside the image.
struct Sliding {
  Shape before;
  Axes strides, dilations;
  void fields(auto& visit) {
    visit("before", before);
    visit("strides", strides);
    visit("dilations", dilations);
  }
  bool operator==(const Sliding&) const = default;
};

/// (image, weights [taps..., C / groups, M], optional bias [M]) gives [N, positions..., M]. As
/// for a matmul, the result of 16-bit floats may be float32.
struct Conv {
  static constexpr std::string_view kName = "conv";
  Sliding sliding;
  int groups = 1;
  /// Whether weights of -0 are padding, and count for nothing even against an infinite pixel.
  bool pads_weights = false;
  void fields(auto& visit) {
    sliding.fields(visit);
    visit("groups", groups);
    visit("pads_weights", pads_weights);
  }
  bool operator==(const Conv&) const = default;
};

/// A convolution with the operands of a QuantisedMatMul. After a bias, it may have one more: the
/// padding, a float32 scalar that lies beyond the image in place of zero. Only targets make it.
struct QuantisedConv {
  static constexpr std::string_view kName = "quantised_conv";
  Conv conv;
  void fields(auto& visit) { conv.fields(visit); }
  bool operator==(const QuantisedConv&) const = default;
};

/// A 3 x 3 convolution with the operands of a Conv, that is computed by Winograd's F(2 x 2, 3 x 3):
/// the 9 taps of a filter become 16 planes. Only targets make it.
struct WinogradConv {
  static constexpr std::string_view kName = "winograd_conv";
  static constexpr int kPlanes = 16, kTaps = 9;
  Conv conv;
  void fields(auto& visit) { conv.fields(visit); }
  bool operator==(const WinogradConv&) const = default;
};

/// The sum or the greatest of each window of an image, as [N, positions..., C], perhaps widened.
struct Pool {
  static constexpr std::string_view kName = "pool";
  Sliding sliding;
  Shape taps;
  Reducer reducer = Reducer::Max;
  void fields(auto& visit) {
    sliding.fields(visit);
    visit("taps", taps);
    visit("by", reducer);
  }
  bool operator==(const Pool&) const = default;
};

struct Softmax {
  static constexpr std::string_view kName = "softmax";
  Axes axes;
  void fields(auto& visit) { visit("axes", axes); }
  bool operator==(const Softmax&) const = default;
};

/// x / sqrt(mean(x^2) + epsilon) over `axes`, after taking out the mean if `centered`.
struct Norm {
  static constexpr std::string_view kName = "norm";
  Axes axes;
  double epsilon = 0;
  bool centered = true;
  void fields(auto& visit) {
    visit("axes", axes);
    visit("epsilon", epsilon);
    visit("centered", centered);
  }
  bool operator==(const Norm&) const = default;
};

/// For pixels [N, P, G, C / G], the float32 mean and inverse deviation [2, N, C] of each channel's
/// group in each image. Only targets make it.
struct Statistics {
  static constexpr std::string_view kName = "statistics";
  double epsilon = 0;
  void fields(auto& visit) { visit("epsilon", epsilon); }
  bool operator==(const Statistics&) const = default;
};

/// softmax(score_mod(cap(scale * q k^T))) v, as [B, S, H, Dv], for (q [B, H, S, D], k [B, G, T, D],
/// v [B, G, T, Dv], the score_mod's terms [B, H, S, T] in widened precision). G divides H. A target
/// may add the BlockMask of the terms as a last operand, which changes nothing.
///
/// Packed attention has the tokens of B sequences one after another. It gives [N, H, Dv] for (q [N,
/// H, D], k [N, G, D], v [N, G, Dv], at least one term [B, H, S, S], int64 offsets [B + 1]). The
/// offsets say where each sequence starts, as FlashAttention's cu_seqlens do. A sequence has from 1
/// to S tokens, attends to itself alone, and takes its terms from their top left corner. A target
/// may add the TileList of the offsets, before any BlockMask.
struct Attention {
  static constexpr std::string_view kName = "attention";
  /// A logit below this is taken to hold a mask.
  static constexpr double kMasked = -1024;

  double scale = 1;
  bool zero_hidden_rows = false;  ///< Whether a row of -inf logits gives zeros rather than NaN.
  double softcap = 0;             ///< If not zero, cap(x) is softcap * tanh(x / softcap).
  ScoreMod score_mod;
  bool zero_nan_rows = false;  ///< Whether every other row whose weights are NaN does too.
  /// Whether logits that hold a mask are rounded to the type of q. In a 16-bit model that erases
  /// the scores of a row whose keys are all masked. Other logits stay wide.
  bool rounds_masks = false;
  /// How far apart two scaled scores can be, in the type in which the model computes them.
  double score_range = 0;

  void fields(auto& visit) {
    visit("scale", scale);
    visit("softcap", softcap);
    visit("score_mod", score_mod);
    visit("zero_hidden_rows", zero_hidden_rows);
    visit("zero_nan_rows", zero_nan_rows);
    visit("rounds_masks", rounds_masks);
    visit("score_range", score_range);
  }
  bool operator==(const Attention&) const = default;
};

/// Attention for packed tokens, each with one query, whose keys and values lie in pages. It gives
/// [T, 1, H, Dv].
///
/// The operands are q [T, H, 1, D], k [P, G, L, D], v [P, G, L, Dv], the score_mod's terms
/// [T, H, 1, W], and then the int32 Tables. Token t attends to its keys before end[t]. Key j is
/// entry j % L of the page pages[run_of[t], j / L], and L is a multiple of kPageUnit unless each
/// run has one page. The terms hide the keys before first[t], which is below end[t], so those may
/// be skipped.
///
/// A run is up to `longest_run` neighbouring tokens of one sequence, which a kernel takes together
/// so that it reads their keys once. `runs` holds the first token of each and their number, which
/// may be zero. Along a run, `end` does not fall. Entries beyond a run's last end are never read.
struct PagedAttention {
  static constexpr std::string_view kName = "paged_attention";
  static constexpr int kPageUnit = 64;
  /// The last operands: run_of [T], first [T], end [T], runs [U, 2] and pages [U, N].
  enum Table : uint8_t { kRunOf, kFirst, kEnd, kRuns, kPages, kTableCount };

  Attention attention;
  int longest_run = 1;
  void fields(auto& visit) {
    attention.fields(visit);
    visit("longest_run", longest_run);
  }
  bool operator==(const PagedAttention&) const = default;
};

/// Summarises the terms [B, H, S, T] of a score_mod as a byte for each block of 64 by 64 scores, by
/// the rule of passes/hidden_keys.h. Those of a packed attention are followed by its offsets, and
/// only the blocks within each sequence are then specified. Only targets make it.
struct BlockMask {
  static constexpr std::string_view kName = "block_mask";
  static constexpr int kBlock = 64;
  /// A gap beyond this hides its key while the scores are small. The usual mask of -10000 is beyond
  /// it.
  static constexpr double kSmallestHidingGap = 8192;
  static constexpr int kVisible = 1;  ///< Some key in the block is within `certain_gap`.
  static constexpr int kBiased = 2;   ///< Some term is not zero.
  /// Some key is within kSmallestHidingGap. It counts only if `certain_gap` is finite.
  static constexpr int kProminent = 4;

  ScoreMod score_mod;
  double certain_gap = 0;  ///< Infinite where nothing but -inf hides a key.
  void fields(auto& visit) {
    visit("score_mod", score_mod);
    visit("certain_gap", certain_gap);
  }
  bool operator==(const BlockMask&) const = default;
};

}  // namespace kiln::op

namespace kiln {

using Op = std::variant<op::Input, op::Constant, op::Sizes, op::Iota, op::Elementwise, op::Reduce,
                        op::Reshape, op::Transpose, op::LaidOut, op::Broadcast, op::Slice,
                        op::Concat, op::Fill, op::Gather, op::Scan, op::SegmentIds, op::TileList,
                        op::Sort, op::Scatter, op::Nms, op::Recurrent, op::LinearAttention,
                        op::MatMul, op::GroupedMatMul, op::QuantisedMatMul, op::Conv,
                        op::QuantisedConv, op::WinogradConv, op::Pool, op::Softmax, op::Norm,
                        op::Statistics, op::Attention, op::BlockMask, op::Update, op::Unpack,
                        op::PagedAttention, op::Sample, op::RoiAlign, op::Fft>;

/// Calls `visit(name, attribute)` for each attribute of `op`.
template <class Visitor>
void for_each_field(Op& op, Visitor visit) {
  std::visit(
      [&](auto& alternative) {
        if constexpr (requires { alternative.fields(visit); }) alternative.fields(visit);
      },
      op);
}

}  // namespace kiln
