#include "ort/provider.h"

#include <cstdlib>

#include "ort/parts.h"

namespace kiln::ort {
namespace {

using graphkiln::DType, graphkiln::Tensor;

/// ONNX Runtime keeps a provider's options among the session's entries, under this prefix.
constexpr std::string_view kOptionPrefix = "ep.graphkilnexecutionprovider.";

graphkiln::Options options_of(const Ort::ConstSessionOptions& session) {
  OrtKeyValuePairs* owned = nullptr;
  Ort::ThrowOnError(Ort::GetApi().GetSessionOptionsConfigEntries(session, &owned));
  const Ort::KeyValuePairs entries(owned);
  graphkiln::Options options;
  for (const auto& [key, value] : entries.GetKeyValuePairs()) {
    // An entry cannot be removed from options that are used again, only emptied.
    if (key.starts_with(kOptionPrefix) && !value.empty())
      options.set(key.substr(kOptionPrefix.size()), value);
  }
  return options;
}

/// Each part is a model of its own. With one seed, the random operators of two parts could draw the
/// same numbers.
graphkiln::Options options_for_part(graphkiln::Options options, size_t part) {
  for (auto& [name, value] : options.by_name) {
    if (name == "seed") value = std::to_string(std::strtoull(value.c_str(), nullptr, 10) + part);
  }
  return options;
}

/// A compiled part, as the function of the node that stands for it.
class Part : public OrtNodeComputeInfo {
 public:
  Part(const Ort::ConstGraph& graph, const Ort::ConstNode& node, const graphkiln::Options& options)
      : OrtNodeComputeInfo{ORT_API_VERSION},
        program_(graphkiln::compile_bytes(model_of(graph), options)) {
    for (const Ort::ConstValueInfo& input : node.GetInputs()) inputs_.push_back(input.GetName());
    for (const Ort::ConstValueInfo& output : node.GetOutputs())
      outputs_.emplace(output.GetName(), outputs_.size());
    CreateState = [](OrtNodeComputeInfo*, OrtNodeComputeContext*, void** state) -> OrtStatus* {
      *state = nullptr;
      return nullptr;
    };
    Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* context) {
      return guarded([&] { static_cast<Part*>(self)->run(Ort::KernelContext(context)); });
    };
    ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  }

 private:
  void run(const Ort::KernelContext& context) const {
    graphkiln::Tensors inputs;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Ort::ConstValue value = context.GetInput(i);
      const Ort::TensorTypeAndShapeInfo info = value.GetTensorTypeAndShapeInfo();
      inputs[inputs_[i]] = {static_cast<DType>(info.GetElementType()), info.GetShape(),
                            value.GetTensorRawData()};
    }
    const auto allocate = [&](const std::string& name, const graphkiln::TensorType& type) {
      return Tensor(type.dtype, type.shape,
                    context.GetOutput(outputs_.at(name), type.shape).GetTensorMutableRawData());
    };
    program_.run(inputs, {.allocate = allocate});
  }

  graphkiln::Program program_;
  std::vector<std::string> inputs_;
  std::map<std::string, size_t> outputs_;
};

}  // namespace

Provider::Provider(const Ort::ConstSessionOptions& session, const OrtLogger* logger)
    : OrtEp{ORT_API_VERSION}, options_(options_of(session)), logger_(logger) {
  GetName = [](const OrtEp*) noexcept { return kName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) noexcept {
    return guarded([&] { static_cast<Provider*>(self)->claim(Ort::ConstGraph(graph), claims); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** nodes, size_t count,
               OrtNodeComputeInfo** compiled, OrtNode**) noexcept {
    return guarded([&] {
      std::vector<std::unique_ptr<Part>> parts(count);
      for (size_t i = 0; i < count; ++i)
        parts[i] =
            std::make_unique<Part>(Ort::ConstGraph(graphs[i]), Ort::ConstNode(nodes[i]),
                                   options_for_part(static_cast<Provider*>(self)->options_, i));
      for (size_t i = 0; i < count; ++i) compiled[i] = parts[i].release();
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** compiled, size_t count) noexcept {
    for (size_t i = 0; i < count; ++i) delete static_cast<Part*>(compiled[i]);
  };
}

void Provider::claim(const Ort::ConstGraph& graph, OrtEpGraphSupportInfo* claims) {
  if (graph.GetParentNode()) return;
  const auto explain = [&](const Ort::ConstNode& node, const std::string& reason) {
    const std::string message = "Graphkiln leaves the " + node.GetOperatorType() + " node '" +
                                node.GetName() + "' to ONNX Runtime: " + reason;
    logger_.LogMessage(ORT_LOGGING_LEVEL_WARNING, __FILE__, __LINE__, "claim", message.c_str());
  };
  const OrtNodeFusionOptions fusing{ORT_API_VERSION, true};
  for (const std::vector<const OrtNode*>& nodes : find_parts(graph, explain))
    Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(claims, nodes.data(),
                                                                        nodes.size(), &fusing));
}

}  // namespace kiln::ort
