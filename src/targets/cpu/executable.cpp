#include "targets/cpu/executable.h"

#include <atomic>
#include <cstring>
#include <utility>

#include "passes/attention_pattern.h"
#include "passes/weights.h"
#include "plan/watching.h"
#include "support/algorithm.h"
#include "support/disk_cache.h"
#include "support/mapped_file.h"
#include "support/progress.h"
#include "support/stopwatch.h"
#include "support/text.h"

namespace kiln::cpu {
namespace {

using plan::Buffer;

std::atomic<int64_t> next_serial;

int64_t room_for(int64_t bytes) { return round_up(bytes, plan::kAlignment); }

bool is_aligned(const Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.bytes().data()) % size_of(tensor.dtype()) == 0;
}

void copy_bytes(char* to, std::string_view from, Team& team) {
  share_out(team, std::ssize(from), 1,
            [&](Range part) { from.copy(to + part.first, part.size(), part.first); });
}

/// Its source, if it is no more than that, and else in `room`.
Tensor compute(const Weight& weight, const PassSet& passes, bool checks_overflow, Scratch& room,
               Workspace& workspace, Team& team) {
  const Value result = weight.recipe.outputs[0];
  if (storage_of(result)->is<op::Input>()) return weight.sources[0];
  const TaskPlan lowered = lower(weight.recipe, passes, INT32_MAX, {checks_overflow});
  const plan::Binding binding = plan::bind(lowered.plan, {});
  const Tensor value = Tensor::at(room.room_for<char>(result->type.bytes().offset()), kHost,
                                  result->dtype(), evaluate(result->shape(), {}), nullptr);
  workspace.place(lowered.plan, binding, weight.sources, {value});
  workspace.run(lowered, binding, {value}, team, nullptr);
  return value;
}

/// Whether a weight is large and looked up in, as an embedding is, so that runs touch little of it.
bool is_large_table(const Graph& graph, Value weight) {
  constexpr int64_t kLarge = 1 << 25;
  return weight->type.bytes().offset() >= kLarge &&
         std::ranges::any_of(graph.nodes(), [&](Value node) {
           return node->is<op::Gather>() && node->inputs[0] == weight;
         });
}

/// In a file, only the rows in use need be in memory. The model's own will not do: it may be
/// rewritten.
std::shared_ptr<char> keep_table(std::string_view table, const Budget& budget, Team& team) {
  if (const auto copy = private_copy(table, cache_folder()))
    return {copy->owner, const_cast<char*>(copy->view.data())};
  std::shared_ptr<char> memory = allocate_pages(budget, std::ssize(table));
  copy_bytes(memory.get(), table, team);
  return memory;
}

void pack_all(const Packing& packing, const char* weight, char* to, Team& team) {
  const int64_t depth = packing.shape[1], columns = packing.shape[2];
  const Stack matrices{
      Matrix{weight, packing.dtype, packing.strides[1], packing.strides[2]}.moved(packing.offset),
      packing.strides[0]};
  for (int64_t item = 0; item < packing.shape[0]; ++item)
    pack(matrices[item], depth, columns,
         to + item * packed_size(packing.dtype, depth, columns) * size_of(packing.dtype), team);
}

/// For each buffer of weights that a step reads, its key in the store. A weight that is only ever
/// read packed is not among them as it is. Inputs and their buffers have the same numbers.
std::map<int, std::string> keys_by_buffer(const TaskPlan& lowered, int first_weight,
                                          const std::vector<std::string>& keys) {
  std::map<int, std::string> all, by_buffer;
  for (int i = 0; i < std::ssize(keys); ++i) all[first_weight + i] = keys[i];
  for (const auto& [packing, buffer] : lowered.packings) {
    all[buffer] = fmt::format("{} panels {} {} {}", all[packing.weight_buffer], packing.offset,
                              bracketed(packing.shape), bracketed(packing.strides));
  }
  for (const plan::Step& step : lowered.plan.steps) {
    for (const int buffer : step.reads) {
      if (const auto found = all.find(buffer); found != all.end()) by_buffer.insert(*found);
    }
  }
  return by_buffer;
}

}  // namespace

void Workspace::reserve(int64_t bytes) {
  if (arena_ && bytes <= bytes_) return;
  arena_.reset();
  bytes_ = 0;
  arena_ = allocate_pages(budget_, bytes);
  bytes_ = bytes;
}

void Workspace::place(const plan::Plan& plan, const plan::Binding& binding,
                      const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs) {
  int64_t end = binding.arena_bytes, stand_ins = 0;
  for (const std::vector<Tensor>* tensors : {&inputs, &outputs}) {
    for (const Tensor& tensor : *tensors)
      stand_ins += is_aligned(tensor) ? 0 : room_for(std::ssize(tensor.bytes()));
  }
  reserve(checked_add(end, stand_ins));
  buffers.resize(plan.buffers.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = plan.buffers[i];
    buffers[i] = arena_.get() + binding.offsets[i];
    const std::vector<Tensor>& tensors = buffer.kind == Buffer::Input ? inputs : outputs;
    if (buffer.kind == Buffer::Temporary || buffer.position >= tensors.size() ||
        binding.bytes[i] == 0)
      continue;
    const Tensor& tensor = tensors[buffer.position];
    buffers[i] = is_aligned(tensor)
                     ? tensor.writable_bytes()
                     : arena_.get() + std::exchange(end, end + room_for(binding.bytes[i]));
    if (!is_aligned(tensor) && buffer.kind == Buffer::Input)
      tensor.bytes().copy(buffers[i], binding.bytes[i]);
  }
}

void Workspace::run(const TaskPlan& lowered, const plan::Binding& binding,
                    const std::vector<Tensor>& outputs, Team& team, Session* session) {
  TaskFrame frame{buffers, binding.sizes, team, overflowed};
  if (!lowered.device_sizes.empty()) sizes_ = binding.sizes;
  const Profile* profile = session ? session->profile : nullptr;
  const bool is_observed = profile || (session && !session->watchers.empty());
  const Extents live = profile ? plan::live_bytes(lowered.plan, binding.sizes) : Extents();
  for (size_t i = 0; i < lowered.plan.steps.size(); ++i) {
    if (!binding.steps[i]) continue;
    check_deadline();
    if (const auto found = lowered.device_sizes.find(i); found != lowered.device_sizes.end()) {
      set_device_size(sizes_, found->second.size, *frame.at<int64_t>(found->second.value));
      frame.sizes = sizes_;
    }
    const plan::Step& step = lowered.plan.steps[i];
    const auto run_step = [&] {
      if (!step.is_copy) return lowered.tasks[i](frame);
      copy_bytes(buffers[step.writes[0]],
                 {buffers[step.reads[0]], static_cast<size_t>(binding.bytes[step.writes[0]])},
                 team);
    };
    if (!is_observed) {
      run_step();
      continue;
    }
    const Stopwatch stopwatch;
    run_step();
    if (profile) {
      profile->note(&step, {step.name, step.origins, 1, stopwatch.milliseconds(), frame(step.flops),
                            frame(step.bytes), 0,
                            plan::describe_shapes(lowered.plan, step, frame.sizes), live[i]});
    }
    for (const Watcher& watch : session->watchers)
      watch(*session, {lowered.plan, step, frame.sizes, kHost, [&](int b) { return buffers[b]; }});
  }
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = lowered.plan.buffers[i];
    if (buffer.kind == Buffer::Output && binding.bytes[i] > 0 &&
        !is_aligned(outputs[buffer.position]))
      std::memcpy(outputs[buffer.position].writable_bytes(), buffers[i], binding.bytes[i]);
  }
}

CpuExecutable::CpuExecutable(const Graph& optimised, const PassSet& passes, Arithmetic arithmetic,
                             const Budget& budget, WeightStore& store, Team& team)
    : serial(next_serial++), unfused_attentions(explain_unfused_softmaxes(optimised)) {
  const bool checks_overflow = arithmetic.checks_overflow;
  const Graph legal =
      run_pipeline(cpu_pipeline(passes, checks_overflow, unfused_attentions), optimised, passes);
  const auto [graph, recipes] = extract_weights(legal, passes.has(Pass::PrecomputeWeights));
  const int first_weight = static_cast<int>(graph.inputs.size() - recipes.size());
  lowered = lower(graph, passes, first_weight, arithmetic);

  const auto is_table = [&](int buffer) {
    return buffer < std::ssize(graph.inputs) && is_large_table(graph, graph.inputs[buffer]);
  };
  const std::map<int, std::string> keys =
      keys_by_buffer(lowered, first_weight, keys_of(recipes, checks_overflow));
  std::map<int, int64_t> missing;  // Each one's offset in the block, unless it is a table.
  int64_t total = 0;
  for (const auto& [buffer, key] : keys) {
    weights[buffer] = store.find(key);
    if (weights[buffer]) continue;
    missing[buffer] = total;
    if (!is_table(buffer))
      total = checked_add(total, room_for(lowered.plan.buffers[buffer].bytes.offset()));
  }
  if (missing.empty()) return;
  const std::shared_ptr<char> block = allocate_pages(budget, total);

  std::map<std::string, std::shared_ptr<void>> made;
  const auto keep = [&](int buffer, const std::shared_ptr<char>& memory) {
    made[keys.at(buffer)] = weights[buffer] = memory;
    return memory.get();
  };
  const auto in_block = [&](int buffer) {
    return keep(buffer, {block, block.get() + missing[buffer]});
  };
  Workspace workspace(budget);
  Scratch room;
  for (int i = 0; i < std::ssize(recipes); ++i) {
    report_progress("Preparing weights", i, std::ssize(recipes));
    const int buffer = first_weight + i;
    std::vector<std::pair<Packing, int>> packings;
    std::ranges::copy_if(lowered.packings, std::back_inserter(packings), [&](const auto& entry) {
      return entry.first.weight_buffer == buffer && missing.contains(entry.second);
    });
    if (packings.empty() && !missing.contains(buffer)) continue;
    // A table goes to a file, but is computed in memory first.
    if (is_table(buffer) && !storage_of(recipes[i].recipe.outputs[0])->is<op::Input>())
      budget.require_room(graph.inputs[buffer]->type.bytes().offset());
    const Tensor value = compute(recipes[i], passes, checks_overflow, room, workspace, team);
    if (missing.contains(buffer) && is_table(buffer)) {
      keep(buffer, keep_table(value.bytes(), budget, team));
    } else if (missing.contains(buffer)) {
      copy_bytes(in_block(buffer), value.bytes(), team);
    }
    for (const auto& [packing, packed] : packings)
      pack_all(packing, value.bytes().data(), in_block(packed), team);
    for (const Tensor& source : recipes[i].sources) release_pages(source.bytes());
  }
  has_overflowed_weights = workspace.overflowed;
  if (!has_overflowed_weights) store.add(made);  // Another graph would not hear of the overflow.
}

}  // namespace kiln::cpu
