#include "tools/self_test.h"

#include <random>

#include "ir/text_form.h"
#include "passes/rewriter.h"
#include "program/program.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/parallel.h"
#include "tools/comparison.h"

namespace kiln {
namespace {

/// Floats lie in [-1, 1], and integers fill their type, up to a byte.
Tensor noise(DType dtype, const Extents& shape, std::mt19937_64& random) {
  const double least = is_float(dtype) ? -1 : std::max(least_of(dtype), -128.0);
  const double most = is_float(dtype) ? 1 : std::min(greatest_of(dtype), 255.0);
  std::vector<double> values(count_of(shape));
  for (double& x : values) x = std::uniform_real_distribution(least, most)(random);
  return Tensor::of(dtype, shape, values);
}

/// The text form gives zeros for `value=...`. Those of int32 are tables, and stay.
Graph with_random_weights(const Graph& graph, std::mt19937_64& random) {
  return Rewriter::rebuild(graph, {.fold_constants = false}, [&](Rewriter& b, Value old) {
    const auto* constant = old->as<op::Constant>();
    const bool is_blank = constant && old->dtype() != DType::I32 &&
                          constant->value.bytes().find_first_not_of('\0') == std::string_view::npos;
    return is_blank ? b.constant(noise(old->dtype(), constant->value.shape(), random))
                    : b.copy(old);
  });
}

/// A graph that one target has compiled.
class Trial {
 public:
  Trial(const Graph& graph, const CompileOptions& options)
      : backend_(backend_for(options, kernels_)),
        executable_(backend_->compile(graph)),
        result_(graph.outputs[0]->type) {}

  Tensor run(const std::vector<Tensor>& inputs, bool heeds_planted_fault) const {
    const std::unique_ptr<Session> session = backend_->open({});
    if (heeds_planted_fault && planted_fault) session->watchers.emplace_back(planted_fault);
    const Tensor output(result_.dtype, evaluate(result_.shape, {}));
    session->run(executable_, {}, inputs, {output});
    session->finish();
    return output;
  }

 private:
  BlobStore kernels_;
  std::unique_ptr<Backend> backend_;
  std::shared_ptr<const Executable> executable_;
  Type result_;
};

/// A few steps of the coarsest type that is computed in. A fault of a kernel is far larger.
double share_allowed(DType result, Precision precision) {
  if (result == DType::BF16) return 0x1p-5;
  return result == DType::F16 || precision == Precision::Tf32 ? 0x1p-7 : 0x1p-13;
}

/// Compiles a check and finds its answer. The result runs it on the GPU.
std::function<CheckResult()> prepare(const KernelCheck& check) {
  std::mt19937_64 random;  // NOLINT(bugprone-random-generator-seed): reports must be repeatable.
  const Graph graph = with_random_weights(parse_graph(check.graph), random);
  const auto inputs = mapped(
      graph.inputs, [&](Value x) { return noise(x->dtype(), evaluate(x->shape(), {}), random); });
  const Tensor want = Trial(graph, {}).run(inputs, false);
  const auto trial = std::make_shared<Trial>(
      optimise(graph, {}),
      CompileOptions{.target = Target::Gpu, .precision = check.precision, .matmul = check.matmul});
  const double share = share_allowed(want.dtype(), check.precision);
  return [=] {
    const Comparison found =
        compare(trial->run(inputs, true), want, {share, share * root_mean_square(want)});
    return CheckResult{found.relative_error, found.outside > 0 ? found.describe_outliers() : ""};
  };
}

}  // namespace

std::vector<CheckResult> run_checks(const std::vector<KernelCheck>& checks) {
  std::vector<CheckResult> results(checks.size());
  const auto attempt = [&](size_t i, const auto& step) {
    try {
      step();
    } catch (const SystemError& error) {
      results[i].failure = error.what();
    }
  };
  std::vector<std::function<CheckResult()>> prepared(checks.size());
  parallel_for(std::ssize(checks), 1,
               [&](int64_t i, int64_t) { attempt(i, [&] { prepared[i] = prepare(checks[i]); }); });
  // One at a time, so that a kernel that stops the GPU is the first to fail.
  for (size_t i = 0; i < checks.size(); ++i) {
    if (prepared[i]) attempt(i, [&] { results[i] = prepared[i](); });
  }
  return results;
}

}  // namespace kiln
