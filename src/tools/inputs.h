#pragma once

#include "program/program.h"

namespace kiln {

/// What a user has said about a model's inputs. The rest is made up.
struct InputRequest {
  NamedData given;
  std::optional<int64_t> batch;           ///< For open leading axes.
  std::map<std::string, int64_t> labels;  ///< For the open axes with these labels.
  std::map<std::string, Extents> shapes;  ///< For these inputs.
  std::map<std::string, double> fills;    ///< For every element of these inputs.
  uint64_t seed = 0;

  const Tensor* tensor_of(const std::string& name) const;
  std::optional<Extents> shape_of(const std::string& name) const;
};

/// Open sizes take small values that satisfy the model. Elements are random and valid: floats lie
/// in [-1, 1], indices within their tables, and other integers, which are mostly masks, are 0 or 1.
NamedData complete_inputs(const Program& program, const InputRequest& request);

/// Runs on made-up inputs until these sizes cost no more than they ever will. A size has the label
/// of an open axis, and a shape the name of an input.
void warm_up(const Program& program, const std::map<std::string, int64_t>& sizes,
             const std::map<std::string, Extents>& shapes);

}  // namespace kiln
