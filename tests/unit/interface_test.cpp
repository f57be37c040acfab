// The public C++ and C interfaces. Suites whose names begin with Threads also run under
// ThreadSanitizer.

#include <random>
#include <thread>

#include "graphkiln/graphkiln.h"
#include "graphkiln/graphkiln.hpp"
#include "unit/fixtures.h"

namespace graphkiln {
namespace {

using kiln::throws_with, testing::ElementsAre, testing::HasSubstr;

constexpr const char* kBert = CASES_FOLDER "/models/bert_dynamo/model.onnx";

Program on_ref() { return compile(kBert, {.target = "ref"}); }

Tensors tokens(int64_t batch, int64_t length) {
  std::vector<int64_t> ids(batch * length);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int64_t>(i * 37 % 128);
  const Tensor ones = Tensor::of({batch, length}, std::vector<int64_t>(ids.size(), 1));
  return {{"input_ids", Tensor::of({batch, length}, ids)},
          {"attention_mask", ones},
          {"token_type_ids", ones}};
}

std::vector<float> elements(const Tensor& x) {
  return {x.data<float>(), x.data<float>() + x.size()};
}

TEST(Interface, ARunCanBeGivenUpAtAnyStep) {
  const Program program = compile(kBert, {.target = "cpu"});
  const std::vector<float> answer = elements(program.run(tokens(2, 5)).at("pooler_output"));
  for (int checks_left : {0, 3, 9}) {
    EXPECT_THROW(program.run(tokens(2, 5), {.is_cancelled = [&] { return checks_left-- == 0; }}),
                 Cancelled);
  }
  EXPECT_THAT([&] { program.run(tokens(2, 5), {.timeout = 0}); },
              throws_with<Cancelled>("timeout"));
  EXPECT_EQ(elements(program.run(tokens(2, 5), {.timeout = 1e6}).at("pooler_output")), answer);
}

TEST(Interface, TheCallerMayAllocateEachOutput) {
  Tensors made;
  const auto allocate = [&](const std::string& name, const TensorType& type) {
    return made[name] = Tensor(type.dtype, type.shape);
  };
  const Tensors outputs = on_ref().run(tokens(2, 5), {.allocate = allocate});
  EXPECT_EQ(outputs.at("pooler_output").data(), made.at("pooler_output").data());
  EXPECT_THAT(
      [] { on_ref().run(tokens(2, 5), {.allocate = [](auto&, auto&) { return Tensor(); }}); },
      throws_with("the buffer for the output"));
}

TEST(Interface, CCanGiveARunUp) {
  graphkiln_program* program = nullptr;
  graphkiln_tensor* ones = nullptr;
  const std::array<int64_t, 2> pair = {1, 1};
  ASSERT_EQ(graphkiln_compile(kBert, nullptr, &program), GRAPHKILN_OK);
  graphkiln_tensor_view(GRAPHKILN_INT64, pair.data(), 2, pair.data(), GRAPHKILN_HOST, &ones);
  const std::array inputs = {ones, ones, ones};
  std::array<graphkiln_tensor*, 2> outputs{};
  EXPECT_EQ(
      graphkiln_run_until(
          program, inputs.data(), 3, outputs.data(), 2, nullptr, [](void*) { return 1; }, nullptr),
      GRAPHKILN_CANCELLED);
  graphkiln_tensor_destroy(ones);
  graphkiln_program_destroy(program);
}

class ThreadsOn : public testing::TestWithParam<const char*> {};

TEST_P(ThreadsOn, EightGetTheAnswersOfOne) {
  const Program program = compile(kBert, {.target = GetParam(), .threads = 3});
  const int64_t scale = program.target() == "ref" ? 1 : 13;
  const auto answer = [&](int size) {
    return elements(
        program.run(tokens(1 + size / 4 * scale, 1 + size % 4 * scale)).at("pooler_output"));
  };
  std::array<std::vector<float>, 8> alone;
  for (int size = 0; size < 8; ++size) alone[size] = answer(size);
  std::array<std::jthread, 8> threads;
  for (unsigned seed = 0; seed < 8; ++seed) {
    threads[seed] = std::jthread([&, seed] {
      std::minstd_rand random(seed + 1);
      for (int call = 0; call < 125; ++call) {
        const int size = static_cast<int>(random() % 8);
        EXPECT_EQ(answer(size), alone[size]);
      }
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Threads, ThreadsOn, testing::Values("ref", "cpu"));

TEST(CppInterface, TensorsCheckTheirTypesAndSizes) {
  EXPECT_THAT([] { Tensor::of<float>({2, 2}, {1, 2, 3}); }, throws_with<InputError>("3"));
  EXPECT_THAT([] { Tensor(DType::Int32, {2}).data<float>(); }, throws_with<InputError>("int32"));
  EXPECT_THROW(Tensor(DType::Int32, {-2}), InputError);
  EXPECT_THROW(Tensor(DType::Int32, {2}, nullptr), InputError);
}

TEST(CppInterface, OutputsGoIntoBuffers) {
  const Program program = on_ref();
  const Tensor want = program.run(tokens(2, 3)).at("pooler_output"),
               buffer(DType::Float32, want.shape());
  EXPECT_EQ(program.run(tokens(2, 3), {{{"pooler_output", buffer}}}).at("pooler_output").data(),
            buffer.data());
  EXPECT_EQ(elements(buffer), elements(want));
  EXPECT_THAT([&] { program.run(tokens(3, 3), {{{"pooler_output", buffer}}}); },
              throws_with<InputError>("pooler_output"));
}

TEST(CppInterface, WhatProgressThrowsEndsTheWork) {
  struct Enough {};
  EXPECT_THROW(compile(kBert, {.target = "ref", .progress = [](auto...) { throw Enough(); }}),
               Enough);
}

constexpr const char* kLlama = CASES_FOLDER "/models/llama_past_dynamo/model.onnx";

Shape ids_of(Generation generation) {
  Shape ids;
  while (const auto token = generation.next()) ids.push_back(token->id);
  return ids;
}

TEST(ThreadsThatGenerate, GetWhatTheyWouldAlone) {
  const Generator llama(kLlama, {.target = "cpu", .batch_invariant = true});
  const auto request = [&](int seed) {
    return llama.generate({Shape(70 + seed, 5)}, {.max_new_tokens = 9, .top_k = 9, .seed = seed});
  };
  std::vector<Shape> together(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (int seed = 0; seed < 4; ++seed) {
      threads.emplace_back([&, seed] {
        request(seed + 4).cancel();
        together[seed] = ids_of(request(seed));
      });
    }
  }
  for (int seed = 0; seed < 4; ++seed) EXPECT_EQ(ids_of(request(seed)), together[seed]);
  EXPECT_THAT([&] { llama.generate({{128}}); }, throws_with<InputError>("vocabulary"));
}

TEST(CInterface, Generates) {
  const Shape prompt = {5, 6};
  const std::array<const char*, 7> settings = {"max_new_tokens", "3", "num_beams", "2",
                                               "logprobs",       "0", nullptr};
  graphkiln_generator* generator = nullptr;
  graphkiln_generation* generation = nullptr;
  ASSERT_EQ(graphkiln_generator_create(kLlama, nullptr, &generator), GRAPHKILN_OK);
  EXPECT_EQ(graphkiln_generate(generator, nullptr, 0, nullptr, nullptr, nullptr, 0, &generation),
            GRAPHKILN_INPUT_ERROR);
  ASSERT_EQ(graphkiln_generate(generator, prompt.data(), 2, settings.data(), nullptr, nullptr, 0,
                               &generation),
            GRAPHKILN_OK);
  graphkiln_generator_destroy(generator);
  Shape ids;
  graphkiln_token token{};
  while (graphkiln_generation_next(generation, &token) == GRAPHKILN_OK && token.id >= 0) {
    ids.push_back(token.id);
    EXPECT_LT(token.logprob, 0);
    EXPECT_EQ(token.ending, ids.size() == 3 ? GRAPHKILN_ENDS_BY_LENGTH : GRAPHKILN_GOES_ON);
  }
  graphkiln_generation_destroy(generation);
  const GenerationOptions options{.max_new_tokens = 3, .settings = {{"num_beams", "2"}}};
  EXPECT_EQ(ids, ids_of(Generator(kLlama).generate({prompt}, options)));
}

TEST(CInterface, DescribesInputsAndOutputs) {
  graphkiln_options* options = nullptr;
  graphkiln_program* program = nullptr;
  ASSERT_EQ(graphkiln_options_create(&options), GRAPHKILN_OK);
  ASSERT_EQ(graphkiln_options_set_target(options, "ref"), GRAPHKILN_OK);
  ASSERT_EQ(graphkiln_options_fix_dim(options, "batch", 2), GRAPHKILN_OK);
  ASSERT_EQ(graphkiln_compile(kBert, options, &program), GRAPHKILN_OK);
  const graphkiln_info* input = graphkiln_input(program, 0);
  EXPECT_STREQ(graphkiln_info_name(input), "input_ids");
  EXPECT_EQ(graphkiln_info_dtype(input), GRAPHKILN_INT64);
  EXPECT_THAT((std::array{graphkiln_info_size(input, 0), graphkiln_info_size(input, 1)}),
              ElementsAre(2, -1));
  EXPECT_STREQ(graphkiln_info_label(input, 1), "sequence");
  EXPECT_EQ(graphkiln_output(program, graphkiln_output_count(program)), nullptr);

  std::array<graphkiln_tensor*, 3> absent{};
  EXPECT_EQ(graphkiln_run(program, absent.data(), 1, absent.data(), 2, nullptr),
            GRAPHKILN_INPUT_ERROR);
  EXPECT_EQ(graphkiln_run(program, absent.data(), 3, absent.data(), 2, nullptr),
            GRAPHKILN_INPUT_ERROR);
  EXPECT_THAT(graphkiln_last_error(), HasSubstr("input_ids"));
  EXPECT_EQ(graphkiln_save(program, "/no/such/folder/a.kiln"), GRAPHKILN_SYSTEM_ERROR);
  graphkiln_program_destroy(program);
  graphkiln_options_destroy(options);
}

TEST(CInterface, FailuresAreStatusesWithAMessageForEachThread) {
  graphkiln_program* program = nullptr;
  graphkiln_tensor* tensor = nullptr;
  EXPECT_EQ(graphkiln_compile(nullptr, nullptr, &program), GRAPHKILN_INPUT_ERROR);
  EXPECT_EQ(graphkiln_compile_bytes("junk", 4, nullptr, &program), GRAPHKILN_INPUT_ERROR);
  EXPECT_EQ(graphkiln_tensor_view(99, nullptr, 0, "", GRAPHKILN_HOST, &tensor),
            GRAPHKILN_INPUT_ERROR);
  EXPECT_EQ(graphkiln_trim(nullptr), GRAPHKILN_INPUT_ERROR);
  EXPECT_EQ(graphkiln_load("first.kiln", nullptr, &program), GRAPHKILN_INPUT_ERROR);
  std::jthread([&] { graphkiln_load("second.kiln", nullptr, &program); }).join();
  EXPECT_THAT(graphkiln_last_error(), HasSubstr("first.kiln"));
  EXPECT_EQ(program, nullptr);
}

}  // namespace
}  // namespace graphkiln
