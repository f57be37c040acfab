#pragma once

#include "model/model.h"

/// What generation changes in a decoder's ONNX model before it imports it.
namespace kiln::generate {

/// The model with its If on this input, if it has one, replaced by one of the branches.
std::optional<onnx::Model> with_branch(const onnx::Model& model, const std::string& condition,
                                       bool is_true);

/// One model of the two. Each output of `embeddings` takes the place of the decoder's input of the
/// same name.
onnx::Model with_embeddings(const onnx::Model& decoder, const onnx::Model& embeddings);

/// Its GroupQueryAttention nodes learn that no padding follows the past, so their present is a
/// plain Concat.
void pad_on_the_left(onnx::Model& model);

/// An input that says how many of the last tokens get logits becomes the constant 1.
void keep_last_logits(onnx::Model& model);

/// LongRoPE picks its rotary tables by an If on the length of the whole sequence. That is not the
/// length up to each token, which is all that a decoder for one token knows.
struct TableSwitch {
  /// The bool scalar input that picks the tables instead.
  static constexpr std::string_view kInput = "condition of the rotary tables";

  int64_t rows_if_false = INT32_MAX, rows_if_true = INT32_MAX;  ///< Of the shortest table.
};

/// If the model has such an If, it gets that input, and the If's condition as its last output.
std::optional<TableSwitch> expose_table_switch(onnx::Model& model);

}  // namespace kiln::generate
