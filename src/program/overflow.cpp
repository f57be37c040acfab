#include "program/overflow.h"

#include <cmath>

#include "ir/overflow.h"
#include "passes/match.h"
#include "program/routine.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/log.h"

namespace kiln {
namespace {

/// Rounding errors can carry a value this close over the edge.
constexpr double kOverflowingPeak = 0.99 * kHalfOverflow;
/// Each peak has 16 bytes to itself, as a GPU writes only to such addresses in place.
constexpr int64_t kFloatsToAPeak = 4;

bool has_halves(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](Value x) { return x->dtype() == DType::F16; });
}

/// For each node, the ONNX nodes to keep wide if it is too large. An input or a weight has none of
/// its own, so its readers answer for it.
std::vector<NodeNames> find_answerable(const Graph& graph, const NodeNames& wide_nodes) {
  const std::vector<Storage> storage = choose_storage(graph, DType::F16, wide_nodes);
  const std::vector<bool> is_static = find_static_nodes(graph);
  std::vector<NodeNames> answerable(graph.size());
  const auto blame = [&](Value value, Value node) {
    if (!node->origins.empty()) answerable[value->id].insert(graph.origin_of(node));
  };
  const auto beneath_views = [](Value x) {
    while (x->is_view()) x = x->inputs[0];
    return x;
  };
  for (const Value node : graph.nodes()) {
    if (!storage[node->id].works_narrow || node->is_view()) continue;
    // A KV cache is as large as the entries that go into it.
    if (node->is<op::Update>()) {
      blame(beneath_views(node->inputs[1]), node);
      continue;
    }
    blame(node, node);
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      const Value operand = beneath_views(node->inputs[i]);
      if (follows_reader(node, i) && !storage[operand->id].is_narrow)
        blame(operand, is_static[operand->id] || operand->is<op::Input>() ? node : operand);
    }
  }
  // A quotient is also huge where its divisor is too small for float16.
  for (const Value node : graph.nodes()) {
    const auto* elementwise = node->as<op::Elementwise>();
    if (!elementwise || !has_pole(elementwise->function)) continue;
    const Value divisor = beneath_views(node->inputs.back());
    if (storage[divisor->id].is_narrow) blame(node, divisor);
  }
  return answerable;
}

/// Infinities and NaNs are left out: the model as written has made them.
Value finite_peak(Builder& b, Value x) {
  const Value magnitude = b.apply(ScalarOp::Abs, {x});
  const Value is_finite = b.apply(ScalarOp::Less, {magnitude, HUGE_VAL});
  const Value finite = b.apply(ScalarOp::Select, {is_finite, magnitude, 0.0});
  return b.reshape(b.reduce(finite, Reducer::Max, sequence(0, x->rank())), {});
}

}  // namespace

bool overflows_in(Session& session, const std::function<void()>& work) {
  try {
    work();
  } catch (const InputError&) {
    if (session.take_overflow()) return true;
    throw;
  }
  return session.take_overflow();
}

bool needs_overflow_check(const Graph& imported, const Graph& prepared,
                          const CompileOptions& options) {
  if (options.precision != Precision::Fp16 || !options.check_overflow || !has_halves(prepared))
    return false;
  if (!has_halves(imported)) return true;
  // A file that is float16 as written has at most its norms in float32.
  const std::vector<Storage> storage = choose_storage(imported, DType::F16, {});
  return std::ranges::any_of(imported.nodes(), [&](Value node) {
    return storage[node->id].works_narrow &&
           node->is<op::MatMul, op::Conv, op::Attention, op::PagedAttention>();
  });
}

NodeNames WideNodes::names() const {
  const std::scoped_lock lock(mutex_);
  return names_;
}

void WideNodes::insert_large(const std::vector<NodePeak>& peaks) {
  for (const auto& [node, magnitude] : peaks) {
    if (magnitude > kSafePeak) names_.insert(node);
  }
}

void WideNodes::add_large(const std::vector<NodePeak>& peaks) {
  const std::scoped_lock lock(mutex_);
  insert_large(peaks);
}

void WideNodes::add_if_overflowing(const std::vector<NodePeak>& peaks) {
  std::unique_lock lock(mutex_);
  const auto first = std::ranges::find_if(peaks, [&](const NodePeak& peak) {
    return peak.magnitude >= kOverflowingPeak && !names_.contains(peak.node);
  });
  if (first == peaks.end()) return;
  const size_t before = names_.size();
  insert_large(peaks);
  const size_t others = names_.size() - before - 1;
  lock.unlock();
  log(LogLevel::Warning,
      "{}: {} overflows float16, with a value of {:.3g}; the run is redone, and it stays float32{}",
      source_, first->node, first->magnitude,
      others == 0 ? "" : fmt::format(", with {} more whose values are large", others));
}

Probe::Probe(const Graph& wide, const NodeNames& wide_nodes, Backend& backend) {
  const std::vector<NodeNames> answerable = find_answerable(wide, wide_nodes);
  Graph graph = wide.empty_like();
  Builder b(graph, {.fold_constants = false});
  Values copies, peaks;
  const auto copy_of = [&](Value old) { return copies[old->id]; };
  // Each peak comes right after its value, whose memory can then be used again.
  for (const Value old : wide.nodes()) {
    b.origins = old->origins;
    copies.push_back(b.add(old->op, mapped(old->inputs, copy_of), old->type));
    if (answerable[old->id].empty()) continue;
    for (const std::string& node : answerable[old->id]) measured_.emplace_back(node, peaks_);
    peaks.push_back(finite_peak(b, copies.back()));
    ++peaks_;
  }
  graph.outputs = joined(mapped(wide.outputs, copy_of), peaks);
  executable_ = backend.compile(graph);
}

std::vector<NodePeak> Probe::run(Session& session, SizeValues sizes,
                                 const std::vector<Tensor>& inputs,
                                 std::vector<Tensor> outputs) const {
  const Tensor all = session.allocate(DType::F32, {peaks_, kFloatsToAPeak});
  session.clear(all);
  for (int i = 0; i < peaks_; ++i) {
    outputs.push_back(Tensor::at(all.bytes().data() + i * kFloatsToAPeak * sizeof(float),
                                 all.device(), DType::F32, {}, all.owner()));
  }
  session.run(executable_, sizes, inputs, outputs);
  const std::vector<double> magnitudes = session.on_host(all).values<double>();
  return mapped(measured_, [&](const auto& entry) {
    return NodePeak{entry.first, magnitudes[entry.second * kFloatsToAPeak]};
  });
}

GuardedGraph::GuardedGraph(Graph imported, const Graph& prepared, const CompileOptions& options,
                           const onnx::Model& model, Backend& backend, WideNodes& wide_nodes,
                           Compile compile)
    : imported_(std::move(imported)),
      model_(model),
      backend_(backend),
      wide_nodes_(wide_nodes),
      compile_(std::move(compile)),
      calibrates_(options.calibrates),
      options_(options),
      executable_(calibrates_ ? nullptr : compile_(prepared)) {}

std::shared_ptr<const Executable> GuardedGraph::executable() const {
  const std::scoped_lock lock(mutex_);
  return executable_;
}

std::shared_ptr<const Probe> GuardedGraph::probe() const {
  const std::scoped_lock lock(mutex_);
  if (probe_) return probe_;
  CompileOptions as_written = options_;
  as_written.precision = Precision::AsWritten;
  return probe_ = with_original_weights(model_, [&] {
           return std::make_shared<Probe>(prepare_graph(imported_, as_written), options_.wide_nodes,
                                          backend_);
         });
}

bool GuardedGraph::widen(const Executable& tried) const {
  const std::scoped_lock lock(mutex_);
  CompileOptions wider = options_;
  wider.wide_nodes = wide_nodes_.names();
  if (wider.wide_nodes != options_.wide_nodes) {
    probe_.reset();
    executable_ =
        with_original_weights(model_, [&] { return compile_(prepare_graph(imported_, wider)); });
    options_ = std::move(wider);
  }
  return executable_.get() != &tried;
}

void GuardedGraph::run(Session& session, SizeValues sizes, const std::vector<Tensor>& inputs,
                       const std::vector<Tensor>& outputs) const {
  if (calibrates_) return wide_nodes_.add_large(probe()->run(session, sizes, inputs, outputs));
  // Each attempt has more wide nodes than the last, so this ends.
  for (;;) {
    const std::shared_ptr<const Executable> narrow = executable();
    const auto run_narrow = [&] {
      session.run(narrow, sizes, inputs, outputs);
      session.wait();
    };
    if (!overflows_in(session, run_narrow)) return;
    if (widen(*narrow)) continue;
    log(LogLevel::Debug, "a float16 value is not finite, so the run is repeated in float32");
    wide_nodes_.add_if_overflowing(probe()->run(session, sizes, inputs, outputs));
    // Where no value is to blame, as with an infinite input, the float32 results stand.
    if (!widen(*narrow)) return;
  }
}

}  // namespace kiln
