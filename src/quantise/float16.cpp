// Products and large tables become float16, and simple operators follow their operands. All else
// stays float32, which covers positions and indices, as nothing narrow leads to them.

#include "quantise/float16.h"

#include <cmath>

#include "passes/precision.h"
#include "support/algorithm.h"
#include "support/text.h"

namespace kiln::quantise {
namespace {

/// A quarter of the range, as other data may reach further than the samples do.
constexpr double kSafePeak = 65504.0 / 4;
constexpr int64_t kLargeTable = 1 << 16;

bool is_among(const onnx::Node& node, std::string_view op_types) {
  return contains(split(op_types, ' '), node.op_type);
}

constexpr std::string_view
    kProducts = "MatMul Gemm Conv ConvTranspose FusedMatMul Attention MultiHeadAttention",
    kFollowers =
        "Add Sub Mul Div Neg Abs Min Max Sum Where Clip Relu LeakyRelu PRelu Elu Erf Gelu BiasGelu "
        "FastGelu QuickGelu HardSigmoid HardSwish Identity Reshape Transpose Flatten Squeeze "
        "Unsqueeze Concat Split Slice Gather Expand Tile Pad Resize DepthToSpace SpaceToDepth "
        "MaxPool AveragePool GlobalAveragePool Shape IsNaN",
    // They follow too. Their sums are within one operator, and their results are small.
    kBounding =
        "Softmax Tanh Sigmoid LayerNormalization RMSNormalization SkipLayerNormalization "
        "InstanceNormalization GroupNormalization BatchNormalization",
    kGrowing = "Pow Exp CumSum Reciprocal";

/// What a float32 value asks of those that read it.
enum class Need : uint8_t {
  Nothing,
  Range,    ///< It may be beyond float16, and so may what is made of it.
  Inverse,  ///< The same, but a product with it is a normalised value.
};

class Halving {
 public:
  Halving(const onnx::Model& model, const std::map<std::string, double>& peaks)
      : model_(model), peaks_(peaks), types_(types_of(model)), editor_(model) {}

  Halved run() {
    Halved result;
    for (const onnx::Node& node : model_.nodes) {
      can_narrow(node) ? add_narrow(node) : add_wide(node);
      for (const std::string& name : node.outputs) {
        if (overflows(name)) result.overflowing.emplace_back(name, peaks_.at(name));
      }
    }
    result.model = editor_.finish();
    return result;
  }

 private:
  bool is_float32(const std::string& name) const {
    return types_.contains(name) && types_.at(name).dtype == DType::F32;
  }
  bool overflows(const std::string& name) const {
    return peaks_.contains(name) && peaks_.at(name) > kSafePeak;
  }

  Need need_of(const std::string& name) {
    if (!needs_.contains(name)) {
      const auto constant = model_.initializers.find(name);
      const bool is_unfit =
          constant != model_.initializers.end() && !survives_as(DType::F16, constant->second);
      needs_[name] = is_unfit ? Need::Range : Need::Nothing;
    }
    return needs_[name];
  }

  /// Those that have the type of its result. Resize takes its scales as float32.
  std::vector<std::string> data_of(const onnx::Node& node) const {
    std::vector<std::string> names =
        sublist(node.inputs, 0, node.op_type == "Resize" ? 1 : node.inputs.size());
    std::erase_if(names, [&](const std::string& name) { return !is_float32(name); });
    return names;
  }

  bool can_narrow(const onnx::Node& node) {
    const std::vector<std::string> data = data_of(node);
    const auto any_data = [&](const auto& test) { return std::ranges::any_of(data, test); };
    const auto is_unknown = [&](const std::string& name) {
      return !name.empty() && !types_.contains(name);
    };
    const auto is_large = [&](const std::string& name) {
      return overflows(name) ||
             (model_.initializers.contains(name) && need_of(name) == Need::Range);
    };
    if (data.empty() || std::ranges::any_of(node.inputs, is_unknown) || any_data(is_large) ||
        std::ranges::any_of(node.outputs, is_large) ||
        (!node.domain.empty() && node.domain != "com.microsoft"))
      return false;
    // An outer product gains nothing, and is how rotary embeddings get their angles.
    if (is_among(node, kProducts))
      return node.op_type != "MatMul" || types_.at(data[0]).shape.back() != 1;
    if (node.op_type == "Gather" && model_.initializers.contains(data[0]))
      return model_.initializers.at(data[0]).count() >= kLargeTable;
    // A norm's further results are statistics, in float32 whatever it is given.
    const bool follows = (is_among(node, kFollowers) && !is_square(node)) ||
                         (is_among(node, kBounding) && node.outputs.size() == 1);
    return follows &&
           any_data([&](const std::string& name) { return made_narrow_.contains(name); }) &&
           !any_data([&](const std::string& name) { return need_of(name) != Need::Nothing; });
  }

  static bool is_square(const onnx::Node& node) {
    return node.op_type == "Mul" && node.inputs[0] == node.inputs[1];
  }

  Need need_after(const onnx::Node& node) {
    const auto needs =
        mapped(data_of(node), [&](const std::string& name) { return need_of(name); });
    const bool divides = node.op_type == "Div" && needs.size() == 2 && needs[1] != Need::Nothing &&
                         !model_.initializers.contains(node.inputs[1]);
    if (node.op_type == "Reciprocal" || (divides && model_.initializers.contains(node.inputs[0])))
      return Need::Inverse;
    if (divides || is_among(node, kBounding) ||
        (node.op_type == "Mul" && contains(needs, Need::Inverse)))
      return Need::Nothing;
    if (node.op_type.starts_with("Reduce") || is_among(node, kGrowing) || is_square(node))
      return Need::Range;
    return needs.empty() || is_among(node, kProducts) ? Need::Nothing : std::ranges::max(needs);
  }

  void add_wide(const onnx::Node& node) {
    const Need need = need_after(node);
    for (const std::string& name : node.outputs) needs_[name] = need;
    editor_.graph.nodes.push_back(node);
  }

  /// Each result is also cast back under its own name. What nothing reads is dropped later.
  void add_narrow(onnx::Node node) {
    const std::vector<std::string> data = data_of(node), results = node.outputs;
    for (std::string& name : node.inputs) {
      if (contains(data, name)) name = narrow_name(name);
    }
    for (std::string& name : node.outputs) {
      if (name.empty() || (types_.contains(name) && !is_float32(name))) continue;
      made_narrow_.insert(name);
      const std::string& narrow = narrow_names_[name] = editor_.fresh_name(name + "_half");
      name = narrow;
    }
    editor_.graph.nodes.push_back(node);
    for (const std::string& name : results) {
      if (!made_narrow_.contains(name)) continue;
      editor_.add("Cast", {narrow_names_[name]}, name, {{"to", int64_t{onnx_code(DType::F32)}}});
      editor_.graph.nodes.back().outputs = {name};
    }
  }

  const std::string& narrow_name(const std::string& name) {
    std::string& narrow = narrow_names_[name];
    if (!narrow.empty()) return narrow;
    const auto constant = model_.initializers.find(name);
    if (constant == model_.initializers.end())
      return narrow = editor_.add("Cast", {name}, name + "_half",
                                  {{"to", int64_t{onnx_code(DType::F16)}}});
    const Tensor& wide = constant->second;
    return narrow = editor_.constant(name + "_half",
                                     Tensor::of(DType::F16, wide.shape(), wide.values<double>()));
  }

  const onnx::Model& model_;
  const std::map<std::string, double>& peaks_;
  std::map<std::string, Type> types_;
  Editor editor_;
  std::map<std::string, std::string> narrow_names_;
  std::map<std::string, Need> needs_;
  std::set<std::string> made_narrow_;
};

}  // namespace

Halved to_float16(const onnx::Model& model, const std::map<std::string, double>& peaks) {
  return Halving(model, peaks).run();
}

}  // namespace kiln::quantise
