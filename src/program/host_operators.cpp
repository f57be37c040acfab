#include "program/host_operators.h"

#include "ir/fold.h"
#include "program/custom_operators.h"
#include "program/routine.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

const HostOperators& standard_operators() {
  static const HostOperators operators = [] {
    HostOperators all;
    add_control_flow_operators(all);
    add_sequence_operators(all);
    return all;
  }();
  return operators;
}

const HostOperator* find_standard(const onnx::ModelNode& node) {
  const auto found =
      node.domain.empty() ? standard_operators().find(node.op_type) : standard_operators().end();
  const bool is_in_force = found != standard_operators().end() &&
                           node.opset >= found->second.first_opset &&
                           is_meaning_known(node.op_type, node.opset);
  return is_in_force ? &found->second : nullptr;
}

/// A tensor as rows that each span an axis and all those after it.
struct Blocks {
  Blocks(const Tensor& tensor, int axis)
      : rows(count_of(sublist(tensor.shape(), 0, axis))),
        step(count_of(sublist(tensor.shape(), axis + 1, tensor.rank())) * size_of(tensor.dtype())),
        pitch(step * tensor.shape()[axis]) {}

  int64_t rows, step, pitch;
};

}  // namespace

const Datum& HostCall::input(int index) const {
  if (!has_input(index)) reject("input {} is missing", index);
  return values_.data.at(node().inputs[index]);
}

const Tensor& HostCall::tensor(int index) const {
  return as_tensor(input(index), fmt::format("input {}", index));
}

const SharedSequence& HostCall::sequence(int index) const {
  const auto* sequence = std::get_if<SharedSequence>(&input(index));
  if (!sequence) reject("input {} must be a sequence, found {}", index, describe(input(index)));
  return *sequence;
}

int64_t HostCall::number_in(const Datum& datum, std::string_view what) const {
  const Tensor& tensor = as_tensor(datum, what);
  if (tensor.count() != 1 || is_float(tensor.dtype()))
    reject("{} must be one integer or truth value, found {}", what, tensor.describe());
  return session.on_host(tensor).values<int64_t>()[0];
}

std::vector<Datum> HostCall::call(const onnx::ModelGraph& body,
                                  std::vector<Datum> arguments) const {
  return toolchain_.call(node(), body, std::move(arguments), values_);
}

std::vector<onnx::ValueInfo> HostCall::describe_call(const onnx::ModelGraph& body,
                                                     std::vector<Datum> arguments) const {
  return toolchain_.describe_call(node(), body, std::move(arguments), values_);
}

void HostCall::settle_captures() const {
  for (const std::string& name : node().captures) {
    auto* tensor =
        values_.data.contains(name) ? std::get_if<Tensor>(&values_.data.at(name)) : nullptr;
    if (tensor && tensor->count() > kMostFoldedElements) *tensor = session.on_device(*tensor);
  }
}

bool is_host_operator(const onnx::ModelNode& node) {
  return find_standard(node) || find_custom_operator(node);
}

void run_on_host(const onnx::ModelNode& node, RunValues& values, Toolchain& toolchain) {
  within(node.describe(), [&] {
    HostCall call(node, values, toolchain);
    std::vector<Datum> results;
    if (const HostOperator* standard = find_standard(node)) {
      results = standard->run(call);
      call.reject_unread_attributes();
    } else if (const auto custom = find_custom_operator(node)) {
      results = run_custom_operator(*custom, call);
    } else {
      ensure(node.op_type == "Identity", "the host has no such operator");
      results = {call.input(0)};
    }
    if (results.size() < node.outputs.size())
      reject("it has {} outputs, and gives {}", node.outputs.size(), results.size());
    for (size_t i = 0; i < node.outputs.size(); ++i)
      values.data[node.outputs[i]] = std::move(results[i]);
  });
}

std::vector<OperatorInfo> supported_operators() {
  std::vector<OperatorInfo> operators = imported_operators();
  for (const auto& [name, host] : standard_operators())
    operators.push_back({name, host.first_opset, kNewestOpset, std::string(host.limits)});
  std::ranges::sort(operators, {}, &OperatorInfo::name);
  return operators;
}

const Tensor& as_tensor(const Datum& datum, std::string_view what) {
  const auto* tensor = std::get_if<Tensor>(&datum);
  if (!tensor) reject("{} must be a tensor, found {}", what, describe(datum));
  return *tensor;
}

Tensor slice_of(Session& session, const Tensor& tensor, int axis, int64_t start, int64_t count) {
  const Blocks from(tensor, axis);
  Extents shape = tensor.shape();
  shape[axis] = count;
  if (from.rows == 1)
    return Tensor::at(tensor.bytes().data() + start * from.step, tensor.device(), tensor.dtype(),
                      shape, tensor.owner());
  Tensor result = session.allocate(tensor.dtype(), shape);
  session.copy_rows({result, 0, count * from.step},
                    {session.on_device(tensor), start * from.step, from.pitch}, count * from.step,
                    from.rows);
  return result;
}

Tensor element_of(Session& session, const Tensor& tensor, int axis, int64_t position) {
  Extents shape = tensor.shape();
  shape.erase(shape.begin() + axis);
  return slice_of(session, tensor, axis, position, 1).reshaped(shape);
}

Tensor concatenate(Session& session, Sequence parts, int64_t given_axis, bool adds_axis) {
  if (parts.empty()) reject("there are no tensors to join");
  const Tensor first = parts[0];
  const int axis = to_axis(given_axis, first.rank() + (adds_axis ? 1 : 0));
  Extents shape;
  int64_t total = 0;
  for (Tensor& part : parts) {
    Extents own = part.shape();
    const bool is_alike = part.rank() == first.rank() && part.dtype() == first.dtype();
    if (is_alike && adds_axis) own.insert(own.begin() + axis, 1);
    if (shape.empty()) shape = own;
    if (is_alike) shape[axis] = own[axis];
    if (!is_alike || own != shape)
      reject("{} and {} cannot be joined", first.describe(), part.describe());
    part = part.reshaped(own);
    total += own[axis];
  }
  shape[axis] = total;
  Tensor result = session.allocate(first.dtype(), shape);
  const Blocks to(result, axis);
  int64_t offset = 0;
  for (const Tensor& part : parts) {
    const int64_t bytes = part.shape()[axis] * to.step;
    session.copy_rows({result, offset, to.pitch}, {session.on_device(part), 0, bytes}, bytes,
                      to.rows);
    offset += bytes;
  }
  return result;
}

}  // namespace kiln
