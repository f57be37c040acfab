#include "quantise/samples.h"

#include <algorithm>
#include <cmath>

#include "model/npz.h"
#include "support/error.h"
#include "targets/ref/interpreter.h"
#include "tools/test_cases.h"

namespace kiln::quantise {
namespace {

namespace fs = std::filesystem;

bool is_sample(const Path& path) {
  return fs::is_directory(path) ? fs::exists(path / "input_0.pb") : path.extension() == ".npz";
}

void require_finite(const std::string& name, const Tensor& tensor) {
  if (!is_float(tensor.dtype())) return;
  const auto count =
      std::ranges::count_if(tensor.values<double>(), [](double x) { return !std::isfinite(x); });
  if (count > 0) reject("the input '{}' has {} elements that are NaN or infinite", name, count);
}

}  // namespace

Samples read_samples(const onnx::Model& model, const Path& path) {
  if (!fs::exists(path)) reject("{}: there is no such folder", path.string());
  std::vector<Path> paths;
  if (is_sample(path)) {
    paths = {path};
  } else if (fs::is_directory(path)) {
    std::ranges::copy_if(fs::directory_iterator(path), std::back_inserter(paths), is_sample);
  }
  if (paths.empty())
    reject("{}: there is no calibration data: no .npz file, and no folder with an input_0.pb",
           path.string());
  std::ranges::sort(paths, {}, [](const Path& x) { return std::pair(x.native().size(), x); });
  Samples samples;
  for (const Path& each : paths) {
    if (fs::is_directory(each)) {
      samples.push_back({each, read_inputs(model, each)});
    } else {
      const NamedTensors arrays = read_npz(each);
      samples.push_back({each, {arrays.begin(), arrays.end()}});
    }
  }
  return samples;
}

void check_samples(const onnx::Model& model, const Samples& samples) {
  const std::unique_ptr<Backend> host = ref::make_backend();
  const std::unique_ptr<Session> session = host->open({});
  for (const Sample& sample : samples) {
    within(sample.source, [&] {
      Workspace values{sample.inputs, *session};
      admit_inputs({model.inputs}, values);
      for (const auto& [name, datum] : values.data) {
        for (const Tensor& tensor : tensors_in(datum)) require_finite(name, tensor);
      }
    });
  }
}

std::vector<Datum> run(const Program& program, const Sample& sample) {
  return within(sample.source, [&] { return program.run(sample.inputs); });
}

}  // namespace kiln::quantise
