#include "targets/cuda/runtime/executable.h"

#include <atomic>

#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "support/progress.h"

namespace kiln::cuda {
namespace {

using plan::Buffer;

std::atomic<int64_t> next_serial;

/// The buffers of one kind, in the order of their positions.
std::vector<int> buffers_of_kind(const plan::Plan& plan, Buffer::Kind kind) {
  std::vector<int> buffers = sequence(0, static_cast<int>(plan.buffers.size()));
  std::erase_if(buffers, [&](int buffer) { return plan.buffers[buffer].kind != kind; });
  return buffers;
}

int64_t room_for(const PlannedWeight& weight) {
  return round_up(weight.recipe.outputs[0].bytes().offset(), plan::kAlignment);
}

void make_weight(Context& context, const GpuExecutable& owner, const PlannedWeight& weight,
                 DevicePointer address) {
  const LaunchPlan& recipe = weight.recipe;
  Stream& stream = context.stream();
  if (recipe.steps[0].is_copy) return stream.upload(address, weight.sources[0].bytes());
  const auto is_output = [](const Buffer& buffer) { return buffer.kind == Buffer::Output; };
  BoundPlan bound(recipe, owner.kernels, {}, mapped(recipe.buffers, is_output), owner.options);
  context.place(bound);
  bound.frame.buffers[buffers_of_kind(recipe, Buffer::Output)[0]] = address;
  const std::vector<int> sources = buffers_of_kind(recipe, Buffer::Input);
  for (size_t i = 0; i < sources.size(); ++i)
    stream.upload(bound.frame.buffers[sources[i]], weight.sources[i].bytes());
  bound.enqueue(stream);
  if (recipe.faults.empty()) return;
  stream.synchronize();
  context.check_faults(bound);
}

using WeightsByKey = std::map<std::string, std::shared_ptr<void>>;

/// Makes them in one block of memory, which lasts as long as any of them.
WeightsByKey make_weights(GpuExecutable& owner, const std::vector<const PlannedWeight*>& weights,
                          Device& device, const Allocator& allocate) {
  int64_t bytes = 0;
  for (const PlannedWeight* weight : weights) bytes += room_for(*weight);
  const auto block = std::make_shared<Allocation>(allocate(bytes));

  // One at a time, so that only one's sources are ever on the device.
  std::atomic<int> contexts = 0;
  Context context(device, allocate, contexts);
  WeightsByKey made;
  DevicePointer address = block->address;
  for (const PlannedWeight* weight : weights) {
    report_progress("Preparing weights", std::ssize(made), std::ssize(weights));
    make_weight(context, owner, *weight, address);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    made[weight->key] = {block, reinterpret_cast<void*>(address)};
    address += room_for(*weight);
  }
  context.stream().synchronize();
  owner.has_overflowed_weights = context.take_overflow();
  return made;
}

}  // namespace

GpuExecutable::GpuExecutable(Blueprint blueprint, Device& device, const Allocator& allocate,
                             const BlobStore& store, WeightStore& shared_weights,
                             LaunchOptions launching)
    : serial(next_serial++),
      options(launching),
      plan(std::move(blueprint.plan)),
      unfused_attentions(std::move(blueprint.unfused)),
      inputs(buffers_of_kind(plan, Buffer::Input)),
      outputs(buffers_of_kind(plan, Buffer::Output)),
      is_read(plan.buffers.size()),
      modules(std::move(blueprint.modules)),
      blobs(store.share()),
      kernels(device.load(modules, blobs)) {
  for (const plan::Step& step : plan.steps) {
    for (const int buffer : step.reads) is_read[buffer] = true;
  }
  if (!device.is_present()) return;
  WeightsByKey by_key;
  std::vector<const PlannedWeight*> missing;
  for (const PlannedWeight& weight : blueprint.weights) {
    const auto [entry, is_new] = by_key.emplace(weight.key, shared_weights.find(weight.key));
    if (is_new && !entry->second) missing.push_back(&weight);
  }
  if (!missing.empty()) {
    const WeightsByKey made = make_weights(*this, missing, device, allocate);
    for (const auto& [key, weight] : made) by_key[key] = weight;
    // Another graph would not hear of an overflow.
    if (!has_overflowed_weights) shared_weights.add(made);
  }
  const size_t first = inputs.size() - blueprint.weights.size();
  for (size_t i = 0; i < blueprint.weights.size(); ++i) {
    const std::shared_ptr<void>& weight = weights.emplace_back(by_key[blueprint.weights[i].key]);
    weight_buffers.emplace_back(inputs[first + i], reinterpret_cast<DevicePointer>(weight.get()));
  }
  inputs.resize(first);
}

}  // namespace kiln::cuda
