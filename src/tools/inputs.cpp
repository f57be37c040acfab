#include "tools/inputs.h"

#include <random>

#include "api/signature.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/log.h"
#include "support/text.h"

namespace graphkiln {
namespace {

struct OpenAxis {
  bool is_leading;
  std::optional<int64_t> requested;
};

std::optional<Extents> requested_shape(const InputRequest& request, const std::string& name) {
  if (const auto given = request.given.find(name); given != request.given.end())
    return given->second.shape();
  if (const auto shape = request.shapes.find(name); shape != request.shapes.end())
    return shape->second;
  return std::nullopt;
}

/// In the order of their symbols.
std::vector<OpenAxis> open_axes(const Signature& signature, const InputRequest& request) {
  std::vector<OpenAxis> axes;
  for (const onnx::Input& input : signature.inputs) {
    const auto shape = requested_shape(request, input.name);
    if (shape) require_shape(input, *shape);
    for (size_t i = 0; input.shape && i < input.shape->size(); ++i) {
      const onnx::Axis& axis = (*input.shape)[i];
      if (axis.size) continue;
      const auto labelled = request.labels.find(axis.label);
      OpenAxis& open = axes.emplace_back(OpenAxis{i == 0, i == 0 ? request.batch : std::nullopt});
      if (labelled != request.labels.end()) open.requested = labelled->second;
      if (shape) open.requested = (*shape)[i];
    }
  }
  return axes;
}

/// Tries a few sizes for the axes that nothing determines. If none will do, running says why.
Extents choose_sizes(const std::vector<OpenAxis>& axes, Symbols symbols) {
  const Axes all = sequence(0, static_cast<int>(axes.size()));
  for (const int symbol : all) {
    if (axes[symbol].requested)
      symbols.assume({Check::Equal, Dim::size(symbol), *axes[symbol].requested, ""});
  }
  const auto with_free_sizes = [&](int64_t leading, int64_t other) {
    const Extents free = mapped(axes, [&](const OpenAxis& axis) {
      return axis.requested.value_or(axis.is_leading ? leading : other);
    });
    return mapped(all, [&](int symbol) {
      return axes[symbol].requested.value_or(symbols.resolve(Dim::size(symbol)).evaluate(free));
    });
  };
  for (const int64_t size : {16, 32, 64, 224, 256, 12, 8, 4, 3, 2, 1}) {
    for (const int64_t leading : {int64_t{1}, size}) {
      Extents sizes = with_free_sizes(leading, size);
      if (std::ranges::all_of(sizes, [](int64_t x) { return x >= 0; }) &&
          !symbols.first_broken(sizes))
        return sizes;
    }
  }
  return mapped(with_free_sizes(1, 16), [](int64_t size) { return std::max<int64_t>(size, 0); });
}

/// For each input whose elements are used as indices, the shortest axis that they index.
std::map<std::string, int64_t> index_limits(const Graph& graph, SizeValues sizes) {
  std::map<std::string, int64_t> limits;
  for (const Value node : graph.nodes()) {
    const auto* gather = node->as<op::Gather>();
    for (int axis = 0, next = 1; gather && axis < std::ssize(gather->sources); ++axis) {
      if (gather->sources[axis] != op::Gather::kIndexed) continue;
      Value index = node->inputs[next++];
      while (index->is_view() || index->applies(ScalarOp::Cast)) index = index->inputs[0];
      if (!index->is<op::Input>()) continue;
      const int64_t extent = node->inputs[0]->dim(axis).evaluate(sizes);
      int64_t& limit = limits.try_emplace(index->as<op::Input>()->name, extent).first->second;
      limit = std::min(limit, extent);
    }
  }
  return limits;
}

Tensor generate(DType dtype, const Extents& shape, const std::function<double(int64_t)>& element) {
  constexpr int64_t kPiece = 1 << 16;
  Tensor tensor(dtype, shape);
  std::vector<double> piece;
  for (int64_t first = 0; first < tensor.count(); first += kPiece) {
    piece.resize(std::min(kPiece, tensor.count() - first));
    for (int64_t i = 0; i < std::ssize(piece); ++i) piece[i] = element(first + i);
    tensor.write<double>(first, piece);
  }
  return tensor;
}

Tensor random_tensor(DType dtype, const Extents& shape, std::optional<int64_t> index_limit,
                     std::mt19937_64& random) {
  if (is_float(dtype) && !index_limit)
    return generate(dtype, shape,
                    [&](int64_t) { return static_cast<double>(random() >> 11) * 0x1p-52 - 1; });
  const int64_t row = shape.empty() ? 1 : shape.back();
  const uint64_t limit = std::clamp<int64_t>(index_limit.value_or(2), 1,
                                             int64_t{1} << (std::min(8 * size_of(dtype), 32) - 1));
  // A mask keeps the first of each row, so that no query is left without a key.
  return generate(dtype, shape, [&](int64_t i) {
    return !index_limit && i % row == 0 ? 1 : static_cast<double>(random() % limit);
  });
}

NamedTensors complete(const Signature& signature, const Graph* graph, const InputRequest& request) {
  for (const auto& [name, shape] : request.shapes) input_named(signature.inputs, name);
  for (const auto& [name, value] : request.fills) input_named(signature.inputs, name);
  for (const auto& [label, size] : request.labels) require_label(signature.inputs, label);
  const Extents sizes =
      choose_sizes(open_axes(signature, request), graph ? *graph->symbols : Symbols());
  const auto limits = graph ? index_limits(*graph, sizes) : std::map<std::string, int64_t>();

  NamedTensors inputs = request.given;
  std::mt19937_64 random(request.seed);
  auto next_size = sizes.begin();
  for (const onnx::Input& input : signature.inputs) {
    std::optional<Extents> shape = requested_shape(request, input.name);
    if (input.shape)
      shape = mapped(*input.shape,
                     [&](const onnx::Axis& axis) { return axis.size ? *axis.size : *next_size++; });
    if (inputs.contains(input.name)) continue;
    if (!shape)
      reject("the input '{0}' has no stated rank: give it, or its shape with --input-dim {0}=...",
             input.name);
    const auto fill = request.fills.find(input.name);
    const auto limit = limits.find(input.name);
    inputs[input.name] =
        fill != request.fills.end()
            ? generate(input.dtype, *shape, [&](int64_t) { return fill->second; })
            : random_tensor(input.dtype, *shape,
                            limit == limits.end() ? std::nullopt : std::optional(limit->second),
                            random);
    log(LogLevel::Info, "Generated {}: {}", input.name, inputs[input.name].describe());
  }
  return inputs;
}

}  // namespace

NamedTensors complete_inputs(const Program& program, const InputRequest& request) {
  return within(program.model().source,
                [&] { return complete(program.signature(), program.graph(), request); });
}

}  // namespace graphkiln
