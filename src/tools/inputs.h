#pragma once

#include "program/program.h"

namespace kiln {

/// What a user has said about a model's inputs. The rest is made up.
struct InputRequest {
  NamedTensors given;
  std::optional<int64_t> batch;           ///< For open leading axes.
  std::map<std::string, int64_t> labels;  ///< For the open axes with these labels.
  std::map<std::string, Extents> shapes;  ///< For these inputs.
  std::map<std::string, double> fills;    ///< For every element of these inputs.
  uint64_t seed = 0;

  std::optional<Extents> shape_of(const std::string& name) const;
};

/// Open sizes take small values that satisfy the model. Elements are random and valid: floats lie
/// in [-1, 1], indices within their tables, and other integers, which are mostly masks, are 0 or 1.
NamedTensors complete_inputs(const Program& program, const InputRequest& request);

}  // namespace kiln
