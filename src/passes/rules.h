#pragma once

#include "passes/rewriter.h"

/// The rewrites. Each family has a file of its own.
namespace kiln {

Rules view_rules();
Rules broadcast_rules();
Rules algebra_rules();

// These recognise what is computed, once the rules above have made its spelling canonical.
Rules norm_rules();
Rules gelu_rules();
Rules attention_rules();

Rules bias_rules();

Rules quantiser_rules();
/// For a target that can pool levels.
Rules level_pooling_rules();

/// Whether a target could run a matmul or a convolution if its first operand were of this type.
using LevelKernels = std::function<bool(Builder&, Value product, DType levels)>;
/// Multiplies the levels of quantised operands as they are. Nothing, if the graph has no levels.
std::optional<Graph> multiply_levels(const Graph& graph, Builder::Options options,
                                     const LevelKernels& has_kernel);

enum class WordOrder : uint8_t { ByBlocks, ByColumns };

/// Keeps the quantised weights of matmuls of floats narrow, behind an op::Unpack.
Graph pack_quantised_weights(const Graph& graph, Builder::Options options, WordOrder order,
                             const std::function<bool(Value matmul)>& is_wanted);

/// Makes one matmul of those that multiply one input by different weights.
Graph merge_projections(const Graph& graph, Builder::Options options);
/// The same for convolutions of one image through the same windows.
Graph merge_convolutions(const Graph& graph, Builder::Options options);
/// Makes the sum of two widening 1 x 1 convolutions one, of their images' channels side by side.
Graph merge_summed_convolutions(const Graph& graph, Builder::Options options);

/// Replaces the Concats of images' channels by Fills, so that each part is made in its place.
Graph fill_concats(const Graph& graph, Builder::Options options);

/// Whether `output` is an input of open length with something computed after it, as a loop's result
/// grows.
bool appends_to_input(Value output);

/// Makes Fills of those outputs, so that the input is copied without the others' arithmetic.
Graph fill_appended(const Graph& graph, Builder::Options options);

}  // namespace kiln
