#include "program/routine.h"

#include <utility>

#include "ir/evaluate.h"
#include "ir/fold.h"
#include "padding/batch_invariance.h"
#include "padding/zeros.h"
#include "passes/fences.h"
#include "passes/precision.h"
#include "passes/rewriter.h"
#include "program/host_operators.h"
#include "support/algorithm.h"
#include "support/entropy.h"
#include "support/log.h"
#include "support/progress.h"
#include "support/stopwatch.h"
#include "support/text.h"

namespace kiln {
namespace {

/// Each special case holds its own copy of the weights. An import holds none.
constexpr size_t kMostSpecialCases = 8, kMostImports = 64;

/// The sizes to fix so that a graph can be built that suits `sizes`. There are none if this one
/// does, or if none can.
Shape dims_to_fix(const Signature& signature, const Symbols& symbols, const Check* broken,
                  const Extents& sizes) {
  Shape dims;
  // An element that was taken for a size may be a -1, or a 0 with a meaning of its own.
  for (int i = symbols.open_axes; signature.is_inner && i < std::ssize(sizes); ++i) {
    if (!symbols.may_be_negative(i) && sizes[i] < (broken ? 1 : 0)) dims.push_back(Dim::size(i));
  }
  if (!broken || !dims.empty()) return dims;
  if (broken->kind == Check::LikelyAtMost) return {broken->left, broken->right};
  const Shape sides = {broken->left, broken->right};
  for (const Dim& side : sides) {
    if (broken->kind == Check::Broadcast && side.evaluate(sizes) == 1) dims.push_back(side);
  }
  // A 0 has meanings of its own: it copies a size in a Reshape, and an empty part joins any Concat.
  const bool is_exact = broken->kind == Check::Equal || broken->kind == Check::Divides;
  if (is_exact && contains(evaluate(sides, sizes), 0)) {
    for (int i = 0; i < std::ssize(sizes); ++i) {
      if (sizes[i] == 0) dims.push_back(Dim::size(i));
    }
  }
  return dims;
}

/// The thread that holds it may be compiling.
std::unique_lock<std::mutex> lock_patiently(std::mutex& mutex) {
  wait_interruptibly([&] { return mutex.try_lock(); });
  return {mutex, std::adopt_lock};
}

std::string describe_shapes(const Signature& signature, const RunValues& values) {
  return join(mapped(signature.inputs, [&](const onnx::ValueInfo& input) {
    const auto* tensor = std::get_if<Tensor>(&values.data.at(input.name));
    return tensor ? fmt::format("{} {}", input.name, bracketed(tensor->shape())) : input.name;
  }));
}

/// Whether a result of `segment` goes to the caller, and to no later node.
bool is_final(const std::string& name, const Segment& segment, const onnx::Model& model) {
  const auto reads_it = [&](const onnx::ModelNode* node) { return contains(node->reads(), name); };
  return contains(names_of(model.outputs), name) &&
         std::ranges::none_of(joined(segment.host_nodes, segment.rest.nodes), reads_it);
}

/// For graphs that are compiled long after the file was opened: compares the weights of `segment`,
/// and of all that follows it, with their checksums.
void require_original_weights(const Segment* segment, const Routine* rest) {
  std::vector<std::string_view> weights;
  while (segment) {
    for (const Value node : segment->graph.nodes()) {
      if (const auto* constant = node->as<op::Constant>())
        weights.push_back(constant->value.bytes());
    }
    segment = rest ? rest->segment() : nullptr;
    rest = rest ? rest->rest() : nullptr;
  }
  require_unchanged(weights);
}

}  // namespace

Graph prepare_graph(const Graph& imported, const CompileOptions& options) {
  if (options.precision == Precision::Double) return widen_floats(imported);
  std::optional<DType> narrow;
  if (options.precision == Precision::Fp16) narrow = DType::F16;
  if (options.precision == Precision::Bf16) narrow = DType::BF16;
  // On a CPU, converting activations would cost more than their smaller size saves.
  if (narrow && options.target == Target::Cpu) {
    return narrow_weights(optimise(imported, options.passes), *narrow,
                          options.passes.builder_options(), options.wide_nodes);
  }
  if (options.target != Target::Ref)
    return optimise(imported, options.passes, narrow, options.wide_nodes);
  return narrow ? narrow_floats(imported, *narrow, {}, options.wide_nodes)
                : Rewriter::rebuild(imported, {}, &Rewriter::copy);
}

Toolchain::Toolchain(const onnx::Model& model, const CompileOptions& options, Backend& backend,
                     WideNodes& wide_nodes)
    : model_(model),
      options_(options),
      backend_(backend),
      wide_nodes_(wide_nodes),
      translator_(model, is_host_operator) {}

Toolchain::~Toolchain() = default;

std::shared_ptr<const CompiledGraph> Toolchain::compile(const Graph& prepared,
                                                        bool checks_overflow) {
  auto compiled = std::make_shared<CompiledGraph>(
      prepared, options_, backend_.packing_rule(),
      [&](const Graph& graph) { return build(graph, checks_overflow); });
  const std::scoped_lock lock(mutex_);
  for (const std::string& line : compiled->remarks()) find_or_append(padding_, line);
  return compiled;
}

std::shared_ptr<const Executable> Toolchain::build(const Graph& graph, bool checks_overflow) {
  std::shared_ptr<const Executable> executable =
      checks_overflow ? backend_.compile_checked(graph) : backend_.compile(graph);
  const std::scoped_lock lock(mutex_);
  for (const std::string& line : executable->unfused()) find_or_append(unfused_, line);
  std::erase_if(executables_, [](const auto& old) { return old.expired(); });
  executables_.push_back(executable);
  return executable;
}

Tensor Toolchain::next_draw() {
  // The factor keeps the runs of neighbouring seeds far apart.
  constexpr uint64_t kSpread = 0x9e3779b97f4a7c15;
  const uint64_t run = draws_++, seed = options_.seed ? *options_.seed : fresh_seed();
  return Tensor::of<uint64_t>(DType::U64, {2}, {run, run + seed * kSpread});
}

std::vector<std::string> Toolchain::unfused() const {
  const std::scoped_lock lock(mutex_);
  return unfused_;
}

std::vector<std::string> Toolchain::padding() const {
  const std::scoped_lock lock(mutex_);
  return padding_;
}

std::vector<std::string> Toolchain::sources() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> all;
  for (const auto& kept : executables_) {
    const auto executable = kept.lock();
    if (!executable) continue;
    for (const std::string& source : executable->sources()) find_or_append(all, source);
  }
  return all;
}

// What a subgraph is given shows only when it runs, so that is when it is compiled.
const Routine& Toolchain::routine_of(const onnx::ModelNode& owner, const onnx::ModelGraph& body) {
  std::unique_lock lock(mutex_);
  if (const auto found = subgraphs_.find(&body); found != subgraphs_.end()) return *found->second;
  lock.unlock();
  Signature signature{.is_inner = true};
  for (const std::string& name : joined(names_of(body.inputs), owner.captures)) {
    if (!model_.initializers.contains(name)) signature.inputs.push_back({name});
  }
  auto routine = while_unchanged(
      model_.files(), [&] { return std::make_unique<Routine>(*this, work_of(body), signature); });
  require_original_weights(routine->segment(), routine->rest());
  lock.lock();
  return *subgraphs_.try_emplace(&body, std::move(routine)).first->second;
}

RunValues Toolchain::inputs_of(const onnx::ModelNode& owner, const onnx::ModelGraph& body,
                               std::vector<Datum> arguments, const RunValues& outer) const {
  if (arguments.size() != body.inputs.size())
    reject("its subgraph must have {} inputs, found {}", arguments.size(), body.inputs.size());
  RunValues values{{}, outer.session};
  for (size_t i = 0; i < arguments.size(); ++i)
    values.data[body.inputs[i].name] = std::move(arguments[i]);
  for (const std::string& name : owner.captures) {
    if (!model_.initializers.contains(name)) values.data[name] = outer.data.at(name);
  }
  return values;
}

std::vector<Datum> Toolchain::call(const onnx::ModelNode& owner, const onnx::ModelGraph& body,
                                   std::vector<Datum> arguments, const RunValues& outer) {
  RunValues values = inputs_of(owner, body, std::move(arguments), outer);
  routine_of(owner, body).run(values);
  return mapped(body.outputs,
                [&](const onnx::ValueInfo& output) { return values.data.at(output.name); });
}

struct Routine::Compiled {
  struct SegmentOutput {
    std::string name;
    Value node;
    DType dtype;
  };

  std::shared_ptr<const Import> import;
  const Segment& segment = std::get<Segment>(*import);
  std::vector<SegmentOutput> on_target;
  std::vector<SegmentOutput> on_host;  ///< Inputs under another name, and small functions of sizes.
  std::shared_ptr<const CompiledGraph> executable;
  std::optional<GuardedGraph> guarded;  ///< In its place, where float16 may overflow.
  std::unique_ptr<Routine> rest;
};

Routine::Routine(Toolchain& toolchain, Work work, Signature signature)
    : toolchain_(toolchain),
      work_(std::move(work)),
      signature_(std::move(signature)),
      general_(std::make_shared<Import>(toolchain.translator_.translate(work_, signature_))),
      compiled_(segment() ? compile(general_) : nullptr),
      special_imports_(kMostImports),
      special_cases_(kMostSpecialCases) {}

Routine::~Routine() = default;

const Routine* Routine::rest() const { return compiled_ ? compiled_->rest.get() : nullptr; }

std::shared_ptr<const Routine::Compiled> Routine::compile(
    const std::shared_ptr<const Import>& import) const {
  const Stopwatch stopwatch;
  const auto compiled = std::make_shared<Compiled>(import);
  const Segment& segment = compiled->segment;
  const bool is_whole_model = segment.is_whole() && !signature_.is_inner;
  const std::vector<bool> needs_target = segment.graph.depends_on(
      [](Value node) { return node->is<op::Input>() || !is_small(*node); });
  Graph wanted = Rewriter::rebuild(segment.graph, {}, &Rewriter::copy);
  const Values outputs = std::exchange(wanted.outputs, {});
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Value node = segment.graph.outputs[i];
    const bool is_on_host = !is_whole_model && (node->is<op::Input>() || !needs_target[node->id]);
    (is_on_host ? compiled->on_host : compiled->on_target)
        .push_back({segment.results[i], node, node->dtype()});
    if (!is_on_host) wanted.outputs.push_back(outputs[i]);
  }
  if (!wanted.outputs.empty()) {
    const int before = toolchain_.backend_.kernels_compiled();
    if (toolchain_.options_.padded_outputs == PaddedOutputs::Zeros) {
      std::vector<int> finals = sequence(0, static_cast<int>(wanted.outputs.size()));
      std::erase_if(finals, [&](int i) {
        return !is_final(compiled->on_target[i].name, segment, toolchain_.model_);
      });
      if (auto zeroed = padding::zero_padded_outputs(wanted, finals)) wanted = std::move(*zeroed);
    }
    if (!is_whole_model) wanted = fence_arithmetic(wanted, /*has_later_readers=*/true);
    CompileOptions options = toolchain_.options_;
    options.wide_nodes = toolchain_.wide_nodes_.names();
    Graph graph = prepare_graph(wanted, options);
    if (options.batch_invariant && !signature_.is_inner) padding::require_independent_rows(graph);
    if (!is_whole_model) restore_output_types(graph, wanted);
    for (size_t i = 0; i < graph.outputs.size(); ++i)
      compiled->on_target[i].dtype = graph.outputs[i]->dtype();
    if (needs_overflow_check(wanted, graph, options)) {
      compiled->guarded.emplace(
          std::move(wanted), graph, options, toolchain_.model_, toolchain_.backend_,
          toolchain_.wide_nodes_,
          [this](const Graph& narrowed) { return toolchain_.compile(narrowed, true); });
    } else {
      compiled->executable = toolchain_.compile(graph, false);
    }
    log(LogLevel::Debug, "built a program for {} in {:.3f} s, compiling {} kernels",
        name_of(toolchain_.options_.target), stopwatch.seconds(),
        toolchain_.backend_.kernels_compiled() - before);
  }
  if (!segment.rest.nodes.empty())
    compiled->rest = std::make_unique<Routine>(toolchain_, segment.rest, segment.rest_signature);
  return compiled;
}

std::shared_ptr<const Routine::Compiled> Routine::compile_special(
    const std::shared_ptr<const Import>& import) const {
  auto compiled = while_unchanged(toolchain_.model_.files(), [&] { return compile(import); });
  require_original_weights(&compiled->segment, compiled->rest.get());
  return compiled;
}

std::pair<std::shared_ptr<const Routine::Compiled>, Extents> Routine::choose(
    const RunValues& values) const {
  std::optional<Signature> special;
  std::string key;
  for (std::shared_ptr<const Import> import = general_;;) {
    const Signature& signature = special ? *special : signature_;
    const auto* unknowns = std::get_if<Unknowns>(import.get());
    if (unknowns && !unknowns->assumed) {
      special = fix_unknowns(signature, *unknowns, values);
    } else {
      const Symbols& symbols =
          unknowns ? *unknowns->assumed : *std::get<Segment>(*import).graph.symbols;
      Extents sizes = sizes_of(signature, symbols, values);
      const Check* broken = symbols.first_broken(sizes);
      const Shape dims = dims_to_fix(signature, symbols, broken, sizes);
      if (dims.empty() && broken)
        reject("{} (the inputs are {})", broken->explain(sizes),
               describe_shapes(signature, values));
      if (dims.empty() && unknowns) reject("{}", unknowns->refusal);
      if (dims.empty() && !special) return {compiled_, std::move(sizes)};
      if (dims.empty()) {
        const std::unique_lock lock = lock_patiently(mutex_);
        return {special_cases_.get(key, [&] { return compile_special(import); }), std::move(sizes)};
      }
      special = fix_symbols(signature, symbols, dims, values);
    }
    const std::string wider = std::exchange(key, key_of(*special));
    if (key == wider) reject("a rank or an axis depends on data in a way that is not supported");
    const std::unique_lock lock = lock_patiently(mutex_);
    import = special_imports_.get(key, [&] {
      return while_unchanged(toolchain_.model_.files(), [&] {
        return std::make_shared<Import>(toolchain_.translator_.translate(work_, *special));
      });
    });
  }
}

void Routine::run_graph(const Compiled& compiled, const Extents& sizes, RunValues& values,
                        const Destinations& destinations) const {
  std::map<Value, Tensor> known;
  for (const auto& [name, node, dtype] : compiled.on_host) {
    const auto* input = node->as<op::Input>();
    const auto compute = [&, value = node] { return evaluate_from_sizes(value, sizes, known); };
    values.data[name] =
        input ? values.tensor(input->name)
              : counted(values.session.budget, dtype, evaluate(node->shape(), sizes), compute);
  }
  if (compiled.on_target.empty()) return;
  // A target may merge the graph's draw inputs, so all must have the same value.
  std::optional<Tensor> draw;
  const auto inputs = mapped(compiled.segment.graph.inputs, [&](Value input) -> Tensor {
    const std::string& name = input->as<op::Input>()->name;
    if (name != kDrawInput) return values.tensor(name);
    if (!draw) draw = toolchain_.next_draw();
    return *draw;
  });
  auto outputs = mapped(compiled.on_target, [&](const Compiled::SegmentOutput& result) {
    const Extents shape = evaluate(result.node->shape(), sizes);
    auto given = destinations ? destinations(result.name, result.dtype, shape) : std::nullopt;
    return given ? std::move(*given) : values.session.allocate(result.dtype, shape);
  });
  if (compiled.guarded) {
    compiled.guarded->run(values.session, sizes, inputs, outputs);
  } else {
    compiled.executable->run(values.session, sizes, inputs, outputs);
  }
  for (size_t i = 0; i < outputs.size(); ++i)
    values.data[compiled.on_target[i].name] = std::move(outputs[i]);
}

void Routine::run(RunValues& values, const Destinations& destinations) const {
  check_deadline();
  const auto [compiled, sizes] = choose(values);
  run_graph(*compiled, sizes, values, destinations);
  for (const Truncation& cut : compiled->segment.truncations) {
    const int64_t length = values.on_host(cut.length).values<int64_t>()[0];
    values.data[cut.name] =
        slice_of(values.session, values.tensor(cut.padded), cut.axis, 0, length);
    values.data.erase(cut.padded);
  }
  for (const onnx::ModelNode* node : compiled->segment.host_nodes)
    run_on_host(*node, values, toolchain_);
  if (!compiled->rest) return;

  // The rest takes only what it reads, so that the others' memory can be used again.
  RunValues rest{{}, values.session};
  for (const onnx::ValueInfo& input : compiled->rest->signature_.inputs)
    rest.data[input.name] = values.data.at(input.name);
  std::erase_if(values.data,
                [&](const auto& entry) { return !contains(work_.outputs, entry.first); });
  compiled->rest->run(rest, destinations);
  for (const std::string& name : compiled->rest->work_.outputs)
    values.data[name] = rest.data.at(name);
}

}  // namespace kiln
