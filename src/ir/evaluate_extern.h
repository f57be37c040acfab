#pragma once

#include "ir/ops.h"

/// The meaning of the operators with extern kernels. Each fills `out`, which is not empty.
namespace kiln {

void evaluate_into(Tensor& out, const op::Scan& op, const std::vector<Tensor>& in);
void evaluate_into(Tensor& out, const op::SegmentIds& op, const std::vector<Tensor>& in);
void evaluate_into(Tensor& out, const op::TileList& op, const std::vector<Tensor>& in);
void evaluate_into(Tensor& out, const op::Sort& op, const std::vector<Tensor>& in);
void evaluate_into(Tensor& out, const op::Scatter& op, const std::vector<Tensor>& in);
void evaluate_into(Tensor& out, const op::Update& op, const std::vector<Tensor>& in);
void evaluate_into(Tensor& out, const op::Sample& op, const std::vector<Tensor>& in);
void evaluate_into(Tensor& out, const op::Nms& op, const std::vector<Tensor>& in);
void evaluate_into(Tensor& out, const op::RoiAlign& op, const std::vector<Tensor>& in);
void evaluate_into(Tensor& out, const op::Fft& op, const std::vector<Tensor>& in);
void evaluate_into(Tensor& out, const op::Recurrent& op, const std::vector<Tensor>& in);
void evaluate_into(Tensor& out, const op::LinearAttention& op, const std::vector<Tensor>& in);
void evaluate_into(Tensor& out, const op::GroupedMatMul& op, const std::vector<Tensor>& in);

/// One of op::Recurrent::Activation.
double activation(int kind, double x, double alpha, double beta);

/// Quantises the values as one DynamicQuantizeLinear would, and dequantises them again.
void fake_quantise(std::span<float> values);

}  // namespace kiln
