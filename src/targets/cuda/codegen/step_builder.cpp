#include "targets/cuda/codegen/step_builder.h"

#include <bit>
#include <utility>

#include "support/algorithm.h"
#include "support/text.h"
#include "targets/cuda/codegen/emitter.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

std::string spell_entry(const Entry& entry, const Parameters& parameters) {
  std::string heading = entry.cluster > 1
                            ? fmt::format("CLUSTER_ENTRY({}, {}", entry.name, entry.cluster)
                            : fmt::format("ENTRY({}", entry.name);
  heading += entry.blocks_per_sm > 0 ? fmt::format(", ({}, {})", entry.threads, entry.blocks_per_sm)
                                     : fmt::format(", ({})", entry.threads);
  return fmt::format("\n{}, {}) {{\n{}}}\n", heading, join(parameters.declarations), entry.body);
}

constexpr std::string_view kPrelude = "#include <common/prelude.cuh>\n";

}  // namespace

bool has_device_size(Value node) { return node->rank() > 0 && is_on_device(node->dim(0)); }

bool is_gemm(Value node) {
  const op::Conv* conv = node->conv();
  if (!conv) return node->is_matmul();
  return node->inputs[0]->dim(-1) != conv->groups || node->dim(-1) != conv->groups;
}

Value weights_of(const Anchor& anchor) {
  const Value base = anchor.operands[1].base;
  return base->is<op::Input>() ? base : nullptr;
}

StepBuilder::StepBuilder(const Graph& graph, const std::vector<bool>& is_stored, const Gpu& gpu,
                         Modules& modules)
    : PlanBuilder(graph, is_stored, gpu.has(Pass::ReuseBuffers)), gpu_(gpu), modules_(modules) {
  constexpr size_t kMostCounted = 50;
  std::vector<Shape> kinds;
  for (const Value node : graph.nodes()) {
    if (node->is_product()) find_or_append(kinds, node->inputs[1]->shape());
    if (kinds.size() == kMostCounted) break;
  }
  kinds_of_layer_ = static_cast<int>(kinds.size());
}

Parameters StepBuilder::inputs_of(const kernel::Kernel& kernel, Value except) {
  Parameters parameters;
  for (size_t i = 0; i < kernel.inputs.size(); ++i) {
    const Value input = kernel.inputs[i];
    if (input != except)
      parameters.add(pointer_to_const(input->dtype()), fmt::format("in{}", i), read(input));
  }
  for (size_t i = 0; i < kernel.instructions.size(); ++i) {
    if (!is_passed_in(kernel, kernel.instructions[i])) continue;
    const auto number = static_cast<float>(kernel.instructions[i].as<kernel::Literal>()->value);
    parameters.add("i64", fmt::format("number{}", i),
                   Dim(int64_t{std::bit_cast<uint32_t>(number)}));
  }
  if (kernel.checks_overflow()) {
    parameters.add("u32*", "overflow_flag", OverflowFlag{});
    plan_.checks_overflow = true;
  }
  step.finds_faults |= !kernel.faults.empty();
  if (!kernel.faults.empty())
    parameters.add("Fault*", "faults", FaultRecords{static_cast<int>(plan_.faults.size())});
  for (const kernel::Fault& fault : kernel.faults)
    plan_.faults.push_back(
        {graph_.origin_of(fault.gather), fault.gather->as<op::Gather>()->rule, fault.extent});
  return parameters;
}

Connected StepBuilder::connect(const kernel::Kernel& kernel, Value except) {
  Parameters parameters = inputs_of(kernel, except);
  for (size_t i = 0; i < kernel.stores.size(); ++i) {
    const Value output = kernel.stores[i].output;
    parameters.add(pointer_to(output->dtype()), fmt::format("out{}", i), write(output));
  }
  return {&kernel, parameters};
}

Address StepBuilder::temporary(const Dim& bytes) {
  return {temporaries_.emplace_back(spare(bytes).buffer), 0};
}

void StepBuilder::hide(Value stored) { find_or_append(temporaries_, keep_within_step(stored)); }

bool StepBuilder::is_newly_written(Value stored) const {
  return !plan_.steps.empty() && contains(plan_.steps.back().writes, buffer_of_[stored->id]);
}

void StepBuilder::forget_read(Value stored) { std::erase(step.reads, address_of(stored).buffer); }

std::string StepBuilder::add_direction(Parameters& parameters) {
  goes_backwards_ = gpu_.has(Pass::AlternateDirections) && !went_backwards_;
  return parameters.add("i64", "backwards", Dim(goes_backwards_));
}

void StepBuilder::turn_around() { went_backwards_ = std::exchange(goes_backwards_, false); }

Address StepBuilder::locate(const Dim& device_size) {
  const Value ids = *std::ranges::find_if(graph_.nodes(), [&](Value node) {
    return node->is<op::SegmentIds>() && node->dim(0) == device_size;
  });
  // This puts a whole launch between the size's writer and its reader, as get_early() needs.
  read(ids);
  return read_device_size(ids);
}

Call StepBuilder::call_of(int module, const Entry& entry, const Parameters& parameters) {
  std::vector<Argument> arguments = parameters.arguments;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (parameters.is_device_size(i)) arguments[i] = locate(std::get<Dim>(arguments[i]));
  }
  return KernelCall{module,        entry.name,         entry.blocks,
                    entry.threads, entry.shared_bytes, std::move(arguments),
                    entry.rounds};
}

void StepBuilder::require_margin(const Dim& bytes) {
  plan_.arena_margin = maximum(plan_.arena_margin, bytes);
}

std::vector<Call> StepBuilder::launch_all(const std::string& declarations,
                                          const Parameters& parameters,
                                          const std::vector<Entry>& entries) {
  std::string source = std::string(kPrelude) + declarations;
  for (const Entry& entry : entries) source += spell_entry(entry, parameters);
  const int module = find_or_append(modules_, source);
  return mapped(entries, [&](const Entry& entry) { return call_of(module, entry, parameters); });
}

// Instances that share a module parse its headers once, which saves a sixth of NVRTC's work. But a
// model with few kinds of layer has cores to spare, and would wait for its largest module.
std::vector<Call> StepBuilder::launch_each(const std::vector<Instantiation>& instances) {
  constexpr int kFewKinds = 12, kInstancesIfMany = 4;
  const size_t per_module = kinds_of_layer_ > kFewKinds ? kInstancesIfMany : 1;
  std::vector<Call> calls;
  for (size_t first = 0; first < instances.size(); first += per_module) {
    const auto members = sublist(instances, first, std::min(first + per_module, instances.size()));
    std::string source = std::string(kPrelude) + members[0].config.include();
    for (const auto& [config, parameters, entry] : members) {
      source += fmt::format("\nnamespace for_{} {{{}{}}}\n", entry.name,
                            config.declarations(entry.threads), spell_entry(entry, parameters));
    }
    const int module = find_or_append(modules_, source);
    for (const Instantiation& member : members)
      calls.push_back(call_of(module, member.entry, member.parameters));
  }
  return calls;
}

void StepBuilder::end_step_with(Variants variants) {
  for (Variant& variant : variants) {
    for (const Call& call : temporaries_.empty() ? std::span<Call>() : variant.calls) {
      for (const int buffer : buffers_of(call)) {
        if (contains(temporaries_, buffer)) find_or_append(variant.scratch, buffer);
      }
    }
  }
  variants_.push_back(std::move(variants));
  temporaries_.clear();
  turn_around();
  end_step();
}

LaunchPlan StepBuilder::finish_launches() && {
  std::vector<Variants> variants = std::move(variants_);
  const Gpu& gpu = gpu_;
  LaunchPlan plan{std::move(*this).finish(), std::move(variants)};
  for (const plan::Step& copy : plan.steps) {
    if (!copy.is_copy) continue;
    const CopyCall call{copy.reads[0], copy.writes[0]};
    plan.variants.push_back({{"copy", {}, gpu.time_to_move(copy.bytes), {call}}});
  }
  return plan;
}

}  // namespace kiln::cuda
