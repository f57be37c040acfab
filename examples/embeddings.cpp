// Embeds two sentences with all-MiniLM-L6-v2, and prints how alike they are.
//
//   embeddings-cpp model.onnx

#include <cmath>
#include <graphkiln/graphkiln.hpp>
#include <iostream>
#include <numeric>

namespace {

using graphkiln::Tensor;
using Numbers = std::vector<int64_t>;

/// The sum of a sentence's token vectors.
std::vector<double> embed(const graphkiln::Program& program, const Numbers& ids) {
  const graphkiln::Shape shape = {1, static_cast<int64_t>(ids.size())};
  const graphkiln::Tensors outputs = program.run({
      {"input_ids", Tensor::of(shape, ids)},
      {"attention_mask", Tensor::of(shape, Numbers(ids.size(), 1))},
      {"token_type_ids", Tensor::of(shape, Numbers(ids.size(), 0))},
  });
  const Tensor& tokens = outputs.at("last_hidden_state");
  const auto* values = tokens.data<float>();
  std::vector<double> sum(tokens.shape().back());
  for (size_t i = 0; i < tokens.size(); ++i) sum[i % sum.size()] += values[i];
  return sum;
}

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: embeddings-cpp model.onnx");
  const graphkiln::Program program = graphkiln::compile(argv[1]);
  // "A cat is asleep on the sofa." and "The kitten naps on the couch."
  const auto cat = embed(program, {101, 1037, 4937, 2003, 6680, 2006, 1996, 10682, 1012, 102});
  const auto kitten = embed(program, {101, 1996, 18401, 18996, 2015, 2006, 1996, 6411, 1012, 102});
  std::cout << "Cosine similarity: "
            << dot(cat, kitten) / std::sqrt(dot(cat, cat) * dot(kitten, kitten)) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
