// The table of options, and the ways to it from C++ and C.

#include <unistd.h>

#include "graphkiln/graphkiln.h"
#include "graphkiln/graphkiln.hpp"
#include "program/option_table.h"
#include "program/source.h"
#include "unit/fixtures.h"

namespace kiln {
namespace {

class SavedOptions : public testing::Test {
 protected:
  ~SavedOptions() override { std::filesystem::remove(path); }

  CompileOptions read_back() const { return read_saved(path).saved->options(); }

  const char* const bert_path = CASES_FOLDER "/models/bert_dynamo/model.onnx";
  const Path path =
      std::filesystem::temp_directory_path() / fmt::format("graphkiln-options-{}.kiln", getpid());
};

TEST(OptionTable, EachEntryIsComplete) {
  for (const OptionSpec& option : option_table()) {
    SCOPED_TRACE(option.name);
    EXPECT_EQ(&option_named(option.name), &option);
    EXPECT_TRUE(option.print || !option.is_saved());
    EXPECT_FALSE(option.flags.empty());
    for (const OptionFlag& flag : option.flags) {
      if (!flag.placeholder.empty()) continue;
      Request request;
      request.set(option.name, flag.value);
      EXPECT_THAT(option.print(request.options()), testing::ElementsAre(flag.value));
    }
  }
}

TEST(OptionTable, ARefusedSettingChangesNothing) {
  Request request;
  EXPECT_THAT([&] { request.set("disable_passes", "fold_bias,none"); }, throws_with("'none'"));
  EXPECT_FALSE(request.has("disable_passes"));
  EXPECT_THAT(request.options().passes.disabled(), testing::IsEmpty());
}

TEST(OptionTable, ASeedIsAbsentUntilSetAndWrapsAround) {
  Request request;
  EXPECT_EQ(request.options().seed, std::nullopt);
  request.set("seed", "-1");
  EXPECT_EQ(request.options().seed, UINT64_MAX);
  request.set("seed", "18446744073709551619");
  EXPECT_EQ(request.options().seed, 3U);
}

TEST_F(SavedOptions, FromCpp) {
  graphkiln::Options options{.target = "cpu",
                             .fixed_dims = {{"batch", 2}},
                             .disable_passes = {"fold_bias"},
                             .use = {{"matmul", "library"}},
                             .exhaustive_tune = true,
                             .padded_outputs = "zeros"};
  options.set("target", "ref");
  options.set("disable_passes", "use_cudnn");
  EXPECT_THAT([&] { options.set("passes", "fold_bias"); }, throws_with("no option 'passes'"));
  graphkiln::compile(bert_path, options).save(path);
  // Members that have their defaults must leave the saved values alone.
  graphkiln::load(path).save(path);

  const CompileOptions saved = read_back();
  EXPECT_EQ(saved.target, Target::Ref);
  EXPECT_EQ(saved.fixed_dims, options.fixed_dims);
  EXPECT_THAT(saved.passes.disabled(), testing::UnorderedElementsAre("fold_bias", "use_cudnn"));
  EXPECT_EQ(saved.matmul, "library");
  EXPECT_TRUE(saved.exhaustive_tune);
  EXPECT_EQ(saved.padded_outputs, PaddedOutputs::Zeros);
}

TEST_F(SavedOptions, FromC) {
  graphkiln_options* options = nullptr;
  graphkiln_program* program = nullptr;
  ASSERT_EQ(graphkiln_options_create(&options), GRAPHKILN_OK);
  EXPECT_EQ(graphkiln_options_set(options, "target", "cpu"), GRAPHKILN_OK);
  EXPECT_EQ(graphkiln_options_set_target(options, "ref"), GRAPHKILN_OK);
  EXPECT_EQ(graphkiln_options_set(options, "disable_passes", "fold_bias"), GRAPHKILN_OK);
  EXPECT_EQ(graphkiln_options_set(options, "use", "matmul=ours"), GRAPHKILN_OK);
  EXPECT_EQ(graphkiln_options_set(options, "seed", "7"), GRAPHKILN_OK);
  EXPECT_EQ(graphkiln_options_set(options, "batch_invariant", "true"), GRAPHKILN_OK);
  EXPECT_EQ(graphkiln_options_set(options, "padded_outputs", "ones"), GRAPHKILN_INPUT_ERROR);
  EXPECT_EQ(graphkiln_options_set_timeout(options, 1e6), GRAPHKILN_OK);
  EXPECT_EQ(graphkiln_options_set(options, "seed", nullptr), GRAPHKILN_INPUT_ERROR);
  EXPECT_EQ(graphkiln_options_set_precision(options, "fp7"), GRAPHKILN_INPUT_ERROR);
  EXPECT_THAT(graphkiln_last_error(), testing::HasSubstr("found 'fp7'"));
  ASSERT_EQ(graphkiln_compile(bert_path, options, &program), GRAPHKILN_OK);
  ASSERT_EQ(graphkiln_save(program, path.c_str()), GRAPHKILN_OK);
  graphkiln_program_destroy(program);
  graphkiln_options_destroy(options);

  const CompileOptions saved = read_back();
  EXPECT_EQ(saved.target, Target::Ref);
  EXPECT_THAT(saved.passes.disabled(), testing::ElementsAre("fold_bias"));
  EXPECT_EQ(saved.matmul, "ours");
  EXPECT_TRUE(saved.batch_invariant);
}

}  // namespace
}  // namespace kiln
