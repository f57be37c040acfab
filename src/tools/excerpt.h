#pragma once

#include <unordered_map>

#include "program/program.h"

namespace kiln {

using Names = std::vector<std::string>;
/// Of a model's outermost graph, in its order.
using Nodes = std::vector<const onnx::Node*>;

/// A model, or a part of one, with inputs to run it on.
struct Excerpt {
  std::shared_ptr<const onnx::Model> model;
  NamedData inputs;

  /// The inputs get the types that the model states.
  static Excerpt all_of(const Program& program, const NamedData& inputs);
};

/// What a model states of a value that is always like this one.
onnx::ValueInfo declare(const std::string& name, const Datum& datum);

bool is_random(const onnx::Node& node);

/// Who makes and who reads each value of a model, which must outlive it.
class Wiring {
 public:
  explicit Wiring(const onnx::Model& model);

  const Nodes& nodes() const { return nodes_; }
  /// Null for a value that no node of the outermost graph makes.
  const onnx::Node* maker_of(const std::string& name) const;
  /// Those that make `outputs`, back to the values that `is_given`.
  Nodes nodes_behind(const Names& outputs,
                     const std::function<bool(const std::string&)>& is_given) const;
  /// What `nodes` make that the model reads or gives.
  Names used_values(const Nodes& nodes) const;
  /// Of those, the model's outputs, and the ones that none of `nodes` reads.
  Names last_values(const Nodes& nodes) const;

  /// A model of `nodes` and the initializers that they read. Its other inputs are not declared yet.
  onnx::Model model_of(const Nodes& nodes, const Names& outputs) const;

 private:
  const onnx::Model& model_;
  Nodes nodes_;
  std::unordered_map<std::string, const onnx::Node*> makers_;
  std::set<std::string> used_;
};

/// Cuts parts out of a model, for one set of inputs. What follows from sizes and small constants
/// alone is a constant in them, so that no part need carry the arithmetic on shapes.
class Cutter : public Wiring {
 public:
  explicit Cutter(Excerpt whole);

  const Excerpt& whole() const { return whole_; }
  /// The nodes that make `outputs` from the `known` values.
  Nodes nodes_between(const NamedData& known, const Names& outputs) const;
  /// `known` holds what the nodes read of others' values.
  Excerpt cut(const Nodes& nodes, const NamedData& known, const Names& outputs) const;
  /// The inputs, and these values as `ref` computes them.
  NamedData evaluate(const Names& names, Precision precision = Precision::AsWritten) const;

 private:
  Excerpt whole_;
  NamedTensors constants_;
};

}  // namespace kiln
